"""Step budgets at 40, 35 and 30 clues, for `--config.checkpoint`."""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import study


def get_config() -> ConfigDict:
    config = study.get_config()
    config.points = tuple(
        {"name": f"{clues} clues", "eval.task_args.min_blanks": 81 - clues, "eval.task_args.max_blanks": 81 - clues}
        for clues in (40, 35, 30)
    )
    config.grid.sampler = {"max_steps": [1, 2, 3, 5, 10]}
    config.eval.batch_size = 16
    return config
