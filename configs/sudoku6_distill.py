"""Sampler distillation alone, on the puzzles of `sudoku6_hard`, from `--config.init`."""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import base, sudoku6_hard


def get_config() -> ConfigDict:
    config = base.get_config()
    config.objective = "distill"
    config.data = sudoku6_hard.get_config().data
    config.reward.weights.sudoku = 1.0
    config.sampler.max_steps = 12
    # More steps or more tries seldom solve what these do not, so the time goes on more puzzles. The temperature stays
    # as it is in the first steps of a long budget.
    config.rollout.sampler.update(max_steps=6, temperature_end=0.8)
    config.rollout.update(group_size=2, states=2, slots=8)
    config.speed.update(start=0.3, end=0.6, entropy_weight=2.0)
    config.optimizer.update(name="muon", learning_rate=0.005, schedule="linear", final_fraction=0.0, weight_decay=0.1)
    config.optimizer.args.beta = 0.9
    config.train.update(steps=1100, batch_size=32, eval_every=400, eval_examples=256, checkpoint_every=100)
    return config
