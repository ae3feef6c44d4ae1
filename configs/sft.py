"""Your own file, `--config.data.path`: fine-tunes `--config.init`, or trains a small byte-level model without it."""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.noise.times = "stratified"
    config.train.update(steps=1000, batch_size=8, eval_examples=64)
    return config
