"""Builds everything that a run needs from its settings, and refuses what is wrong before anything is written."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from diffusiongemma_jax.core import registry
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.schema import check, parse
from diffusiongemma_jax.core.settings import DType, SamplerSettings, Settings
from diffusiongemma_jax.data.datasets import Dataset, DatasetBuilder
from diffusiongemma_jax.hub.tokenizers import ByteTokenizer, HubTokenizer
from diffusiongemma_jax.model import Backend, ModelConfig, Transformer, init_params
from diffusiongemma_jax.model.transformer import Params
from diffusiongemma_jax.model.weights import bytes_per_device
from diffusiongemma_jax.objectives import Sft
from diffusiongemma_jax.parallel.runtime import resolve_dtype
from diffusiongemma_jax.sampling.options import apply_options, build_sampler
from diffusiongemma_jax.store.run import RunRecord
from diffusiongemma_jax.store.sources import Source, open_source
from diffusiongemma_jax.training.optimizers import build_optimizer, learning_rate, with_default_rate
from diffusiongemma_jax.training.step import Trainer

# The model's keys that no weight depends on, and that may therefore differ from `init`'s.
_FREE_MODEL_KEYS = ("canvas_length", "max_context")


class Experiment(NamedTuple):
    record: RunRecord
    dataset: Dataset
    objective: Sft
    trainer: Trainer
    rate: optax.Schedule
    sampler: SamplerSettings
    initial_weights: Callable[[], Params]


def build_experiment(settings: Settings) -> Experiment:
    settings = dataclasses.replace(settings, optimizer=with_default_rate(settings.optimizer, bool(settings.init)))
    train, noise = settings.train, settings.noise
    source = open_source(settings.init) if settings.init else None
    tokenizer, stop_tokens = (
        (source.tokenizer, source.stop_tokens) if source else (ByteTokenizer(), (ByteTokenizer.EOS,))
    )
    if tokenizer is None or not stop_tokens:
        raise UsageError(f"{settings.init} has no tokenizer or no EOS token, and training on text needs both.")
    config = _model_config(settings.model, source)
    backend = Backend.create(settings.mesh)
    if train.batch_size % train.microbatches:
        raise UsageError(
            f"train.microbatches ({train.microbatches}) must divide train.batch_size ({train.batch_size})."
        )
    backend.check_divides("batch", train.batch_size // train.microbatches, "train.batch_size / train.microbatches")
    dtype = resolve_dtype(train.dtype, backend.platform)
    model = Transformer(config, backend, dtype, train.remat)

    objective = Sft(
        schedule=registry.build("schedule", noise.schedule, noise.schedule_args, "noise.schedule_args"),
        times=registry.build("times", noise.times, noise.times_args, "noise.times_args"),
        encoder_weight=settings.sft.encoder_weight,
        self_conditioning_rate=settings.sft.self_conditioning_rate,
    )
    rate = learning_rate(settings.optimizer, train.steps)
    trainer = Trainer(
        model, objective, build_optimizer(settings.optimizer, rate), train.microbatches, train.average_decay
    )
    sampler = apply_options(source.sampler if source else SamplerSettings(), settings.sampler, "sampler.")
    build_sampler(sampler, stop_tokens)  # So that a bad rule is refused now, and not at the first evaluation.

    builder = DatasetBuilder(
        settings.data, tokenizer, config.canvas_length, stop_tokens[0], train.eval_examples, settings.seed
    )
    dataset = builder.build()
    if "max_new_tokens" not in settings.sampler and not dataset.tokenizer.plain:
        sampler = dataclasses.replace(sampler, max_new_tokens=dataset.layout.canvases * config.canvas_length)
    _check_context(dataset, config, sampler)

    def initial_weights() -> Params:
        if source is not None:
            return source.read_params(trainer.abstract_state.weights)
        return init_params(model, jax.random.key(settings.seed))

    resolved = dataclasses.replace(
        settings,
        train=dataclasses.replace(train, dtype=check("train.dtype", dtype.name, DType)),
        model=dataclasses.asdict(config),
        sampler=dataclasses.asdict(sampler),
    )
    fingerprints = {"data": dataset.fingerprint, **({"init": source.fingerprint()} if source else {})}
    if isinstance(tokenizer, HubTokenizer):
        fingerprints["init's tokenizer"] = tokenizer.fingerprint()
    fingerprints |= _part_fingerprints(settings, sampler)
    record = RunRecord(
        resolved, dataset.tokenizer, stop_tokens, fingerprints, bytes_per_device(trainer.abstract_state.weights)
    )
    return Experiment(record, dataset, objective, trainer, rate, sampler, initial_weights)


def _model_config(given: dict[str, Any], source: Source | None) -> ModelConfig:
    inherited = dataclasses.asdict(source.config) if source else {}
    for key, value in given.items():
        value = tuple(value) if isinstance(value, list) else value
        if inherited.get(key, value) != value and key not in _FREE_MODEL_KEYS:
            raise UsageError(
                f"model.{key} is {value!r}, but init has {inherited[key]!r}. Leave the model's shape to init."
            )
    config = parse(ModelConfig, inherited | given, "model.")
    if source is None and config.vocab_size < ByteTokenizer.VOCAB_SIZE:
        raise UsageError(f"model.vocab_size must be at least {ByteTokenizer.VOCAB_SIZE} for a byte-level model.")
    return config


def _check_context(dataset: Dataset, config: ModelConfig, sampler: SamplerSettings) -> None:
    layout = dataset.layout
    reply = max(layout.canvases * layout.canvas_length, sampler.max_new_tokens)
    if layout.prompt_tokens + reply > config.max_context:
        raise UsageError(
            f"Prompts of {layout.prompt_tokens} tokens and replies of {reply} pass "
            f"model.max_context={config.max_context}. "
            "Raise it, or lower the lengths under data, or sampler.max_new_tokens."
        )


def _part_fingerprints(settings: Settings, sampler: SamplerSettings) -> dict[str, str]:
    parts = {
        "schedule": settings.noise.schedule,
        "times": settings.noise.times,
        "optimizer": settings.optimizer.name,
        "task": settings.data.task,
        "accept": sampler.accept,
        "stop": sampler.stop,
    }
    sources = {f"the {kind} {name!r}": registry.source_fingerprint(kind, name) for kind, name in parts.items() if name}
    return {part: source for part, source in sources.items() if source}
