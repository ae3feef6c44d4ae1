"""An OpenAI-compatible server. `engine` and the modules under it need no web framework, and `chat` uses them too."""
