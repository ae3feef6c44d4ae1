"""Reads and writes `generation_config.json`: the sampler's defaults and the stop tokens."""

import dataclasses
import logging
from typing import Any

from diffusiongemma_jax.checkpoints.hub.config import resolve
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.core.schema import parse
from diffusiongemma_jax.families.family import HubConfig, Json

# Our key, and theirs.
_DIFFUSION_KEYS = {
    "max_steps": "max_denoising_steps",
    "stop_entropy": "confidence_threshold",
    "temperature_start": "t_max",
    "temperature_end": "t_min",
}
_AR_KEYS = ("temperature", "top_k", "top_p")
_TINY = 1e-9
_ENTROPY_BOUND = "EntropyBoundSamplerConfig"
# With the value at which each does nothing.
_NOT_APPLIED = {"no_repeat_ngram_size": 0, "num_beams": 1, "min_p": 0, "typical_p": 1}
_NOT_APPLIED |= dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "min_new_tokens"), 0)
_NOT_APPLIED |= dict.fromkeys(("min_length", "stop_strings", "sequence_bias", "epsilon_cutoff", "eta_cutoff"), 0)

log = logging.getLogger(__name__)


def sampler_settings(generation: Json) -> SamplerSettings:
    given = {**generation, **(generation.get("sampler_config") or {})}
    given = {key: value for key, value in given.items() if value is not None}
    if given.get("_cls_name", _ENTROPY_BOUND) != _ENTROPY_BOUND:
        raise UsageError(f"The sampler {given['_cls_name']!r} is not supported; only the entropy bound is.")
    stability = HubConfig(given).require("stability_threshold", 0, 1)
    for key, idle in _NOT_APPLIED.items():
        if (given.get(key) or idle) != idle:
            log.warning(f"generation_config.json sets {key}, which this sampler does not apply.")
    names = _DIFFUSION_KEYS | {key: key for key in ("max_new_tokens", "entropy_bound", "repetition_penalty")}
    if given.get("do_sample"):
        names |= {key: key for key in _AR_KEYS}
        given.setdefault("temperature", 1.0)
    values = {ours: given[theirs] for ours, theirs in names.items() if theirs in given}
    return parse(SamplerSettings, values | ({"stop": "confident"} if stability == 0 else {}))


def stop_tokens(config: Json, generation: Json) -> tuple[int, ...]:
    """The ids that end a reply. The first is EOS, which also fills the last canvas in training."""
    for level in (generation, config, resolve(config)):
        tokens = level.get("eos_token_id")
        if tokens is not None:
            return tuple(map(int, tokens if isinstance(tokens, list) else [tokens]))
    return ()


def generation_config(original: Json, sampler: SamplerSettings, stops: tuple[int, ...], denoises: bool) -> Json:
    """`original` with all of `sampler` that the family's `generate` in `transformers` can take."""
    ours = dataclasses.asdict(sampler)
    # With `_from_model_config`, `transformers` would make the file again from config.json.
    replaced = (*_AR_KEYS, "repetition_penalty", "do_sample", "_from_model_config", "max_length")
    written: dict[str, Any] = {key: value for key, value in original.items() if key not in replaced}
    written |= {"max_new_tokens": sampler.max_new_tokens, **({"eos_token_id": list(stops)} if stops else {})}
    if denoises:
        written |= {theirs: ours[key] for key, theirs in _DIFFUSION_KEYS.items()}
        # `transformers` refuses a zero threshold or bound, and a temperature that does not fall.
        written["confidence_threshold"] = max(sampler.stop_entropy, _TINY)
        written["t_min"] = min(sampler.temperature_end, sampler.temperature_start - _TINY)
        written["sampler_config"] = {"_cls_name": _ENTROPY_BOUND, "entropy_bound": max(sampler.entropy_bound, _TINY)}
        written["stability_threshold"] = int(sampler.stop != "confident")
    elif sampler.temperature:
        written |= {"do_sample": True, **{key: ours[key] for key in _AR_KEYS}}
    if not denoises and sampler.repetition_penalty != 1:
        written["repetition_penalty"] = sampler.repetition_penalty
    return written
