"""SD·RL on your own prompts, `--config.data.path`, from `--config.init`, with `--config.reward.weights.NAME=1`."""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.objective = "sdrl"
    config.data.max_prompt_tokens = 0
    config.sampler.max_steps = 12
    # The weights that did best in experiments/stage_two. Another `objective` takes only those of its own terms.
    config.rl.update(sample_weight=0.0, canvas_weight=0.5)
    config.speed.update(start=0.3, end=0.6)
    config.train.update(steps=500, batch_size=8, eval_every=100, eval_examples=64, checkpoint_every=100)
    return config
