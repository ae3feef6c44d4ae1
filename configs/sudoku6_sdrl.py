"""RL and sampler distillation in one update, on the puzzles of `sudoku6_hard`, from `--config.init`."""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import sudoku6_distill


def get_config() -> ConfigDict:
    config = sudoku6_distill.get_config()
    config.objective = "sdrl"
    config.rl.update(sample_weight=0.0, canvas_weight=0.5)
    config.train.update(steps=3000, eval_every=1000)
    return config
