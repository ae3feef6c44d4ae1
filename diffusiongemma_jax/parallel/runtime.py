"""Choices that follow from the machine: the default precision, and where compiled programs are kept."""

import os

import jax
import jax.numpy as jnp
from jax.experimental.compilation_cache import compilation_cache

from diffusiongemma_jax.core.files import cache_folder
from diffusiongemma_jax.core.memory import claim_device_memory
from diffusiongemma_jax.core.schema import check
from diffusiongemma_jax.core.settings import DType
from diffusiongemma_jax.parallel import processes

AUTOMATIC_DTYPES = {"cpu": "float32"}  # On a CPU, bfloat16 is the slower.


def resolve_dtype(name: str, platform: str) -> jnp.dtype:
    """`auto` is the faster type: bfloat16 on accelerators."""
    if check("dtype", name, DType) == "auto":
        name = AUTOMATIC_DTYPES.get(platform, "bfloat16")
    return jnp.dtype(name)


def start_jax() -> None:
    """What must come before JAX first looks at its devices."""
    claim_device_memory()
    processes.join()


def cache_compilations() -> None:
    """Turns on JAX's disk cache of compiled programs, unless the user has placed it or turned it off.

    Several GPU processes get none. Only process 0 writes to it, and XLA shares its autotuning out among all of them.
    On hosts with homes of their own, process 0 would skip a compilation for which the others wait on its share.
    """
    if jax.config.jax_compilation_cache_dir is not None or not jax.config.jax_enable_compilation_cache:  # type: ignore[attr-defined]
        return
    if jax.distributed.is_initialized() and jax.process_count() > 1 and jax.default_backend() == "gpu":
        return
    try:
        folder = cache_folder("xla")
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return  # A read-only or missing home costs only compile time.
    compilation_cache.set_cache_dir(str(folder))
    compilation_cache.reset_cache()  # JAX decides once whether it has a cache, and may have compiled already.
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
