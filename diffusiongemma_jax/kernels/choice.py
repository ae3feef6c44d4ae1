"""Chooses between a Hopper kernel and the portable code for the same work, and says which it chose."""

import concurrent.futures
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from diffusiongemma_jax.core.errors import brief
from diffusiongemma_jax.kernels.quantized import Quantized
from diffusiongemma_jax.parallel.mesh import Backend

SIDE = 64  # The kernels tile every dimension by this.
THREADS = 128  # of a block, which share a vector evenly
HIDDEN = -1e30  # the score of a key that is not seen, in both
_TOLERANCE = 0.03  # of the largest result: a few roundings of bfloat16

# Gives a function of `kernel: bool`, which chooses the implementation, and small arguments for it.
Trial = Callable[..., tuple[Callable[..., Any], tuple[Any, ...]]]

log = logging.getLogger(__name__)


def use_kernel(name: str, backend: Backend, dtype: Any, sizes_fit: bool, trial: Trial, *variant: Any) -> bool:
    """`trial(*variant)` is run once, to see that the kernel agrees with the portable code on this GPU."""
    if backend.platform != "gpu":
        return False
    if not backend.hopper or dtype != jnp.bfloat16:
        name = "the model"  # These obstacles stop every kernel, and are worth only one warning.
    if not backend.hopper:
        obstacle = "this is not a Hopper GPU, or DIFFUSIONGEMMA_KERNELS is portable"
    elif dtype != jnp.bfloat16:
        obstacle = "a kernel needs bfloat16"
    elif not sizes_fit:
        obstacle = "the kernel does not take these sizes"
    else:
        devices = list(backend.mesh.devices.flat) if backend.mesh else jax.local_devices()
        obstacle = _tried(next((one for one in devices if one in jax.local_devices()), devices[0]), trial, *variant)
    _say(name, obstacle)
    return not obstacle


def takes(weight: Any) -> bool:
    """Whether the product kernels take this matrix, or stack of matrices."""
    if isinstance(weight, Quantized):
        sharing = weight.shape[-2] // weight.scales.shape[-2]  # inputs with one scale
        is_regular = sharing in (SIDE, weight.shape[-2]) or sharing % (2 * SIDE) == 0
        if weight.codes.dtype not in (jnp.int8, jnp.int4, jnp.float8_e4m3fn) or not is_regular:
            return False
    return not any(size % SIDE for size in weight.shape[-2:])


def are_alike(weights: Sequence[Any]) -> bool:
    """Whether one launch can read them all. A published checkpoint may store each matrix in its own way."""
    return len({(stored_type(one), isinstance(one, Quantized) and one.scales.shape[-2]) for one in weights}) == 1


def stored_type(weight: Any) -> Any:
    return weight.codes.dtype if isinstance(weight, Quantized) else weight.dtype


def random_matrix(rng: np.random.Generator, shape: tuple[int, ...], dtype: Any) -> Any:
    """For a trial: a matrix [..., in, out] that is stored as `dtype`, and keeps its input's size."""
    *leading, inputs, outputs = shape
    if dtype == jnp.bfloat16:
        return (rng.normal(size=shape) * inputs**-0.5).astype(dtype)
    largest, groups = (7, inputs // SIDE) if dtype == jnp.int4 else (127, 1)
    codes = rng.integers(-largest, largest + 1, (*leading, outputs, inputs)).astype(np.float32).astype(dtype)
    scales = rng.uniform(1, 3, (*leading, groups, outputs)) * inputs**-0.5 / largest
    return Quantized(codes, scales.astype(np.float32 if dtype == jnp.float8_e4m3fn else jnp.bfloat16))


def with_derivative_of(portable: Callable[..., Any], kernel: Callable[..., Any]) -> Callable[..., Any]:
    """`kernel`, differentiated as `portable`.

    The value stays the kernel's under `grad` too. Otherwise rounding would set a policy apart from its own reference.
    """
    function = jax.custom_jvp(kernel)
    function.defjvp(lambda inputs, tangents: (function(*inputs), jax.jvp(portable, inputs, tangents)[1]))
    return function


@functools.cache
def _say(name: str, obstacle: str) -> None:
    if obstacle:
        log.warning(f"The slower, portable code runs {name}: {obstacle}.")
    else:
        log.info(f"A Hopper kernel runs {name}.")


@functools.cache
def _tried(device: Any, trial: Trial, *variant: Any) -> str:
    """In another thread, because this one is in the middle of tracing the model."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: failure(device, *trial(*variant))).result()


def failure(device: Any, function: Callable[..., Any], arguments: tuple[Any, ...]) -> str:
    """Why the kernel is unusable, if it is. For a GPU that is not attached, it is only lowered."""
    place = jax.NamedSharding(jax.sharding.Mesh([device], ["one"]), jax.P())
    ours, portable = (jax.jit(functools.partial(function, kernel=kernel)) for kernel in (True, False))
    try:
        if device not in jax.local_devices():
            ours.lower(*jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), arguments))
            return ""
        found, expected = (jax.device_get(one(*jax.device_put(arguments, place))) for one in (ours, portable))
    except Exception as error:  # Pallas is experimental, and another version of JAX may refuse in any way.
        return f"a trial failed with jax {jax.__version__} ({brief(error)})"
    return "" if jax.tree.all(jax.tree.map(_agree, found, expected)) else "a trial gave a wrong result"


def _agree(found: np.ndarray, expected: np.ndarray) -> bool:
    expected = expected.astype(np.float32)
    return bool(np.abs(found.astype(np.float32) - expected).max() <= _TOLERANCE * np.abs(expected).max())
