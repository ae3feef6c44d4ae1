"""Components as pytrees, which JAX traces and must not mistake for one another."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.struct
import jax

from diffusiongemma_jax.core import registry
from diffusiongemma_jax.core.errors import UsageError


def build_traced(kind: str, name: str, arguments: Mapping[str, Any], key: str) -> Any:
    """`registry.build`, for a component that is passed to jitted functions."""
    return check_traced(f"The {kind} {name!r}", registry.build(kind, name, arguments, key))


def check_traced(what: str, component: Any) -> Any:
    """Refuses a component that `jit` could not take as an argument."""
    if jax.tree_util.all_leaves([component]):
        raise UsageError(f"{what} must be a pytree. Declare it with @flax.struct.dataclass.")
    for path, leaf in jax.tree.leaves_with_path(component):
        if isinstance(leaf, str) or callable(leaf):
            field = jax.tree_util.keystr(path).lstrip(".")
            raise UsageError(f"{what} cannot trace {field}. Declare it with flax.struct.field(pytree_node=False).")
    return component


def classes_field() -> Any:
    """A static field for `classes_in` of an object's components.

    In jax 0.10, dataclasses of different types have equal tree structures if their fields match, as `Stable` and
    `Never` do. Only their hashes differ, so now and then `jit` would run one's program for the other.
    """
    return flax.struct.field(pytree_node=False, default=(), kw_only=True, repr=False)


def classes_in(*components: Any) -> tuple[type, ...]:
    """The dataclasses in a pytree, in order."""

    def walk(structure: Any) -> list[type]:
        node = structure.node_data()
        return [node[0], *(kind for child in structure.children() for kind in walk(child))] if node else []

    return tuple(filter(dataclasses.is_dataclass, walk(jax.tree.structure(components))))
