"""Writes a LoRA run as a PEFT adapter."""

import collections
import dataclasses
import logging
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict

from diffusiongemma_jax.checkpoints.hub.config import family_of
from diffusiongemma_jax.checkpoints.hub.folder import EXTRA_CONFIG, EXTRA_WEIGHTS
from diffusiongemma_jax.checkpoints.hub.tensors import write_json, write_tensors
from diffusiongemma_jax.checkpoints.peft import layout
from diffusiongemma_jax.checkpoints.peft.config import CONFIG, WEIGHTS
from diffusiongemma_jax.checkpoints.peft.extras import AdapterExtras
from diffusiongemma_jax.checkpoints.peft.factors import Factors, total
from diffusiongemma_jax.checkpoints.peft.layout import Target, factor_names, module_of, targets_of
from diffusiongemma_jax.checkpoints.stored import Source
from diffusiongemma_jax.core.errors import NonFiniteError, UsageError
from diffusiongemma_jax.core.settings import MeshSettings
from diffusiongemma_jax.model import Backend, Transformer, abstract_params
from diffusiongemma_jax.model.decoder import DECODER
from diffusiongemma_jax.model.layers import ADAPTER
from diffusiongemma_jax.text.hub_tokenizer import HubTokenizer

Weights = dict[layout.Path, np.ndarray]
Updates = dict[layout.Path, list[Factors]]  # by our matrix; they add up

log = logging.getLogger(__name__)


class AdapterFiles(NamedTuple):
    config: dict[str, Any]
    tensors: dict[str, np.ndarray]
    extras: AdapterExtras | None
    extra_tensors: dict[str, np.ndarray]
    tokenizer: HubTokenizer | None

    def write(self, folder: Path) -> None:
        write_json(folder / CONFIG, self.config)
        write_tensors(self.tensors, folder / WEIGHTS)
        if self.tokenizer:
            self.tokenizer.save(folder)
        if self.extras:
            (folder / EXTRA_CONFIG).parent.mkdir()
            write_json(folder / EXTRA_CONFIG, self.extras.to_json())
        if self.extra_tensors:
            write_tensors(self.extra_tensors, folder / EXTRA_WEIGHTS)


def adapter_files(source: Source, dtype: str) -> AdapterFiles:
    """One adapter for `source` and for any LoRA runs that it started from. None of the base's weights is read."""
    base, *stages = _chain(source)
    origin = base.origin(False)
    assert origin is not None
    family = family_of(origin.config)
    shared, whole = _trained(stages)
    for_decoder = _pop_decoder_adapters(whole) if not source.config.shifted else {}

    targets = targets_of(family, source.config)
    by_name = {name: target for target in targets for name in target.names}
    updates: dict[str, Factors] = {}
    for target in targets:
        in_both = _fused(target, shared)
        # With one name, the encoder's sum is also the decoder's.
        for name, parts in zip(target.names, [in_both, in_both + _fused(target, for_decoder)], strict=False):
            update = total(parts)
            if update:
                updates[name] = update
    if not updates:  # as after conversion on prompts alone. PEFT refuses an adapter with no target.
        first = next(target for target in targets if ("layer_0", "attention", "query") in target.pieces)
        updates[first.names[0]] = first.from_peft(*map(np.zeros, first.factor_shapes(1)))

    stored_type = jnp.dtype("float32" if dtype == "auto" else dtype)
    tensors = {}
    for name, pair in factor_names(by_name, updates.__contains__).items():
        for key, factor in zip(pair, by_name[name].to_peft(updates[name]), strict=True):
            tensors[key] = np.ascontiguousarray(factor, stored_type)
    if source.quantize != "none":
        log.warning(f"This adapter was fitted to its base in {source.quantize}. `peft` will not round the base so.")
    return AdapterFiles(
        config=_config(base, updates, family.denoises),
        tensors=tensors,
        extras=_extras(source, whole) if source.denoises else None,
        extra_tensors={".".join(path): np.ascontiguousarray(weight, stored_type) for path, weight in whole.items()},
        tokenizer=source.tokenizer if isinstance(source.tokenizer, HubTokenizer) else None,
    )


def _chain(source: Source) -> list[Source]:
    """The whole model, and then each adapter on it in turn."""
    chain = [source]
    while chain[0].base:
        chain.insert(0, chain[0].base())
    base, *stages = chain
    if not stages:
        raise UsageError(f"{source.id} is not a LoRA run, so it has no adapter. Export it whole.")
    if base.is_run:
        raise UsageError(
            f"{source.id} adapts a run, and a PEFT adapter needs a Hugging Face model as its base. "
            "Export it whole, or export that run and train the adapter on the export."
        )
    if len(stages) > 1 and any(stage.quantize != "none" for stage in stages):
        raise UsageError(f"{source.id} has lora.quantize between its adapters, so they do not add up. Export it whole.")
    return chain


def _trained(stages: list[Source]) -> tuple[Updates, Weights]:
    """The adapters, which add up, and the weights that were trained whole, of which the latest count."""
    updates: Updates = collections.defaultdict(list)
    whole = {}
    for stage in stages:
        template = abstract_params(Transformer(stage.config, Backend.create(MeshSettings(data=1))))
        trained = flatten_dict(jax.device_get(stage.read_trained(template)))
        for path, weight in trained.items():
            if not np.isfinite(weight).all():
                raise NonFiniteError(f"{'/'.join(path)} holds NaN or infinity, so nothing was exported.")
            if not any(name.endswith(ADAPTER) for name in path):
                whole[path] = weight
            elif path[-1] == "a":
                *modules, matrix, _ = path
                updates[*modules, matrix.removesuffix(ADAPTER)].append(Factors(weight, trained[*modules, matrix, "b"]))
    return updates, whole


def _pop_decoder_adapters(whole: Weights) -> Updates:
    """PEFT can hold those of a DiffusionGemma, whose decoder has modules of its own."""
    matrices = {path[1:-1] for path in whole if path[0] == DECODER}
    return {path: [Factors(whole.pop((DECODER, *path, "a")), whole.pop((DECODER, *path, "b")))] for path in matrices}


def _fused(target: Target, updates: Updates) -> list[Factors]:
    return [
        update.placed(outputs.start, target.shape[-2])
        for path, outputs in target.pieces.items()
        for update in updates.get(path, [])
    ]


def _config(base: Source, updates: dict[str, Factors], denoises: bool) -> dict[str, Any]:
    """The scale is in `lora_B`, so each alpha equals its rank. Whole names keep PEFT out of the vision encoder."""
    modules = {module_of(name): update.rank for name, update in updates.items() if _is_linear(name, update)}
    parameters = {name: update.rank for name, update in updates.items() if not _is_linear(name, update)}
    ranks = modules | parameters
    usual = collections.Counter(ranks.values()).most_common(1)[0][0]
    others = {name: rank for name, rank in ranks.items() if rank != usual}
    return {
        "peft_type": "LORA",
        "task_type": None if denoises else "CAUSAL_LM",
        "base_model_name_or_path": base.id,
        "revision": base.revision or None,
        "inference_mode": True,
        "r": usual,
        "lora_alpha": usual,
        "rank_pattern": others,
        "alpha_pattern": others,
        "target_modules": sorted(modules),
        "target_parameters": sorted(parameters) or None,
    }


def _is_linear(name: str, update: Factors) -> bool:
    """Qwen3-MoE's router has a `weight`, but is not a linear module."""
    return update.a.ndim == 2 and not name.endswith(".mlp.gate.weight")


def _extras(source: Source, whole: Weights) -> AdapterExtras:
    keys = ("canvas_length", "max_context", *(("shifted", "decoder_rank") if source.config.shifted else ()))
    return AdapterExtras(
        model={key: getattr(source.config, key) for key in keys},
        sampler=dataclasses.asdict(source.sampler),
        stop_tokens=source.stop_tokens,
        plain_text=source.tokenizer is not None and source.tokenizer.plain,
        quantize=source.quantize,  # type: ignore[arg-type]
        weights=tuple(sorted({path[0] for path in whole})),
    )
