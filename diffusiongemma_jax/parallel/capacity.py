"""What the attached devices can compute at best, and how much memory they have used."""

import functools
import sys
import timeit
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from diffusiongemma_jax.parallel.mesh import Backend

# Dense bfloat16 TFLOP/s of one JAX device, from the makers' data sheets, by how its `device_kind` starts.
_RATED = {
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H100 PCIe": 756,
    "NVIDIA A100": 312,
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5": 459,
    "TPU v6 lite": 918,
}


def devices_of(backend: Backend) -> tuple[Any, ...]:
    return tuple(backend.mesh.devices.flat) if backend.mesh else tuple(jax.devices()[:1])


def describe_devices(backend: Backend) -> str:
    """Such as `8 × NVIDIA H100 80GB HBM3`."""
    devices = devices_of(backend)
    is_simulated = devices[0].platform == "cpu" and len(devices) > jax.process_count()
    return f"{len(devices)} × {devices[0].device_kind}" + " (simulated)" * is_simulated


@functools.cache
def peak_flops(devices: tuple[Any, ...]) -> float:
    """A second, over all of `devices`. One that is not rated is timed on a large product."""
    kind = devices[0].device_kind
    if devices[0].platform == "cpu":  # A process's simulated devices share its cores.
        return _timed_product(np.ones((1024, 1024), np.float32)) * len({one.process_index for one in devices})
    rated = next((1e12 * rate for name, rate in _RATED.items() if kind.startswith(name)), 0)
    return len(devices) * (rated or _timed_product(jnp.ones((8192, 8192), jnp.bfloat16)))


def _timed_product(matrix: Any) -> float:
    seconds = min(timeit.repeat(lambda: jax.block_until_ready(matrix @ matrix), number=1, repeat=4))
    return 2 * len(matrix) ** 3 / seconds


def peak_bytes(device: Any) -> int:
    """So far: an accelerator's own, or on a CPU the process's."""
    statistics = device.memory_stats()
    if statistics:
        return statistics["peak_bytes_in_use"]
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
