"""Sampler distillation and RL (SD·RL) on the states that the sampler visited, together or either alone."""
