"""Sampler distillation alone, on the puzzles of `sudoku6_hard`, from `--config.init`."""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import base, sudoku6_hard


def get_config() -> ConfigDict:
    config = base.get_config()
    config.objective = "distill"
    config.data = sudoku6_hard.get_config().data
    config.reward.weights.sudoku = 1.0
    config.sampler.max_steps = 12
    # More steps or more tries seldom solve what these do not, so the time goes on more puzzles.
    config.rollout.sampler.max_steps = 8
    config.rollout.update(group_size=2, updates=2, slots=8)
    config.distill.update(unrewarded_weight=0.5, lookahead=8)
    config.speed.update(start=0.4, end=0.7, entropy_weight=0.5)
    config.optimizer.update(name="muon", learning_rate=0.004, schedule="linear", final_fraction=0.0, weight_decay=0.1)
    config.optimizer.args.beta = 0.9
    config.train.update(steps=800, batch_size=32, eval_every=200, eval_examples=256, checkpoint_every=100)
    return config
