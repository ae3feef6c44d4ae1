"""Every key at its default. `model` and `sampler` start empty, and hold only what a config changes."""

import dataclasses

from ml_collections import ConfigDict

from diffusiongemma_jax.core.settings import Settings


def get_config() -> ConfigDict:
    return ConfigDict(dataclasses.asdict(Settings()))
