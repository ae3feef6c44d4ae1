"""Measures speed: `subject` says of what, `timings` how, and `rival` does the same in `transformers`.

`measure` times one configuration. `suite` runs `stages`, which check and time everything that a new GPU should.
"""
