"""What `train.dtype=auto` comes to. On a CPU it leaves generation and held-out scores in float32."""

import dataclasses
from pathlib import Path
from typing import Any

from diffusiongemma_jax.checkpoints.record import RunRecord
from diffusiongemma_jax.core.settings import Settings
from diffusiongemma_jax.model import Backend, ModelConfig
from diffusiongemma_jax.parallel.runtime import resolve_dtype

CPU_INFO = Path("/proc/cpuinfo")
_BFLOAT16_FLAGS = {"avx512_bf16", "amx_bf16"}
_LEAST_WIDTH = 512  # In a narrower model, products are too small a part of a step.


def with_precision(
    settings: Settings, stored: RunRecord | None, config: ModelConfig, backend: Backend, may_mix: bool = True
) -> Settings:
    """A resumed run keeps its precision. A new one takes `mixed` on a CPU that has bfloat16 instructions."""
    if settings.train.dtype != "auto":
        return settings
    dtype: Any
    if stored:
        dtype = stored.settings.train.dtype
    elif may_mix and backend.is_one_cpu and config.width >= _LEAST_WIDTH and _has_bfloat16():
        dtype = "mixed"
    else:
        dtype = resolve_dtype("auto", backend.platform).name
    return dataclasses.replace(settings, train=dataclasses.replace(settings.train, dtype=dtype))


def _has_bfloat16() -> bool:
    return CPU_INFO.exists() and not _BFLOAT16_FLAGS.isdisjoint(CPU_INFO.read_text().split())
