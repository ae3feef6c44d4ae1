"""Writes any checkpoint as a Hugging Face folder, a layer at a time. docs/formats.md has the layout."""

import collections
import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from diffusiongemma_jax.checkpoints import staging
from diffusiongemma_jax.checkpoints.hub import generation
from diffusiongemma_jax.checkpoints.hub.config import family_of, model_config, resolve, text_level
from diffusiongemma_jax.checkpoints.hub.folder import EXTRA_CONFIG, EXTRA_WEIGHTS, Extras
from diffusiongemma_jax.checkpoints.hub.names import EXTRA, TensorNames, is_vision
from diffusiongemma_jax.checkpoints.hub.quantization_config import without_quantization
from diffusiongemma_jax.checkpoints.hub.tensors import FLOATS, write_json, write_tensors
from diffusiongemma_jax.checkpoints.model_card import model_card
from diffusiongemma_jax.checkpoints.peft.export import adapter_files
from diffusiongemma_jax.checkpoints.sources import open_source
from diffusiongemma_jax.checkpoints.stored import EXPORT_MANIFEST, LazyModel
from diffusiongemma_jax.core import checksums
from diffusiongemma_jax.core.errors import NonFiniteError, UsageError
from diffusiongemma_jax.core.files import read_optional, user_path
from diffusiongemma_jax.core.schema import check
from diffusiongemma_jax.core.settings import DType, MeshSettings
from diffusiongemma_jax.families import gemma, gemma_vision
from diffusiongemma_jax.model import Backend, ModelConfig, Params, Transformer, abstract_params, merge_lora
from diffusiongemma_jax.model.layer_scalars import find_ties
from diffusiongemma_jax.model.vision import VISION
from diffusiongemma_jax.model.weights import select
from diffusiongemma_jax.text.byte_tokenizer import ByteTokenizer

if TYPE_CHECKING:
    from diffusiongemma_jax import LanguageModel

Tensors = dict[str, np.ndarray]

SHARD_BYTES = 4 << 30

log = logging.getLogger(__name__)


def export(
    src: "str | os.PathLike[str] | LanguageModel",
    to: str | os.PathLike[str],
    dtype: str = "auto",
    *,
    base: str | os.PathLike[str] | None = None,
    averaged: bool = True,
    adapter: bool = False,
) -> None:
    """Writes a Hugging Face folder that `transformers` loads, with LoRA merged. `to` must be new or empty.

    `src` is whatever `load` takes, with its `base` and `averaged`, or a `LanguageModel` in memory. For weights that
    you trained, pass `dataclasses.replace(lm, params=params)`, which keeps the family that `lm` was loaded from.

    `dtype` is `float32`, `bfloat16`, or `auto`, which rounds nothing: it is a folder's own type if the weights are
    still that folder's, and otherwise float32. Quantised weights are dequantised.

    With `adapter`, a LoRA run is written as a PEFT adapter, without its base. Either folder has a model card.
    """
    check("dtype", dtype, DType)
    target = user_path(to).resolve()
    staging.check_empty(target)
    if not isinstance(src, str | os.PathLike):
        if base or not averaged:
            raise UsageError("base and averaged do not apply to a model in memory. Give them to `load`.")
        if adapter:
            raise UsageError("A model in memory is exported whole. For an adapter, give the LoRA run's directory.")
        in_memory = _in_memory(src)
        _export_model(in_memory, dtype, target, model_card(in_memory, src.source))
        return
    source = open_source(src, averaged, base)
    if adapter:
        files = adapter_files(source, dtype)
        with _finished(target, model_card(source, source, averaged, is_adapter=True)) as folder:
            files.write(folder)
    else:
        _export_model(source, dtype, target, model_card(source, source, averaged))


@contextlib.contextmanager
def _finished(target: Path, card: str) -> Iterator[Path]:
    """Gives a folder to write in, and adds what every export has."""
    with staging.staged(target) as folder:
        yield folder
        (folder / "README.md").write_text(card, encoding="utf-8")
        weights = [name for name in checksums.names_in(folder) if name.endswith(".safetensors")]
        checksums.write_manifest(folder / EXPORT_MANIFEST, checksums.of_files(folder, weights))


def _export_model(source: LazyModel, dtype: str, target: Path, card: str) -> None:
    origin = source.origin(True)
    if source.sampler.corruption != "uniform" and not source.config.shifted:
        log.warning(f"This model undoes {source.sampler.corruption} noise, and `transformers` samples with uniform.")
    if source.config.decoder_rank and not source.config.shifted:
        log.warning(
            "The encoder and the decoder have different adapters, and only the encoder's can be merged. This package "
            "reads the rest, but `transformers` would run another decoder. For that library, export with --adapter."
        )
    config = _hub_config(source, _main_dtype(source, dtype))
    _check_describes(config, source.config)
    names = TensorNames(family_of(config), origin.stored if origin else ())
    with _finished(target, card) as folder:
        _write_tensors(source, names, dtype, folder)
        _write_configs(source, config, folder)


def _in_memory(lm: "LanguageModel") -> LazyModel:
    stored = lm.source

    def read_params(template: Params) -> Params:
        if VISION in template and VISION not in lm.params and stored:  # It is loaded only for an image.
            return stored.read_merged(template)
        held = flatten_dict(select(lm.params, lambda path: path[0] in template))
        params = merge_lora(unflatten_dict({path: weight.astype(jnp.float32) for path, weight in held.items()}))
        if jax.tree.map(np.shape, params) != jax.tree.map(np.shape, template):
            raise UsageError(f"params[{min(template)!r}] does not fit the model's config. Pass all of its weights.")
        return params

    return LazyModel(
        config=lm.config,
        tokenizer=lm.tokenizer,
        stop_tokens=lm.stop_tokens,
        sampler=lm.sampler_defaults,
        read_params=read_params,
        origin=lambda tensors: stored.origin(tensors) if stored else None,
        own_vision=lambda: lm.model.vision or (stored.own_vision() if stored else None),
    )


def _hub_config(source: LazyModel, dtype: str) -> dict[str, Any]:
    """The original `config.json`, or else a Gemma 4's, with the few keys that training and export may change."""
    model = source.config
    origin = source.origin(False)
    config = without_quantization(origin.config) if origin else gemma.config_from_scratch(model, source.own_vision())
    config["dtype"] = dtype
    for level in (config, *(value for key, value in config.items() if key.endswith("_config") and type(value) is dict)):
        level.update({key: dtype for key in ("dtype", "torch_dtype") if key in level})
    before = resolve(config)
    if model.max_context != before.get("max_position_embeddings", model.max_context):
        text_level(config)["max_position_embeddings"] = model.max_context
    if family_of(config).denoises:
        config["canvas_length"] = model.canvas_length
    # Other loaders may ignore a head that is called tied. DiffusionGemma's key also ties its encoder to its decoder.
    elif model.tie_embeddings != before.get("tie_word_embeddings", model.tie_embeddings):
        config["tie_word_embeddings"] = text_level(config)["tie_word_embeddings"] = model.tie_embeddings
    return config


def _check_describes(config: dict[str, Any], model: ModelConfig) -> None:
    """Reads `config` back, so that no export opens as another model."""
    exempt = {"tie_embeddings", "canvas_length", "shifted", "decoder_rank"}  # The tensors and `Extras` say these.
    if not model.num_experts:
        exempt |= {"experts_per_token", "expert_width", "shared_mlp", "renormalize_router"}
    if "sliding" not in model.layer_types:
        exempt |= {"rope_theta", "rope_fraction", "rope_scaling"}
    read_back = dataclasses.asdict(model_config(config, strict=False))
    for key, value in dataclasses.asdict(model).items():
        if key not in exempt and value != read_back[key]:
            raise UsageError(f"This model cannot be exported: its family has no equal of model.{key}={value!r}.")


def _main_dtype(source: LazyModel, dtype: str) -> str:
    """The type of the weights that `transformers` reads."""
    if dtype != "auto":
        return dtype
    origin = source.origin(True)
    if origin is None or not source.keeps_origin():
        return "float32"
    types = {FLOATS.get(tensor.dtype) for name, tensor in origin.stored.items() if not name.startswith(EXTRA)} - {None}
    return str(types.pop()) if len(types) == 1 else "float32"


def _write_tensors(source: LazyModel, names: TensorNames, dtype: str, folder: Path) -> None:
    origin = source.origin(True)
    main_dtype = jnp.dtype(_main_dtype(source, dtype))
    # The decoder's own weights were trained in float32, whatever the type of a parent that is given back as it was.
    extra_dtype = jnp.dtype("float32" if dtype == "auto" else dtype)
    extra: Tensors = {}

    def groups() -> Iterator[Tensors]:
        for tensors in _model_tensors(source, names):
            for name in [name for name in tensors if name.startswith(EXTRA)]:
                extra[name] = np.ascontiguousarray(tensors.pop(name), extra_dtype)
            yield {name: np.ascontiguousarray(tensor, main_dtype) for name, tensor in tensors.items()}
        for name, tensor in (origin.carried if origin else {}).items():
            if not (source.own_vision() and is_vision(name)):
                yield {name: tensor.read()}

    _write_shards(groups(), folder)
    if source.denoises and extra:
        (folder / EXTRA_WEIGHTS).parent.mkdir()
        write_tensors(extra, folder / EXTRA_WEIGHTS)


def _write_configs(source: LazyModel, config: dict[str, Any], folder: Path) -> None:
    origin = source.origin(False)
    vision = source.own_vision()
    if origin:
        origin.copy_files(folder)
    elif vision:
        write_json(folder / "preprocessor_config.json", gemma_vision.processor_config(vision))
    if source.tokenizer:
        source.tokenizer.save(folder)
    write_json(folder / "config.json", config)
    original = read_optional(folder / "generation_config.json")
    written = generation.generation_config(original, source.sampler, source.stop_tokens, family_of(config).denoises)
    write_json(folder / "generation_config.json", written)
    if source.denoises:
        theirs = dataclasses.asdict(generation.sampler_settings(written))
        ours = dataclasses.asdict(source.sampler)
        extras = Extras(
            canvas_length=source.config.canvas_length,
            sampler={key: value for key, value in ours.items() if theirs[key] != value},
            plain_text=source.tokenizer is not None and source.tokenizer.plain,
            byte_tokenizer=isinstance(source.tokenizer, ByteTokenizer),
            shifted=source.config.shifted,
            decoder_rank=source.config.decoder_rank,
        )
        (folder / EXTRA_CONFIG).parent.mkdir(exist_ok=True)
        write_json(folder / EXTRA_CONFIG, extras.to_json())


def _model_tensors(source: LazyModel, names: TensorNames) -> Iterator[Tensors]:
    """Each layer in turn, in their names and layout. Adapters are merged in float32, whatever the final type."""
    model = Transformer(source.config, Backend.create(MeshSettings(data=1)), vision=source.own_vision())
    intact = source.origin(True) if source.keeps_origin() else None
    untied = 0
    for key, template in abstract_params(model).items():
        params = jax.device_get(source.read_merged({key: template}))
        untied += sum(not is_tied.all() for is_tied in find_ties(params).values())
        weights = flatten_dict(params, sep="/")
        pieces = collections.defaultdict(list)
        for path, location in sorted(names.locate(params).items(), key=lambda item: item[1].first_output):
            weight = weights[path]
            if not np.isfinite(weight).all():
                raise NonFiniteError(f"{path} holds NaN or infinity, so nothing was exported.")
            if location.offset:  # Adding it and taking it away again would round a small weight.
                weight = intact.stored[location.name].read() if intact else weight - np.float32(location.offset)
            pieces[location.name].append(weight.mT if location.transposed else weight)
        yield {name: _fused(parts) for name, parts in pieces.items()}
    if untied and names.family.denoises:
        log.warning(
            f"The encoder's and the decoder's layer scalars differ in {untied} layers. `transformers` reads both; "
            "vLLM keeps one, and would serve another model."
        )


def _fused(parts: list[np.ndarray]) -> np.ndarray:
    """Matrices [..., out, in] or vectors [out], joined along their outputs."""
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-min(2, parts[0].ndim))


def _write_shards(groups: Iterable[Tensors], folder: Path) -> None:
    """Holds one file's tensors at a time. The files are named at the end, when their number is known."""
    shards: list[dict[str, int]] = []
    held: Tensors = {}

    def flush() -> None:
        write_tensors(held, folder / str(len(shards)))
        shards.append({name: tensor.nbytes for name, tensor in held.items()})
        held.clear()

    for group in groups:
        if held and sum(tensor.nbytes for tensor in (held | group).values()) > SHARD_BYTES:
            flush()
        held.update(group)
    flush()
    files = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    for number, file in enumerate(files if len(shards) > 1 else ["model.safetensors"]):
        (folder / str(number)).rename(folder / file)
    if len(shards) > 1:
        weight_map = {name: file for file, shard in zip(files, shards, strict=True) for name in shard}
        index = {"metadata": {"total_size": sum(sum(shard.values()) for shard in shards)}, "weight_map": weight_map}
        write_json(folder / "model.safetensors.index.json", index)
