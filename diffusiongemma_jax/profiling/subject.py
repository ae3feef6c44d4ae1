"""What `plan` needs to know of the model that a config names. It reads no weights."""

import dataclasses
from typing import Any, NamedTuple

from diffusiongemma_jax.checkpoints.hub import released
from diffusiongemma_jax.checkpoints.hub.config import model_config
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.core.schema import parse
from diffusiongemma_jax.core.settings import Settings
from diffusiongemma_jax.model import ModelConfig, VisionConfig
from diffusiongemma_jax.model.vision import VISION
from diffusiongemma_jax.training.start import model_for, open_init, sampler_for, vision_for

# The released models' vision encoder, so that a plan with images needs no download.
_RELEASED_VISION = VisionConfig(
    width=1152,
    num_layers=27,
    num_heads=16,
    kv_heads=16,
    head_dim=72,
    mlp_width=4304,
    patch_size=16,
    pool=3,
    max_tokens=280,
    max_side=10_240,
    standardize=True,
    image_token=258_880,
    begin_token=255_999,
    end_token=258_882,
)


class Subject(NamedTuple):
    """What a plan needs to know of `init`."""

    config: ModelConfig
    sampler: SamplerSettings
    converting: bool  # whether the self-conditioning weights are new, and so are trained
    images: int = 0  # in each prompt
    vision: VisionConfig | None = None  # with images, or if a run on text carries the one that `init` trained

    @classmethod
    def of(cls, settings: Settings, images: int = 0) -> "Subject":
        """Reads the config of `init`, and none of its weights. The released models need no download."""
        sampler = SamplerSettings()
        denoises = released.DENOISES.get(settings.init.partition("@")[0])
        if denoises is not None:
            inherited = model_config(released.CONFIG_26B)
            if not denoises:
                inherited = dataclasses.replace(inherited, canvas_length=ModelConfig.canvas_length)
            vision = _released_vision(settings.vision, denoises) if images else None
        elif source := open_init(settings, weights=False):
            inherited = source.config
            sampler = source.sampler
            denoises = source.denoises
            vision = vision_for(settings.vision, source) if images else source.own_vision()
        else:
            inherited = None
            denoises = True
            vision = vision_for(settings.vision, None) if images else None
        config = model_for(settings.model, inherited)
        sampler = sampler_for(settings, sampler, not denoises, config)
        return cls(config, sampler, not denoises and not config.shifted, images, vision)


def _released_vision(given: dict[str, Any], denoises: bool) -> VisionConfig:
    vision = dataclasses.replace(_RELEASED_VISION, both_ways="all" if denoises else "sliding")
    if parse(VisionConfig, dataclasses.asdict(vision) | given, "vision.") != vision:
        raise UsageError("The keys under vision differ from those of init. Leave the vision encoder to init.")
    return vision


def trains_on_images(settings: Settings) -> bool:
    """Whether the config says so. A plan reads no data, and so misses images that stand only in messages."""
    has_column = bool(settings.data.image_column) or any(source.image_column for source in settings.data.sources)
    return has_column or bool(settings.vision) or VISION in settings.train.freeze
