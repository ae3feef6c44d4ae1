"""The quickstart with experts, at a width of 64, so that 4-bit groups have their full size."""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import sudoku6


def get_config() -> ConfigDict:
    config = sudoku6.get_config()
    config.model.update(width=64, num_layers=4, mlp_width=16, num_experts=8, expert_width=64)
    config.train.update(steps=900, eval_every=0)
    return config
