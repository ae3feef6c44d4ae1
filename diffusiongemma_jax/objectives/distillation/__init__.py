"""Sampler distillation: SD·RL on the states that the sampler visited, and the published methods beside it."""
