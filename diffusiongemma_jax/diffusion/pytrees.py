"""Swappable parts as pytrees, which JAX traces and must not mistake for one another."""

from collections.abc import Mapping
from typing import Any

import flax.struct
import jax

from diffusiongemma_jax.core import registry
from diffusiongemma_jax.core.errors import UsageError


def build_traced(kind: str, name: str, arguments: Mapping[str, Any], key: str) -> Any:
    part = registry.build(kind, name, arguments, key)
    if jax.tree_util.all_leaves([part]):
        raise UsageError(f"The {kind} {name!r} must be a pytree. Declare it with @flax.struct.dataclass.")
    return part


def classes_field() -> Any:
    """A static field for `classes_in` of an object's parts.

    In jax 0.10, dataclasses of different types have equal tree structures if their fields match, as `Stable` and
    `Never` do. Only their hashes differ, so now and then `jit` would run one's program for the other.
    """
    return flax.struct.field(pytree_node=False, default=(), kw_only=True, repr=False)


def classes_in(*parts: Any) -> tuple[type, ...]:
    def walk(structure: Any) -> list[type]:
        node = structure.node_data()
        return [node[0], *(kind for child in structure.children() for kind in walk(child))] if node else []

    return tuple(walk(jax.tree.structure(parts)))
