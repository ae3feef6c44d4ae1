"""The mesh, and the one table from logical axes to mesh axes."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.settings import MeshSettings

Axes = Sequence[str | None]

RULES: dict[str, tuple[str, ...]] = {
    "batch": ("data", "fsdp"),
    "width": ("fsdp",),
    "vocab": ("tensor",),
    "heads": ("tensor",),
    "hidden": ("tensor",),
    "experts": ("expert",),
}


@dataclasses.dataclass(frozen=True)
class Backend:
    """Where a computation runs. Kernels are told this and never ask JAX, so they can compile for absent hardware."""

    platform: str = "cpu"
    mesh: Mesh | None = None

    @classmethod
    def create(cls, settings: MeshSettings) -> "Backend":
        """A mesh over the attached devices."""
        devices = jax.devices()
        sizes = dataclasses.asdict(settings)
        for axis in ("fsdp", "data"):
            if sizes[axis] == -1:
                sizes[axis] = max(1, len(devices) // abs(math.prod(sizes.values())))
        needed = math.prod(sizes.values())
        if needed > len(devices):
            shape = " × ".join(f"mesh.{axis}={size}" for axis, size in sizes.items() if size > 1)
            raise UsageError(
                f"{shape} needs {needed} devices, and JAX sees {len(devices)}. "
                f"Use a smaller mesh, or set JAX_NUM_CPU_DEVICES={needed} to simulate it."
            )
        grid = np.array(devices[:needed]).reshape(tuple(sizes.values()))
        return cls(devices[0].platform, Mesh(grid, tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes)))

    @property
    def is_sharded(self) -> bool:
        return self.mesh is not None and self.mesh.size > 1

    def shards(self, axis: str | None) -> int:
        """How many pieces the logical `axis` is cut into."""
        if self.mesh is None or axis is None:
            return 1
        return math.prod(self.mesh.shape[name] for name in RULES[axis])

    def spec(self, axes: Axes, shape: Sequence[int]) -> PartitionSpec:
        """The layout of an array whose leading dimensions are `axes`. One that does not divide stays whole."""
        cut = (
            axis if self.shards(axis) > 1 and size % self.shards(axis) == 0 else None
            for axis, size in zip(axes, shape, strict=False)
        )
        return PartitionSpec(*(RULES[axis] if axis else None for axis in cut))

    def sharding(self, axes: Axes = (), shape: Sequence[int] = ()) -> NamedSharding | None:
        return None if self.mesh is None else NamedSharding(self.mesh, self.spec(axes, shape))

    def constrain(self, array: jax.Array, *axes: str | None) -> jax.Array:
        return jax.lax.with_sharding_constraint(array, self.sharding(axes, array.shape)) if self.is_sharded else array

    def on_each_shard(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        """Runs `function` on each device's own pieces, where the compiler would gather them to run a loop."""
        if not self.is_sharded:
            return function
        return jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    def check_divides(self, axis: str, size: int, what: str) -> None:
        if size % self.shards(axis):
            keys = " × ".join(f"mesh.{name}" for name in RULES[axis])
            fitting = max(n for n in range(1, self.shards(axis)) if size % n == 0)
            raise UsageError(f"{keys} is {self.shards(axis)}, which does not divide {what} ({size}). {fitting} would.")
