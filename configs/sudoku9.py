"""9×9 Sudoku with 30 to 51 blanks, from scratch. The size and the budget have not been tuned; see `sudoku9_grid`."""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import sudoku6


def get_config() -> ConfigDict:
    config = sudoku6.get_config()
    config.data.task_args.update(size=9, min_blanks=30, max_blanks=51)
    config.model.update(width=96, num_layers=6, mlp_width=192, head_dim=24, full_head_dim=24)
    config.model.update(canvas_length=82, window=256)
    config.optimizer.learning_rate = 0.01
    config.train.update(steps=8000)
    return config
