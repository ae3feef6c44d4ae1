"""Speed and memory: `bench` measures them, and `plan` reads them from a compiled program."""
