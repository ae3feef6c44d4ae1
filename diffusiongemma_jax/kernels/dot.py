"""Matrix products at the precision that their type promises."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from diffusiongemma_jax.kernels.order import not_before
from diffusiongemma_jax.kernels.quantized import Quantized


def precision_of(dtype: DTypeLike) -> jax.lax.Precision | None:
    """Accelerators round float32 operands to fewer bits unless told not to."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None


def dot(subscripts: str, left: jax.Array, right: jax.Array | Quantized, out: DTypeLike | None = None) -> jax.Array:
    """An einsum in the type of `left`, whose result has the type `out` (by default the same)."""
    precision = precision_of(left.dtype)
    return jnp.einsum(subscripts, left, right.astype(left.dtype), precision=precision, preferred_element_type=out)


def linear(x: jax.Array, weight: jax.Array | Quantized) -> jax.Array:
    """Quantised weights are scaled for each product, forward and backward, so that no scaled copy is kept."""
    if isinstance(weight, Quantized):
        return jax.checkpoint(lambda x, weight: dot("...i,io->...o", x, not_before(x, weight)))(x, weight)
    return dot("...i,io->...o", x, weight)


class Matrix(NamedTuple):
    """A weight, with the factors of its low-rank adapter if it has one."""

    weight: Any
    adapter: tuple[Any, Any] | None = None

    def apply(self, multiply: Callable[[jax.Array, jax.Array], jax.Array], x: jax.Array) -> jax.Array:
        """x·W + (x·a)·b. Adding a·b to W instead would copy W, and give it a gradient."""
        product = multiply(x, self.weight)
        return product + multiply(multiply(x, self.adapter[0]), self.adapter[1]) if self.adapter else product
