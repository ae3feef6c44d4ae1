"""What a run starts from: `init`, the model's shape and the data. `data` needs these and no more."""

import dataclasses
import functools
from typing import Any

from diffusiongemma_jax.checkpoints.sources import open_source
from diffusiongemma_jax.checkpoints.stored import Source
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.core.schema import check, flatten, parse
from diffusiongemma_jax.core.settings import Settings
from diffusiongemma_jax.data.datasets import DatasetBuilder
from diffusiongemma_jax.data.trained_on import TrainedOn, trained_on
from diffusiongemma_jax.model import ModelConfig, VisionConfig
from diffusiongemma_jax.model.config import free_keys
from diffusiongemma_jax.sampling.options import apply_options
from diffusiongemma_jax.text.byte_tokenizer import ByteTokenizer
from diffusiongemma_jax.text.prompts import with_thinking


def open_init(settings: Settings, weights: bool = True, strict: bool = True) -> Source | None:
    """The checkpoint that `init` names, or None for a run from scratch."""
    if settings.lora.rank and not (settings.init and settings.init_weights):
        raise UsageError("LoRA adapts pretrained weights. Give them with --config.init=SRC, or set lora.rank to 0.")
    if not settings.init:
        if settings.base or not settings.init_weights:
            raise UsageError("base and init_weights do not apply without init. Leave them at their defaults.")
        return None
    return open_source(settings.init, base=settings.base, weights=weights and settings.init_weights, strict=strict)


def sampler_for(
    settings: Settings, inherited: SamplerSettings, converting: bool, model: ModelConfig
) -> SamplerSettings:
    """The one that the run's checkpoints will have."""
    noise = settings.noise
    sampler = apply_options(inherited, {"mode": "diffusion"}) if converting else inherited
    if noise.corruption:
        sampler = dataclasses.replace(sampler, corruption=noise.corruption, corruption_args=noise.corruption_args)
    elif noise.corruption_args:
        raise UsageError("noise.corruption_args does not apply without noise.corruption. Name one.")
    # Prompts are read in generation as they were in training.
    sampler = dataclasses.replace(sampler, special_tokens=settings.data.special_tokens)
    return _with_own_mask(apply_options(sampler, settings.sampler, "sampler."), model)


def _with_own_mask(sampler: SamplerSettings, model: ModelConfig) -> SamplerSettings:
    """A shifted model has an embedding for a mask, whose id is the first after the vocabulary."""
    if not model.shifted or sampler.corruption != "masked":
        return sampler
    return dataclasses.replace(sampler, corruption_args={"mask_token": model.vocab_size} | sampler.corruption_args)


def check_mask(sampler: SamplerSettings, builder: DatasetBuilder) -> None:
    """Refuses a mask that a reply could hold."""
    if sampler.corruption != "masked":
        return
    advice = "Set noise.corruption_args.mask_token to the id of a token that no reply holds."
    if not isinstance(builder.tokenizer, ByteTokenizer) and "mask_token" not in sampler.corruption_args:
        raise UsageError(f"Masked noise has no default mask for this tokenizer. {advice}")
    mask = sampler.corruption_args.get("mask_token", 0)
    if builder.model.shifted and mask == builder.model.vocab_size:
        return
    if mask in builder.tokenizer.stop_tokens or mask >= builder.model.vocab_size:
        raise UsageError(f"The mask {mask} is a stop token, or is outside the vocabulary. {advice}")


def dataset_builder(settings: Settings, source: Source | None) -> DatasetBuilder:
    """What reads the run's data, with the tokenizer and the model's shape that it is read for."""
    tokenizer = source.tokenizer if source else ByteTokenizer()
    if tokenizer is None or not tokenizer.stop_tokens:
        raise UsageError(f"{settings.init} has no tokenizer or no EOS token, and training on text needs both.")
    config = model_for(settings.model, source.config if source else None)
    think = check("sampler.think", settings.sampler.get("think", source and source.sampler.think), bool | None)
    # The data decides whether there is a template, whatever `init` was trained on.
    with_thinking(tokenizer.for_plain_text(False), think)
    data = settings.data
    tokenizer = tokenizer.for_training().for_thinking(think).on_date(data.date).with_special_tokens(data.special_tokens)
    vision = functools.cache(lambda: vision_for(settings.vision, source))

    def inherited() -> TrainedOn:
        return trained_on(source if settings.init_weights else None) or TrainedOn()

    return DatasetBuilder(data, tokenizer, config, settings.train.eval_examples, settings.seed, vision, inherited)


def vision_for(given: dict[str, Any], source: Source | None) -> VisionConfig:
    """The vision encoder of `init`, or one from scratch with the keys that are `given`."""
    inherited = dataclasses.asdict(source.vision()) if source else {}
    if not source and given.get("image_token", ByteTokenizer.IMAGE) != ByteTokenizer.IMAGE:
        raise UsageError(f"vision.image_token is {ByteTokenizer.IMAGE} in a byte-level model. Leave it out.")
    for key, value in given.items():
        if inherited.get(key, value) != value:
            raise UsageError(f"vision.{key} is {value!r}, but init has {inherited[key]!r}. Leave it to init.")
    return parse(VisionConfig, inherited | given, "vision.")


def model_for(given: dict[str, Any], of_init: ModelConfig | None) -> ModelConfig:
    """The shape of `init`, or of a model from scratch, with the keys that are `given`."""
    config = _with_keys(given, of_init)
    if config.decoder_rank and not config.shifted and not (of_init and of_init.decoder_rank):
        raise UsageError("model.decoder_rank applies only with model.shifted. Leave it at 0.")
    return config


def _with_keys(given: dict[str, Any], of_init: ModelConfig | None) -> ModelConfig:
    if of_init is None:
        config = parse(ModelConfig, given, "model.")
        if config.vocab_size < ByteTokenizer.VOCAB_SIZE:
            raise UsageError(f"model.vocab_size must be at least {ByteTokenizer.VOCAB_SIZE} for a byte-level model.")
        return config
    inherited = dataclasses.asdict(of_init)
    flat = flatten(inherited)
    free = free_keys(of_init)
    for key, value in flatten(given).items():
        value = tuple(value) if isinstance(value, list) else value
        if flat.get(key, value) != value and key not in free:
            raise UsageError(f"model.{key} is {value!r}, but init has {flat[key]!r}. Leave the model's shape to init.")
    parse(ModelConfig, inherited | given, "model.")  # Refuses a key that no model has.
    return parse(ModelConfig, inherited | {key: given[key] for key in free if key in given}, "model.")
