"""Stage two on the puzzles of `sudoku6_hard`, from `--config.init`: RL and distillation in one update."""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import base, sudoku6_hard


def get_config() -> ConfigDict:
    config = base.get_config()
    config.objective = "sdrl"
    config.data = sudoku6_hard.get_config().data
    config.reward.weights.sudoku = 1.0
    config.sampler.max_steps = 12
    config.rollout.sampler.max_steps = 12
    config.rollout.update(group_size=4, updates=2, states=1)
    config.optimizer.update(name="muon", learning_rate=0.004, schedule="linear", final_fraction=0.0, weight_decay=0.1)
    config.optimizer.args.beta = 0.9
    config.train.update(steps=300, batch_size=16, eval_every=100, eval_examples=256, checkpoint_every=100)
    return config
