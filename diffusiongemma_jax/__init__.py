"""Train and sample DiffusionGemma text diffusion models in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from diffusiongemma_jax.core.errors import NonFiniteError, UsageError
from diffusiongemma_jax.core.registry import register

if TYPE_CHECKING:
    from diffusiongemma_jax.checkpoints.export import export
    from diffusiongemma_jax.evaluation.benchmarks import evaluate
    from diffusiongemma_jax.lm import LanguageModel, load
    from diffusiongemma_jax.sampling.outputs import Chunk, Output
    from diffusiongemma_jax.studies.stored import figure
    from diffusiongemma_jax.studies.sweep import sweep
    from diffusiongemma_jax.training.config_files import load_config
    from diffusiongemma_jax.training.loop import train

__version__ = "0.1.0"
__all__ = [
    "Chunk",
    "LanguageModel",
    "NonFiniteError",
    "Output",
    "UsageError",
    "evaluate",
    "export",
    "figure",
    "load",
    "load_config",
    "register",
    "sweep",
    "train",
]

# Resolved on first use, so that `--help` imports no JAX.
_LAZY = {
    "Chunk": "sampling.outputs",
    "LanguageModel": "lm",
    "Output": "sampling.outputs",
    "evaluate": "evaluation.benchmarks",
    "export": "checkpoints.export",
    "figure": "studies.stored",
    "load": "lm",
    "load_config": "training.config_files",
    "sweep": "studies.sweep",
    "train": "training.loop",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
