"""Where a run's weights are: its mesh, its processes, and how each weight is sharded."""

import math
import re
from typing import Any

import jax

from diffusiongemma_jax.model.weights import bytes_per_device, count_values
from diffusiongemma_jax.parallel.capacity import describe_devices
from diffusiongemma_jax.training.step import Trainer


def describe(trainer: Trainer) -> str:
    """The weights, the devices and the mesh."""
    trained = trainer.abstract_state.weights
    frozen = trainer.abstract_frozen
    mesh: Any = trainer.model.backend.mesh
    beside = f", beside {count_values(frozen):,} frozen," if frozen else ""
    count = jax.process_count()
    where = f"{describe_devices(trainer.model.backend)}, in {count} process{'es' * (count > 1)}"
    axes = " × ".join(f"{axis}={size}" for axis, size in mesh.shape.items())
    held = bytes_per_device((trainer.abstract_state, frozen)) / 1e6
    return (
        f"Training {count_values(trained):,} parameters{beside} on {where}.\n"
        f"The mesh is {axes}. Weights and optimiser take {held:,.1f} MB of each device."
    )


def sharding_table(trainer: Trainer) -> list[list[str]]:
    """A header, and a row for each weight. Layers that are alike share one."""
    rows: dict[tuple[str, ...], int] = {}
    for state, weights in (("trained", trainer.abstract_state.weights), ("frozen", trainer.abstract_frozen)):
        for path, weight in jax.tree.leaves_with_path(weights):
            name = re.sub(r"layer_\d+", "layer_*", jax.tree_util.keystr(path, simple=True, separator="/"))
            shard = weight.sharding.shard_shape(weight.shape)
            row = name, state, _shape(weight.shape), _axes(weight), _shape(shard)
            rows[row] = rows.get(row, 0) + math.prod(shard) * weight.dtype.itemsize
    header = ["weight", "", "shape", "sharded over", "on a device", "MB a device"]
    return [header, *([*row, f"{size / 1e6:,.3f}"] for row, size in rows.items())]


def _shape(shape: tuple[int, ...]) -> str:
    return " × ".join(map(str, shape)) or "1"


def _axes(weight: jax.ShapeDtypeStruct) -> str:
    """The mesh axes of each dimension, with a dash for one that is whole."""
    sharding: Any = weight.sharding
    if sharding.is_fully_replicated:
        return "replicated"
    by_dimension = [(axes,) if isinstance(axes, str) else axes or () for axes in sharding.spec]
    by_dimension += [()] * (weight.ndim - len(by_dimension))
    return ", ".join("+".join(axis for axis in axes if sharding.mesh.shape[axis] > 1) or "-" for axes in by_dimension)
