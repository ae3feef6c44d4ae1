"""SD·RL on your own prompts, `--config.data.path`, from `--config.init`, with `--config.reward.weights.NAME=1`."""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.objective = "sdrl"
    config.data.max_prompt_tokens = 0
    config.sampler.max_steps = 12
    config.train.update(steps=500, batch_size=8, eval_every=100, eval_examples=64, checkpoint_every=100)
    return config
