"""Your own file, `--config.data.path`: tunes or converts `--config.init`, or else trains a small byte-level model."""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.data.update(max_prompt_tokens=0, max_canvases=0)
    config.noise.times = "stratified"
    config.train.update(steps=1000, batch_size=8, eval_examples=64)
    return config
