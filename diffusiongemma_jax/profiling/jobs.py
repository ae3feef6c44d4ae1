"""A job's real programs, with shapes in place of weights and data, so that they can be compiled for any mesh."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from diffusiongemma_jax.checkpoints.hub import released
from diffusiongemma_jax.checkpoints.hub.config import model_config
from diffusiongemma_jax.core.errors import UsageError, brief
from diffusiongemma_jax.core.settings import LoraSettings, Settings
from diffusiongemma_jax.data.datasets import DatasetBuilder
from diffusiongemma_jax.model import Backend, ModelConfig, Params, SoftTokens, Transformer, abstract_params
from diffusiongemma_jax.model.lora import abstract_adapters
from diffusiongemma_jax.model.quantization import abstract_quantized
from diffusiongemma_jax.model.vision import VISION
from diffusiongemma_jax.model.weights import join_params
from diffusiongemma_jax.objectives import Context, Objective, TrainStep
from diffusiongemma_jax.objectives.objective import attach, build_objective, configured
from diffusiongemma_jax.objectives.workload import Passes, Program, abstract_sampler_state
from diffusiongemma_jax.parallel.runtime import resolve_dtype
from diffusiongemma_jax.profiling.subject import Subject
from diffusiongemma_jax.sampling import prefill, run
from diffusiongemma_jax.sampling.generation import bucket, capacity_for, encode_images_one_by_one
from diffusiongemma_jax.sampling.loop import PREFILL_CHUNK
from diffusiongemma_jax.sampling.options import build_sampler
from diffusiongemma_jax.text.byte_tokenizer import ByteTokenizer
from diffusiongemma_jax.text.images import to_patches
from diffusiongemma_jax.training.experiment import build_trainer, carry_vision_encoder, training_model
from diffusiongemma_jax.training.optimizers import with_default_rate
from diffusiongemma_jax.training.programs import numbers_of
from diffusiongemma_jax.training.tuning import Tuning

# The programs that hold a step.
SAMPLER_LOOP = "sampler loop"
UPDATE = "update"
_STOP_TOKENS = (1,)  # Which they are changes no shape.


class Job(NamedTuple):
    model: Transformer
    description: str
    resident: dict[str, Any]  # the arrays that stay on the devices throughout, by part
    programs: dict[str, Program]
    passes: list[Passes]  # those of one step
    experts_touched: int  # of a layer, in one step
    advice: Sequence[str] = ()  # the objective's, for a step that does not fit


def sample_job(
    subject: Subject,
    backend: Backend,
    rows: int,
    prompt_tokens: int,
    dtype: str,
    quantize: str = "none",
    lora: LoraSettings | None = None,
) -> Job:
    """Prefill and the sampler's loop. With images, the vision encoder runs before them."""
    model = Transformer(subject.config, backend, resolve_dtype(dtype, backend.platform))
    options = subject.sampler
    params = abstract_quantized(model, quantize)
    if lora:
        params = join_params(params, abstract_adapters(abstract_params(model), lora))
    sampler = build_sampler(options, _STOP_TOKENS, model.config)
    rows += -rows % backend.shards("batch")
    capacity = capacity_for(model.config, bucket(prompt_tokens), options.max_new_tokens)
    state = abstract_sampler_state(model, rows, capacity)
    chunk = min(bucket(prompt_tokens), PREFILL_CHUNK)
    is_ar = not sampler.denoises
    length = prompt_tokens + options.max_new_tokens
    width = options.pass_tokens if model.config.shifted else model.config.canvas_length
    tokens = rows if is_ar else rows * width
    resident = {"weights": params, "cache and canvases": state, "waiting prompts": _copy(state) if rows > 1 else None}
    programs = {}
    soft_tokens = None
    if subject.images:
        encoder, soft_tokens = _vision_encoder(model.clone(vision=subject.vision), rows, bucket(subject.images, 1))
        resident["vision encoder"] = encoder.arguments[1]
        programs["vision encoder"] = encoder
    programs["prefill"] = Program(prefill, (model, params, sampler, state, chunk, soft_tokens), {})
    programs[SAMPLER_LOOP] = Program(run, (model, params, sampler, state, 0), {})
    return Job(
        model,
        f"sampling {rows} × ({prompt_tokens:,} tokens in, {options.max_new_tokens:,} out)"
        + _with_images(subject.images),
        resident,
        programs,
        [Passes(tokens, length, 1, 1 if is_ar or model.config.shifted else 2)],
        _experts_in_sampling(model.config, tokens // backend.shards("batch")),
    )


def _vision_encoder(model: Transformer, rows: int, images: int) -> tuple[Program, SoftTokens]:
    """The program that encodes a batch's images, and what it gives to prefill."""
    vision = model.vision_encoder().vision
    params = {VISION: abstract_params(model, model.dtype)[VISION]}
    patches = to_patches([()] * rows, images, vision)
    embeddings: Any = _zeros(model.dtype, rows, images, vision.max_tokens, model.config.width)
    soft_tokens = SoftTokens(embeddings, patches.counts, patches.starts, vision.both_ways)
    return Program(encode_images_one_by_one, (model, params, patches), {}), soft_tokens


def _with_images(images: int) -> str:
    return f", with {images} image{'s' * (images > 1)} in each prompt" if images else ""


def _experts_in_reach(config: ModelConfig, tokens: int) -> int:
    return min(config.num_experts, tokens * config.experts_per_token)


def _experts_in_sampling(config: ModelConfig, tokens: int) -> int:
    """The report's figure holds for the released experts and one canvas. A larger batch touches more."""
    reported = model_config(released.CONFIG_26B)
    keys = ("width", "num_experts", "experts_per_token", "expert_width")
    is_as_reported = tokens <= reported.canvas_length and all(
        getattr(config, key) == getattr(reported, key) for key in keys
    )
    reach = _experts_in_reach(config, tokens)
    return min(reach, released.USUAL_EXPERTS) if is_as_reported else reach


def train_job(subject: Subject, backend: Backend, settings: Settings) -> Job:
    """The update that `train` runs, on the objective's largest batch, and whatever else the objective runs."""
    objective = _objective(subject, backend, settings)
    context = objective.context
    tuning = Tuning(context.settings.lora, settings.train.freeze, subject.converting)
    tuning.check(subject.config)
    if not subject.images:
        tuning = carry_vision_encoder(context, tuning, subject.vision)
    trainer, rate = build_trainer(objective, tuning)
    frozen = trainer.abstract_frozen
    # Copies, so that they count as arrays of their own.
    state = trainer.abstract_state._replace(averaged=_copy(trainer.abstract_state.averaged))
    reference = _copy(tuning.split(state.weights)[0]) if objective.uses_reference else None
    resident = {
        "frozen weights": frozen,
        "trained weights": state.weights,
        "optimiser": state.optimizer,
        "averaged weights": state.averaged,
        "reference": reference,
    }
    params = join_params(frozen, state.weights)
    batch, totals = _first_batch(objective, params)
    workload = objective.workload(params, batch)
    update = Program(trainer.update, (state, frozen, reference, batch, totals, 0, 1, numbers_of(trainer, rate)), {})
    others = {name: Program(*program) for name, program in workload.programs.items()}
    tokens = max(leaf.size for leaf in jax.tree.leaves(batch))
    return Job(
        context.model,
        workload.description + _with_images(subject.images),
        resident,
        others | {UPDATE: update},
        list(workload.passes),
        _experts_in_reach(subject.config, tokens),
        workload.advice,
    )


def _objective(subject: Subject, backend: Backend, settings: Settings) -> Objective:
    """Set up as in `train`, but with no file to read, and a stand-in for the tokenizer."""
    if settings.data.path or settings.data.sources:
        data = dataclasses.replace(settings.data, path="", sources=(), task="", task_args={})
        settings = dataclasses.replace(settings, data=data)
    objective = build_objective(settings)
    settings = configured(objective, settings)
    optimizer = with_default_rate(settings.optimizer, bool(settings.init), settings.lora.rank > 0)
    settings = dataclasses.replace(settings, optimizer=optimizer)
    model = training_model(objective, settings, subject.config, backend)
    model = model.clone(vision=subject.vision) if subject.images else model
    builder = DatasetBuilder(settings.data, ByteTokenizer(), subject.config, 0, settings.seed)
    attach(objective, Context(settings, model, subject.sampler, builder, planning=True, images=subject.images))
    if subject.images and not objective.data.reads:
        raise UsageError(f"objective={settings.objective} does not take images. Plan it without them.")
    objective.setup()
    objective.close()
    return objective


def _first_batch(objective: Objective, params: Params) -> tuple[Any, Any]:
    """The shapes of the first update's batch and totals."""
    settings = objective.context.settings

    def make(params: Params) -> tuple[Any, Any]:
        step = TrainStep(1, settings.train.steps, settings.seed, objective.updates, lambda which="current": params)
        batch = objective.abstract_batch(step)
        return batch, objective.totals(batch)

    try:
        return jax.eval_shape(make, params)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise UsageError(
            f"The objective's batches need the values of the weights, and plan has only their shapes ({brief(error)}). "
            "Define abstract_batch."
        ) from error


def _zeros(dtype: Any, *shape: int) -> np.ndarray:
    return np.broadcast_to(np.zeros((), dtype), shape)


def _copy(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding), tree)
