"""6×6 Sudoku with 18 to 25 blanks, from scratch: a short run that leaves room for RL and distillation."""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import sudoku6


def get_config() -> ConfigDict:
    config = sudoku6.get_config()
    config.data.task_args.update(min_blanks=18, max_blanks=25)
    config.train.update(steps=450, eval_every=0)
    return config
