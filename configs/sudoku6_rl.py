"""RL alone, on the puzzles of `sudoku6_hard`, from `--config.init`."""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import base, sudoku6_distill


def get_config() -> ConfigDict:
    config = sudoku6_distill.get_config()
    usual = base.get_config()
    config.objective = "rl"
    config.distill = usual.distill
    config.speed = usual.speed
    # Only a group with both right and wrong replies has a signal. Short, warm rollouts make more of those.
    config.rollout.sampler.update(max_steps=6, temperature_start=1.0, temperature_end=0.8)
    config.rollout.update(group_size=4, updates=1, states=2)
    # A grid's accepted samples are nearly certain, so their gradient is mostly noise.
    config.rl.update(sample_weight=0.0, canvas_weight=2.0, negative_weight=0.0)
    config.optimizer.learning_rate = 0.003
    config.train.update(steps=500, batch_size=16)
    return config
