"""A PEFT adapter on its base, as one model."""

import dataclasses
import functools
from pathlib import Path

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from diffusiongemma_jax.checkpoints.hub.config import family_of
from diffusiongemma_jax.checkpoints.hub.folder import EXTRA_WEIGHTS, every_stop_token, has_tokenizer
from diffusiongemma_jax.checkpoints.hub.tensors import read_headers
from diffusiongemma_jax.checkpoints.peft import layout
from diffusiongemma_jax.checkpoints.peft.config import WEIGHTS, AdapterConfig
from diffusiongemma_jax.checkpoints.peft.extras import AdapterExtras, read_extras
from diffusiongemma_jax.checkpoints.peft.factors import Factors
from diffusiongemma_jax.checkpoints.peft.reading import read_floats, read_updates
from diffusiongemma_jax.checkpoints.stored import EXPORT_MANIFEST, Source, hash_of
from diffusiongemma_jax.core import checksums
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.files import file_digest
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.core.schema import parse
from diffusiongemma_jax.model import ModelConfig, Params, Transformer, abstract_params
from diffusiongemma_jax.model.decoder import DECODER
from diffusiongemma_jax.model.layers import ADAPTER
from diffusiongemma_jax.model.lora import abstract_factors
from diffusiongemma_jax.model.quantization import abstract_plain
from diffusiongemma_jax.model.weights import join_params, select
from diffusiongemma_jax.text.hub_tokenizer import HubTokenizer

Weights = dict[layout.Path, np.ndarray]


def adapter_source(folder: Path, config: AdapterConfig, base: Source, name: str, revision: str) -> Source:
    """An adapter is small, so all of it is read and checked now."""
    origin = base.origin(False)
    assert origin is not None
    family = family_of(origin.config)
    try:
        checksums.check(folder, checksums.read_manifest(folder / EXPORT_MANIFEST) or {})
        extras = read_extras(folder)
        source = _with_settings(base, folder, extras)
        updates = read_updates(folder, config, family, source.config)
        whole = _whole_weights(folder, extras.weights, source.config) if extras and extras.weights else {}
    except checksums.Damage as error:
        advice = f"Restore it. If you changed the weights on purpose, delete {EXPORT_MANIFEST}."
        raise UsageError(f"The adapter {name} is damaged ({error}). {advice}") from error
    except UsageError as error:
        raise UsageError(f"Cannot load the adapter {name}: {error}") from error
    model = source.config
    if family.denoises and not model.shifted:
        rank = max((factors.rank for factors in updates.decoder.values()), default=0)
        model = dataclasses.replace(model, decoder_rank=rank)
        whole |= _decoder_weights(updates.decoder, model)

    def read_trained(template: Params) -> Params:
        params = {}
        for path, weight in flatten_dict(abstract_plain(template)).items():
            if path in whole:
                params[path] = _put(whole[path], weight)
            if path in updates.shared:
                factors = updates.shared[path]
                placed = jax.tree.map(_put, factors._asdict(), abstract_factors(weight, factors.rank))
                params[*path[:-1], path[-1] + ADAPTER] = placed
        return unflatten_dict(params)

    def read_params(template: Params) -> Params:
        rest = select(template, lambda path: path not in whole)
        return join_params(base.read_params(rest) if rest else {}, read_trained(template))

    @functools.cache
    def fingerprint() -> str:
        files = [file_digest(folder / file) for file in (WEIGHTS, EXTRA_WEIGHTS) if (folder / file).exists()]
        scales = [config.r, config.lora_alpha, config.use_rslora, config.rank_pattern, config.alpha_pattern]
        return hash_of([files, scales, source.quantize, base.fingerprint()])

    is_idle = not any(factors.b.any() for factors in updates.shared.values()) and source.quantize == "none"
    return dataclasses.replace(
        source,
        id=name,
        revision=revision,
        config=model,
        read_params=read_params,
        read_trained=read_trained,
        fingerprint=fingerprint,
        sampled_fingerprint=fingerprint,
        keeps_origin=lambda: is_idle and (model.shifted or not whole),
        is_lora=True,
        base=lambda: base,
    )


def _with_settings(base: Source, folder: Path, extras: AdapterExtras | None) -> Source:
    """`base`, with the tokenizer that the adapter was trained with, and with its run's settings if it is ours."""
    source = base
    if extras:
        source = dataclasses.replace(
            base,
            config=parse(ModelConfig, dataclasses.asdict(base.config) | extras.model, "model."),
            tokenizer=base.tokenizer and base.tokenizer.for_plain_text(extras.plain_text),
            stop_tokens=extras.stop_tokens,
            sampler=parse(SamplerSettings, extras.sampler, "sampler."),
            denoises=True,
            quantize=extras.quantize,
        )
    if not has_tokenizer(folder):
        return source
    plain = source.tokenizer is not None and source.tokenizer.plain
    tokenizer = HubTokenizer(folder, source.stop_tokens, extras.plain_text if extras else plain)
    stop_tokens = every_stop_token(tokenizer, source.stop_tokens, source.config.vocab_size)
    return dataclasses.replace(source, tokenizer=tokenizer, stop_tokens=stop_tokens)


def _whole_weights(folder: Path, subtrees: tuple[str, ...], model: ModelConfig) -> Weights:
    shapes = flatten_dict(select(abstract_params(Transformer(model)), lambda path: path[0] in subtrees))
    stored = {tuple(name.split(".")): tensor for name, tensor in read_headers([folder / EXTRA_WEIGHTS]).items()}
    for path in sorted(shapes.keys() | stored.keys()):
        if path not in shapes or path not in stored or stored[path].shape != shapes[path].shape:
            raise UsageError(f"{EXTRA_WEIGHTS} does not fit the base at {'.'.join(path)}.")
    return {path: read_floats(tensor) for path, tensor in stored.items()}


def _decoder_weights(differences: dict[layout.Path, Factors], model: ModelConfig) -> Weights:
    """The decoder's adapters all have one rank, so the smaller and the absent ones are filled with zeros."""
    shapes = flatten_dict(select(abstract_params(Transformer(model)), lambda path: path[0] == DECODER))
    weights = {path: np.zeros(weight.shape, np.float32) for path, weight in shapes.items()}
    for path, difference in differences.items():
        padded = difference.padded(model.decoder_rank)
        weights[DECODER, *path, "a"] = padded.a
        weights[DECODER, *path, "b"] = padded.b
    return weights


def _put(values: np.ndarray, template: jax.ShapeDtypeStruct) -> jax.Array:
    return jax.device_put(values.astype(template.dtype), template.sharding)
