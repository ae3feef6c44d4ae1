"""The mesh, and the one table from logical axes to mesh axes."""

import contextlib
import dataclasses
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.schema import check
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
_AXES = [field.name for field in dataclasses.fields(MeshSettings)]


class Dimension(NamedTuple):
    """An array's dimension, which the mesh must divide evenly."""

    axis: str  # a logical one
    size: int
    what: str


@dataclasses.dataclass(frozen=True)
class Backend:
    """Where a computation runs. Kernels are told this and never ask JAX, so they can compile for absent hardware."""

    platform: str = "cpu"
    mesh: Mesh | None = None
    hopper: bool = False  # may use the kernels for those GPUs
    cpu_gradients: bool = False  # may use `kernels.cpu_gradients`, which rules out `jax.jvp`
    narrow_products: bool = False  # With `cpu_gradients`, the layers' dense products are in bfloat16.

    @classmethod
    def create(cls, settings: MeshSettings, devices: Sequence[Any] | None = None) -> "Backend":
        """A mesh over `devices`; by default the attached ones, of every process."""
        devices = devices or jax.devices()
        sizes = dataclasses.asdict(settings)
        for axis in ("fsdp", "data"):
            if sizes[axis] == -1:
                sizes[axis] = max(1, len(devices) // abs(math.prod(sizes.values())))
        needed = math.prod(sizes.values())
        if needed > len(devices):
            raise UsageError(
                f"{_describe(sizes)} needs {needed} devices, and JAX sees {len(devices)}. "
                f"Use a smaller mesh, or set JAX_NUM_CPU_DEVICES={needed} to simulate it."
            )
        if needed < len(devices) and jax.process_count() > 1:
            raise UsageError(
                f"{_describe(sizes)} uses {needed} of the {len(devices)} devices, and several processes must use all "
                "of theirs. Give the rest to an axis, as with mesh.data=-1."
            )
        return cls(devices[0].platform, _arrange(devices[:needed], sizes), _takes_hopper_kernels(devices[0]))

    @classmethod
    def default(cls) -> "Backend":
        """That of JAX's default device, with no mesh."""
        chosen = jax.config.jax_default_device  # type: ignore[attr-defined]  # None, a platform's name or a device
        device = jax.devices(chosen)[0] if isinstance(chosen, str) else chosen or jax.devices()[0]
        return cls(device.platform, None, _takes_hopper_kernels(device))

    @property
    def is_sharded(self) -> bool:
        """Whether the mesh has more than one device."""
        return self.mesh is not None and self.mesh.size > 1

    @property
    def is_one_cpu(self) -> bool:
        """Whether everything runs on a single CPU device, which has tuned paths of its own."""
        return self.platform == "cpu" and not self.is_sharded

    def shards(self, axis: str | None) -> int:
        """The number of shards along the logical `axis`."""
        if self.mesh is None or axis is None:
            return 1
        return math.prod(self.mesh.shape[name] for name in RULES[axis])

    def spec(self, axes: Axes, shape: Sequence[int]) -> PartitionSpec:
        """The layout of an array whose leading dimensions are `axes`. One that does not divide stays whole."""
        sharded = (
            axis if self.shards(axis) > 1 and size % self.shards(axis) == 0 else None
            for axis, size in zip(axes, shape, strict=False)
        )
        return PartitionSpec(*(RULES[axis] if axis else None for axis in sharded))

    def sharding(self, axes: Axes = (), shape: Sequence[int] = ()) -> NamedSharding | None:
        """`spec` on this mesh, for `jax.device_put`. With no arguments, an array is replicated."""
        return None if self.mesh is None else NamedSharding(self.mesh, self.spec(axes, shape))

    def constrain(self, array: jax.Array, *axes: str | None) -> jax.Array:
        """A sharding constraint, by the logical axes of the array's leading dimensions."""
        return jax.lax.with_sharding_constraint(array, self.sharding(axes, array.shape)) if self.is_sharded else array

    def on_each_shard(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        """Runs `function` on each device's own pieces, where the compiler would gather them to run a loop."""
        if not self.is_sharded:
            return function
        return jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    def check_divides(self, dimensions: Sequence[Dimension]) -> None:
        """Refuses the mesh unless it divides each of them evenly, and names the nearest one that does."""
        for axis, size, what in dimensions:
            if self.mesh is not None and size % self.shards(axis):
                keys = " × ".join(f"mesh.{name}" for name in RULES[axis])
                raise UsageError(
                    f"{keys} is {self.shards(axis)}, which does not divide {what} ({size}). "
                    f"This mesh would fit: {_describe(_nearest(dict(self.mesh.shape), dimensions))}."
                )


def _takes_hopper_kernels(device: Any) -> bool:
    kernels = os.environ.get("DIFFUSIONGEMMA_KERNELS") or "auto"
    check("DIFFUSIONGEMMA_KERNELS", kernels, Literal["auto", "portable"])
    return kernels == "auto" and getattr(device, "compute_capability", "") == "9.0"


def dividing_meshes(devices: int, dimensions: Sequence[Dimension]) -> Iterator[dict[str, int]]:
    """The sizes of every mesh of exactly `devices` that divides all of `dimensions` evenly."""
    distinct = {(axis, size) for axis, size, _ in dimensions}
    if not any(axis == "experts" for axis, _ in distinct):
        distinct.add(("experts", 1))  # Devices along that axis would only repeat each other's work.
    divisors = [size for size in range(1, devices + 1) if devices % size == 0]
    for sizes in itertools.product(divisors, repeat=len(_AXES) - 1):
        mesh = dict(zip(_AXES, (devices // math.prod(sizes), *sizes), strict=True))
        is_whole = math.prod(mesh.values()) == devices
        if is_whole and not any(size % math.prod(mesh[name] for name in RULES[axis]) for axis, size in distinct):
            yield mesh


def _nearest(wanted: dict[str, int], dimensions: Sequence[Dimension]) -> dict[str, int]:
    """On as many of its devices as can be used, and with the weights sharded as nearly as possible as in `wanted`."""
    counts = range(math.prod(wanted.values()), 0, -1)
    meshes = next(filter(None, (list(dividing_meshes(count, dimensions)) for count in counts)))
    return min(meshes, key=lambda mesh: sum(abs(math.log(mesh[axis] / wanted[axis])) for axis in _AXES[1:]))


def _describe(sizes: dict[str, int]) -> str:
    return " × ".join(f"mesh.{axis}={size}" for axis, size in sizes.items() if size > 1 or axis == "data")


def _arrange(devices: Sequence[Any], sizes: dict[str, int]) -> Mesh:
    """The last axes talk the most. They get neighbours: one host's GPUs, or adjacent chips of a TPU's torus."""
    grid = np.array(sorted(devices, key=lambda device: device.process_index)).reshape(tuple(sizes.values()))
    if devices[0].platform == "tpu":
        with contextlib.suppress(AssertionError, NotImplementedError, ValueError):  # as for a part of a slice
            grid = mesh_utils.create_device_mesh(grid.shape, devices, allow_split_physical_axes=True)
    return Mesh(grid, tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes))
