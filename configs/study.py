"""What every study starts from."""

import dataclasses

from ml_collections import ConfigDict

from diffusiongemma_jax.core.settings import StudySettings


def get_config(training: ConfigDict | None = None) -> ConfigDict:
    """`training` with a study's keys added, at their defaults. Without it, the study scores a `checkpoint`."""
    config = ConfigDict() if training is None else training
    for key, value in dataclasses.asdict(StudySettings()).items():
        if key not in config:
            config[key] = value
    return config
