"""Builds everything that a run needs from its settings, and refuses what is wrong before anything is written."""

import contextlib
import dataclasses
import functools
import logging
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp

from diffusiongemma_jax.checkpoints.hub.origin import Origin
from diffusiongemma_jax.checkpoints.record import FORMAT_VERSION, Base, RunRecord
from diffusiongemma_jax.checkpoints.run import stored_work
from diffusiongemma_jax.checkpoints.stored import Source
from diffusiongemma_jax.core import registry
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.core.settings import Settings
from diffusiongemma_jax.data.preview import preview
from diffusiongemma_jax.lm import LanguageModel
from diffusiongemma_jax.model import Backend, ModelConfig, Params, Transformer, VisionConfig, init_params
from diffusiongemma_jax.model.decoder import DECODER
from diffusiongemma_jax.model.factors import init_factors
from diffusiongemma_jax.model.quantization import read_quantized
from diffusiongemma_jax.model.vision import VISION
from diffusiongemma_jax.model.weights import bytes_per_device, join_params, weight_dimensions
from diffusiongemma_jax.objectives import Context, Objective
from diffusiongemma_jax.objectives.objective import attach, build_objective, configured
from diffusiongemma_jax.parallel.capacity import describe_devices
from diffusiongemma_jax.parallel.mesh import Dimension
from diffusiongemma_jax.parallel.runtime import resolve_dtype
from diffusiongemma_jax.sampling.options import build_sampler, components_of
from diffusiongemma_jax.text.hub_tokenizer import HubTokenizer
from diffusiongemma_jax.training.forking import Fork, open_fork
from diffusiongemma_jax.training.idle_keys import refuse_idle_keys, refuse_others_keys
from diffusiongemma_jax.training.length import steps_for
from diffusiongemma_jax.training.optimizers import LearningRate, build_optimizer, learning_rate, with_default_rate
from diffusiongemma_jax.training.precision import with_precision
from diffusiongemma_jax.training.resuming import fix_keys, open_same_init
from diffusiongemma_jax.training.start import check_mask, dataset_builder, open_init, sampler_for
from diffusiongemma_jax.training.step import Trainer
from diffusiongemma_jax.training.tuning import Tuning

log = logging.getLogger(__name__)


class Experiment(NamedTuple):
    """A run that is ready to train. It holds no weights."""

    record: RunRecord
    objective: Objective
    trainer: Trainer
    rate: LearningRate  # by the update
    sampler: SamplerSettings
    source: Source | None
    fork: Fork | None = None

    @property
    def converts(self) -> bool:
        """Whether pretrained AR weights are being taught to denoise a bidirectional canvas."""
        return self.record.settings.init_weights and self.trainer.tuning.converting

    def starting_weights(self) -> tuple[Params, Params]:
        """The trainable ones and the frozen ones."""
        tuning = self.trainer.tuning
        own, adapters = tuning.split(self.trainer.abstract_state.weights)
        trainable, frozen = tuning.split(self._initial_values(join_params(self.trainer.abstract_frozen, own)))
        return join_params(trainable, init_factors(adapters, self._key) if adapters else {}), frozen

    def reference(self) -> Params | None:
        """What, beside the frozen weights, makes the model as the run began. With LoRA that is usually nothing."""
        if not self.objective.uses_reference:
            return None
        own, _ = self.trainer.tuning.split(self.trainer.abstract_state.weights)
        return own and self.trainer.tuning.split(self._initial_values(own))[0]

    def read_init(self, template: Params) -> Params:
        assert self.source is not None
        return read_quantized(self.source.read_merged, self.trainer.model, template)

    def language_model(self, params: Params) -> LanguageModel:
        return LanguageModel(self.trainer.model, params, self.record.tokenizer, self.record.stop_tokens, self.sampler)

    def copy_init_to(self, folder: Path) -> None:
        """Only the weights of a run need keeping."""
        if self.source and self.record.settings.init_weights:
            self.source.copy_to(folder)

    def origin(self) -> Origin | None:
        return self.source.origin(self.record.settings.init_weights) if self.source else None

    @property
    def _key(self) -> jax.Array:
        return jax.random.key(self.record.settings.seed)

    def _initial_values(self, template: Params) -> Params:
        """Of at least the weights in `template`."""
        if self.source is None or not self.record.settings.init_weights:
            return init_params(self.trainer.model, self._key)
        template = dict(template)
        fresh = {}
        if DECODER in template and not self.source.config.has_decoder_weights:
            fresh[DECODER] = init_factors(template.pop(DECODER), jax.random.fold_in(self._key, 2))
        return (template and self.read_init(template)) | fresh


def build_experiment(settings: Settings, workdir: Path | None = None, resuming: bool = False) -> Experiment:
    """If `workdir` holds a run, the experiment has what that run fixed at its start. `resuming` lets idle keys pass."""
    fork = open_fork(settings.fork, workdir)
    objective, tuning = _set_up(settings, workdir, resuming, fork)
    context = objective.context
    pretrained = context.init if settings.init_weights else None

    objective.data.load()
    train = dataclasses.replace(context.settings.train, steps=steps_for(context.settings.train, objective.data.size))
    context.settings = dataclasses.replace(context.settings, train=train)
    if settings.optimizer.decay_from >= train.steps:
        raise UsageError(f"optimizer.decay_from must be below train.steps ({train.steps}), or the rate never decays.")
    if objective.data.vision:
        context.model = context.model.clone(vision=objective.data.vision)
    elif settings.vision or VISION in settings.train.freeze:
        raise UsageError("The keys under vision, and freezing it, do not apply to data without images.")
    elif pretrained:
        tuning = carry_vision_encoder(context, tuning, pretrained.own_vision())
    trainer, rate = build_trainer(objective, tuning)
    record = _record(objective, trainer, pretrained)
    fingerprints = record.fingerprints | _fork_fingerprint(settings, fork, workdir)
    record = dataclasses.replace(record, fingerprints=fingerprints, set_sampler_keys=tuple(settings.sampler))
    if fork:
        fork.check(record)
    return Experiment(record, objective, trainer, rate, context.sampler, context.init, fork)


def rehearse(settings: Settings, workdir: Path | None = None) -> tuple[Settings, Trainer]:
    """The resolved settings and the trainer, after the checks that come before the data. Nothing is written."""
    objective, tuning = _set_up(settings, workdir, False, open_fork(settings.fork, workdir))
    with contextlib.closing(objective):
        builder = objective.context.builder
        if objective.data.reads and builder.sources:
            preview(builder, 1, prompts_only=objective.data.reads == "prompts")
        else:
            objective.data.load()
        return _resolved(objective.context), build_trainer(objective, tuning)[0]


def _set_up(settings: Settings, workdir: Path | None, resuming: bool, fork: Fork | None) -> tuple[Objective, Tuning]:
    """Comes before the data is read, so that a mistake is not refused only after a corpus has been tokenised."""
    objective = build_objective(settings)
    context = _context(objective, configured(objective, settings), workdir, resuming, fork)
    tuning = _tuning(context, context.init if settings.init_weights else None)
    attach(objective, context)
    objective.setup()
    tuning.check(context.model.config)
    build_sampler(context.sampler, context.builder.tokenizer.stop_tokens, context.model.config)
    check_mask(context.sampler, context.builder)
    build_trainer(objective, tuning)
    tuning.abstract(context.model)
    return objective, tuning


def _fork_fingerprint(settings: Settings, fork: Fork | None, workdir: Path | None) -> dict[str, str]:
    if fork:
        return {"fork": fork.fingerprint()}
    stored = stored_work(workdir) if settings.fork and workdir else None  # The parent's checkpoint has gone.
    return {"fork": stored.fingerprints.get("fork", "")} if stored else {}


def build_trainer(objective: Objective, tuning: Tuning) -> tuple[Trainer, LearningRate]:
    """The update of a run, and the schedule that it takes."""
    settings = objective.context.settings
    train = settings.train
    rate = learning_rate(settings.optimizer, train.steps, objective.updates)
    optimizer = build_optimizer(settings.optimizer, rate)
    return Trainer(objective.context.model, objective, optimizer, train.microbatches, train.average_decay, tuning), rate


def carry_vision_encoder(context: Context, tuning: Tuning, trained: VisionConfig | None) -> Tuning:
    """A run on text keeps one that `init` trained, frozen, since no other checkpoint has it."""
    if trained is None or context.settings.lora.rank:
        return tuning
    context.model = context.model.clone(vision=trained)
    return dataclasses.replace(tuning, freeze=(*tuning.freeze, VISION))


def microbatch(objective: Objective, settings: Settings) -> Dimension:
    """The rows of a microbatch, which the mesh must divide."""
    rows, named = objective.batch_rows(settings)
    count = settings.train.microbatches
    if rows % count:
        raise UsageError(f"train.microbatches ({count}) must divide {named} ({rows}).")
    return Dimension("batch", rows // count, f"{named} / train.microbatches")


def training_model(objective: Objective, settings: Settings, config: ModelConfig, backend: Backend) -> Transformer:
    """The network on the run's mesh, at its precision."""
    backend.check_divides([microbatch(objective, settings), *weight_dimensions(config)])
    train = settings.train
    if train.dtype == "mixed":
        return Transformer(config, dataclasses.replace(backend, narrow_products=True), jnp.float32, train.remat)
    return Transformer(config, backend, resolve_dtype(train.dtype, backend.platform), train.remat)


def _context(
    objective: Objective, settings: Settings, workdir: Path | None, resuming: bool, fork: Fork | None
) -> Context:
    """Opens `init`, and resolves the settings that do not depend on the data."""
    stored = stored_work(workdir) if workdir else None
    resuming = resuming or stored is not None
    if fork:
        settings = dataclasses.replace(settings, fork=str(fork))
    if fork and not stored:  # It keeps what its parent fixed, as if that were resuming.
        workdir = fork.folder
        stored = fork.record
    source = open_same_init(settings, workdir, stored) if workdir and stored else open_init(settings)
    settings = fix_keys(settings, stored, source)
    builder = dataset_builder(settings, source)
    refuse_others_keys(settings, objective, builder.model)
    if not resuming:
        refuse_idle_keys(settings, builder.model)
    backend = Backend.create(settings.mesh)
    settings = with_precision(settings, stored, builder.model, backend, objective.allows_mixed_precision)
    is_pretrained = source is not None and settings.init_weights
    optimizer = with_default_rate(settings.optimizer, is_pretrained, settings.lora.rank > 0)
    settings = dataclasses.replace(settings, optimizer=optimizer)
    model = training_model(objective, settings, builder.model, backend)
    inherited = source.sampler if source else SamplerSettings()
    sampler = sampler_for(settings, inherited, source is not None and not source.denoises, builder.model)
    return Context(settings, model, sampler, builder, source, resuming)


def _tuning(context: Context, pretrained: Source | None) -> Tuning:
    settings = context.settings
    source = context.init
    if source and source.is_lora and settings.lora.quantize != "none":
        log.warning("init's adapters are merged and then quantised, which may round away much of what they learnt.")
    elif pretrained and pretrained.prequantized() and (pretrained.is_lora or not settings.lora.rank):
        log.warning("init's weights are dequantised, and take more memory. Only LoRA on that checkpoint keeps them.")
    converting = source is not None and not source.denoises and not context.model.config.shifted
    prequantized = pretrained.prequantized_when_merged() if pretrained else {}
    return Tuning(settings.lora, settings.train.freeze, converting, prequantized)


def _record(objective: Objective, trainer: Trainer, pretrained: Source | None) -> RunRecord:
    """The run's resolved settings, and the fingerprints of all else that its result depends on."""
    context = objective.context
    settings = context.settings
    tokenizer = context.builder.tokenizer
    components = [
        ("objective", settings.objective),
        ("optimizer", settings.optimizer.name),
        ("task", settings.data.task),
        *components_of(context.sampler),
        *components_of(dataclasses.replace(context.sampler, mode="diffusion")),  # Its rules count in any mode.
        *context.components,
    ]

    @functools.cache
    def fingerprints(format_version: int) -> dict[str, str]:
        found = {"data": objective.data.fingerprint}
        if pretrained:
            found["init"] = pretrained.fingerprint_in(format_version)
        if isinstance(tokenizer, HubTokenizer):
            found["init's tokenizer"] = tokenizer.fingerprint()
        return found | registry.source_fingerprints(components, alone=format_version == 1)

    return RunRecord(
        settings=_resolved(context),
        tokenizer=objective.data.tokenizer,
        stop_tokens=tokenizer.stop_tokens,
        fingerprints=fingerprints(FORMAT_VERSION),
        parameter_bytes_per_device=bytes_per_device((trainer.abstract_state.weights, trainer.abstract_frozen)),
        start=Base(pretrained.id, pretrained.revision, pretrained.fingerprint()) if pretrained else None,
        version_1_fingerprints=lambda: fingerprints(1),
        hardware=describe_devices(context.model.backend),
    )


def _resolved(context: Context) -> Settings:
    """With every key of the model and of the sampler."""
    return dataclasses.replace(
        context.settings,
        model=dataclasses.asdict(context.model.config),
        sampler=dataclasses.asdict(context.sampler),
        vision=dataclasses.asdict(context.model.vision) if context.model.vision else {},
    )
