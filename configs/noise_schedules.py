"""Five schedules, and masked noise beside uniform, each trained from scratch on the puzzles of `sudoku6_hard`.

The network takes no time input, so a schedule changes only which corruption rates training sees.
"""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import study, sudoku6_hard

SCHEDULES = ("linear", "cosine", "cosine_squared", "geometric", "polynomial")


def get_config() -> ConfigDict:
    config = study.get_config(sudoku6_hard.get_config())
    config.noise.times_args.skew = 1.0  # A skew would be a second schedule on top of the first.
    config.train.update(steps=600, eval_every=200, eval_examples=64)
    masked = {"name": "linear, masked", "noise.corruption": "masked"}
    config.points = (*({"name": name, "noise.schedule": name} for name in SCHEDULES), masked)
    config.seeds = (0, 1, 2)
    config.grid.sampler = {"max_steps": [4, 12]}
    return config
