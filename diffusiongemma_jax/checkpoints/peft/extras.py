"""What an adapter of ours holds that PEFT's files cannot. It is in `diffusion/`, which `peft` ignores."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffusiongemma_jax.checkpoints.hub.folder import EXTRA_CONFIG
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.files import read_optional
from diffusiongemma_jax.core.schema import parse
from diffusiongemma_jax.core.settings import Quantization

_HEADER = {"format": "diffusiongemma-jax-adapter", "format_version": 1}


@dataclass(frozen=True)
class AdapterExtras:
    model: dict[str, Any]  # the keys of ModelConfig that a run may change
    sampler: dict[str, Any]
    stop_tokens: tuple[int, ...]
    plain_text: bool
    quantize: Quantization  # as the base was in training
    weights: tuple[str, ...]  # the subtrees that were trained whole, such as `decoder`

    def to_json(self) -> dict[str, Any]:
        return _HEADER | dataclasses.asdict(self)


def read_extras(folder: Path) -> AdapterExtras | None:
    saved = read_optional(folder / EXTRA_CONFIG)
    if not saved:
        return None
    if {key: saved.pop(key, None) for key in _HEADER} != _HEADER:
        raise UsageError(f"{EXTRA_CONFIG} is not version 1 of {_HEADER['format']}. Upgrade diffusiongemma-jax.")
    return parse(AdapterExtras, saved)
