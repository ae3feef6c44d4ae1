"""4×4 Sudoku with 4 to 11 blanks, from scratch."""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import sudoku6


def get_config() -> ConfigDict:
    config = sudoku6.get_config()
    config.data.task_args.update(size=4, min_blanks=4, max_blanks=11)
    config.model.canvas_length = 17
    config.train.update(steps=1000, eval_every=500)
    return config
