"""Matrix products at the precision that their type promises."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def precision_of(dtype: DTypeLike) -> jax.lax.Precision | None:
    """Accelerators round float32 operands to fewer bits unless told not to."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None


def dot(subscripts: str, left: jax.Array, right: jax.Array, out: DTypeLike | None = None) -> jax.Array:
    """An einsum in the type of `left`, whose result has the type `out` (by default the same)."""
    precision = precision_of(left.dtype)
    return jnp.einsum(subscripts, left, right.astype(left.dtype), precision=precision, preferred_element_type=out)


class Matrix(NamedTuple):
    """A weight, with the factors of its low-rank adapter if it has one."""

    weight: Any
    adapter: tuple[Any, Any] | None = None

    def apply(self, multiply: Callable[[jax.Array, jax.Array], jax.Array], x: jax.Array) -> jax.Array:
        """x·W + (x·a)·b. Adding a·b to W instead would copy W, and give it a gradient."""
        product = multiply(x, self.weight)
        return product + multiply(multiply(x, self.adapter[0]), self.adapter[1]) if self.adapter else product
