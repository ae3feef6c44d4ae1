"""Measures speed: `subject` says of what, `timings` how, and `rival` does the same in `transformers`."""
