"""Identities that fix when XLA may do something. Left free, it holds many layers' arrays at once."""

from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array


def not_before(x: Array, weights: Any) -> Any:
    """`weights`, made to depend on `x`. They are then cast and gathered for each pass, and dropped after it.

    XLA would otherwise do that once for all of a step's passes, or outside the sampler's loop.
    """
    return jax.tree.map(lambda weight: jax.lax.optimization_barrier((weight, jax.lax.stop_gradient(x)))[0], weights)


@jax.custom_vjp
def gradients_together(x: Array, weights: Any) -> tuple[Array, Any]:
    """Its backward pass finishes the weights' gradients before the layer below may start.

    Only the optimiser waits for them, so XLA would otherwise put them off, and keep what they are computed from.
    """
    return x, weights


def _note_trained(x: Any, weights: Any) -> tuple[tuple[Array, Any], list[Any]]:
    leaves, structure = jax.tree.flatten(weights)
    trained = [() if leaf.perturbed else None for leaf in leaves]  # Neither is an array, so this stays static.
    return (x.value, jax.tree.unflatten(structure, [leaf.value for leaf in leaves])), trained


def _join_gradients(trained: list[Any], gradients: tuple[Any, Any]) -> tuple[Any, Any]:
    leaves, structure = jax.tree.flatten(gradients[1])
    wanted = [gradients[0], *(None if mark is None else leaf for leaf, mark in zip(leaves, trained, strict=True))]
    x, *leaves = jax.lax.optimization_barrier([None if isinstance(one, SymbolicZero) else one for one in wanted])
    return x, jax.tree.unflatten(structure, leaves)


gradients_together.defvjp(_note_trained, _join_gradients, symbolic_zeros=True)
