"""Matrix products at the precision that their type promises."""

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
