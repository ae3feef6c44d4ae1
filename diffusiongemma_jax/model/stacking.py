"""Stacked layers, over which the transformer runs a scan, so that compiling does not grow with depth.

Stacking is a transform in memory. A stored tree has a subtree `layer_N` for each layer. In a stacked tree, `layers_N`
holds the Nth layer of every repeat of a group of layers, along a new first axis. Layers after the last group stay.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from diffusiongemma_jax.model.cache import Cache, KeyValues
from diffusiongemma_jax.model.config import ModelConfig
from diffusiongemma_jax.model.decoder import DECODER

STACKED = "layers_"

Tree = dict[str, Any]


class Stacking(NamedTuple):
    """The model starts with a group of `size` layers, whose types repeat `repeats` times."""

    size: int
    repeats: int

    @classmethod
    def of(cls, config: ModelConfig) -> "Stacking":
        """The grouping that leaves the fewest layers to compile. Layers that share keys and values are not stacked."""
        types = config.layer_types[: config.cached_layers]

        def repeats(size: int) -> int:
            count = 1
            while types[count * size : (count + 1) * size] == types[:size]:
                count += 1
            return count

        size = max(range(1, len(types) + 1), key=lambda size: size * (repeats(size) - 1))
        return cls(size, repeats(size))

    @property
    def layers(self) -> int:
        return self.size * self.repeats

    def fits(self, tree: Tree) -> bool:
        """Whether the repeats of each layer have weights of the same shapes and types."""

        def are_alike(layers: Sequence[Tree]) -> bool:
            kinds = [jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), layer) for layer in layers]
            return all(kind == kinds[0] for kind in kinds)

        return all(are_alike([tree.get(name) for name in self._names(place)]) for place in range(self.size))  # type: ignore[misc]

    def stack(self, tree: Tree, join: Callable[..., Any] | None = None) -> Tree:
        """Any part of a model's weights, stacked. `join` stacks leaves; by default on the host, compiling nothing."""
        stacked = dict(tree)
        if DECODER in tree:
            stacked[DECODER] = self.stack(tree[DECODER], join)
        for place in range(self.size):
            if f"layer_{place}" in tree:
                layers = [stacked.pop(name) for name in self._names(place)]
                stacked[f"{STACKED}{place}"] = jax.tree.map(join or _stack_on_host, *layers)
        return stacked

    def unstack(self, stacked: Tree) -> Tree:
        """The inverse of `stack`."""
        tree = dict(stacked)
        if DECODER in tree:
            tree[DECODER] = self.unstack(tree[DECODER])
        for place in range(self.size):
            if f"{STACKED}{place}" in tree:
                layers = tree.pop(f"{STACKED}{place}")
                for repeat, name in enumerate(self._names(place)):
                    tree[name] = jax.tree.map(lambda leaf, repeat=repeat: _take_on_host(leaf, repeat), layers)
        return tree

    def split_heads(self, kv: KeyValues) -> KeyValues:
        """The inverse of `join_heads`, but for the positions, which every repeat shares."""
        keys, values = (
            jnp.moveaxis(array.reshape(*array.shape[:2], self.repeats, -1, array.shape[3]), 2, 0)
            for array in (kv.keys, kv.values)
        )
        return dataclasses.replace(kv, keys=keys, values=values, positions=None)  # type: ignore[arg-type]

    def join_heads(self, kv: KeyValues) -> KeyValues:
        """A scan's keys and values as those of one layer with the heads of all, so that a cache keeps its axes."""
        keys, values = (
            jnp.moveaxis(array, 0, 2).reshape(*array.shape[1:3], -1, array.shape[4]) for array in (kv.keys, kv.values)
        )
        return KeyValues(keys, values, kv.positions[0])

    def of_layer(self, cache: Cache, layer: int) -> KeyValues:
        """One layer's keys and values, from a cache that has an entry for each stack and then for each other layer."""
        if layer >= self.layers:
            return cache[self.size + layer - self.layers]
        repeat, place = divmod(layer, self.size)
        repeats = self.split_heads(cache[place])
        return KeyValues(repeats.keys[repeat], repeats.values[repeat], cache[place].positions)

    def _names(self, place: int) -> list[str]:
        return [f"layer_{index}" for index in range(place, self.layers, self.size)]


def is_stacked(path: jax.tree_util.KeyPath) -> bool:
    """Whether the leaf at `path` has a first axis of layers."""
    return any(str(getattr(step, "key", "")).startswith(STACKED) for step in path)


def _stack_on_host(*leaves: jax.Array) -> jax.Array:
    return jax.device_put(np.stack(leaves), _whole(leaves[0]))


def _take_on_host(leaf: jax.Array, index: int) -> jax.Array:
    return jax.device_put(np.asarray(leaf)[index].copy(), _whole(leaf))


def _whole(leaf: jax.Array) -> jax.sharding.Sharding:
    """The same devices, for an array of any rank."""
    sharding = leaf.sharding
    return sharding.update(spec=jax.P()) if isinstance(sharding, jax.NamedSharding) else sharding
