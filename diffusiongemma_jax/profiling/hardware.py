"""Devices that XLA can compile for when none is attached."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from diffusiongemma_jax.core.errors import UsageError, brief, unknown

# XLA's GpuTargetConfigProto, in text form.
_GPU = """
platform_name: "CUDA"
device_description_str: "{name}"
dnn_version_info {{ major: 9 minor: 10 }}
gpu_device_info {{
  cuda_compute_capability {{ {capability} }}
  core_count: {cores}  fpus_per_core: {lanes}  clock_rate_ghz: {clock}
  device_memory_size: {memory}  memory_bandwidth: {bandwidth}  l2_cache_size: {cache}
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: {threads}
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: {own_shared}  shared_memory_per_core: {shared}
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64
}}
"""
_V6E_SLICES = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}


class _Gpu(NamedTuple):
    name: str
    capability: str
    cores: int
    lanes: int
    clock: float
    memory: int
    bandwidth: int
    cache: int
    threads: int
    shared: int

    def kind(self, counts: Sequence[int]) -> "Kind":
        return Kind(self.memory, counts, self.topology, self.bandwidth)

    def topology(self, count: int) -> dict[str, Any]:
        shape = f"1x{-(-count // 8)}x{min(count, 8)}"  # slices × hosts × GPUs in a host
        target = _GPU.format(**self._asdict(), own_shared=self.shared - 1024)
        return {"topology_name": "gpu", "platform": "cuda", "target_config": target, "topology": shape}


_HOPPER = "major: 9 feature_extension: ACCELERATED_FEATURES"
_CLUSTERS = (1, 2, 4, *range(8, 1025, 8))
_H100 = _Gpu("NVIDIA H100 80GB HBM3", _HOPPER, 132, 128, 1.98, 84_942_979_072, 3352 * 10**9, 50 << 20, 2048, 228 << 10)
_A100 = _Gpu(
    "NVIDIA A100-SXM4-80GB", "major: 8", 108, 64, 1.41, 84_974_239_744, 2039 * 10**9, 40 << 20, 2048, 164 << 10
)
_RTX_4090 = _Gpu(
    "NVIDIA GeForce RTX 4090",
    "major: 8 minor: 9",
    128,
    128,
    2.52,
    25_250_627_584,
    1008 * 10**9,
    72 << 20,
    1536,
    100 << 10,
)


def _v6e(count: int) -> dict[str, Any]:
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", f"v6e-{count}")
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    os.environ.setdefault("TPU_WORKER_ID", "0")
    alone = {"chips_per_host_bounds": (1, 1, 1)} if count == 1 else {}
    return {"topology_name": f"v6e:{_V6E_SLICES[count]}", "platform": "tpu", **alone}


class Kind(NamedTuple):
    device_bytes: int
    counts: Sequence[int]
    topology: Callable[[int], dict[str, Any]]
    bandwidth: int | None = None  # of a GPU's memory at its peak, in bytes a second


KINDS = {
    "h100": _H100.kind(_CLUSTERS),
    "a100": _A100.kind(_CLUSTERS),
    "rtx4090": _RTX_4090.kind((1, 2, 4, 8)),
    "v6e": Kind(33_546_042_880, tuple(_V6E_SLICES), _v6e),
}


class Hardware(NamedTuple):
    name: str
    count: int  # type: ignore[assignment]

    @classmethod
    def parse(cls, text: str) -> "Hardware":
        name, _, count = text.lower().partition(":")
        if name not in KINDS:
            raise unknown("hardware", name, KINDS, "Write it as h100:8.")
        counts = KINDS[name].counts
        if (number := next((one for one in counts if str(one) == (count or "1")), None)) is None:
            listed = ", ".join(map(str, counts[:8])) + ", …" * bool(counts[8:])
            raise UsageError(f"{name} comes in counts of {listed}, and not {count!r}.")
        return cls(name, number)

    @property
    def kind(self) -> Kind:
        return KINDS[self.name]

    def devices(self) -> list[Any]:
        """They can be compiled for, and cannot run anything."""
        from jax.experimental import topologies

        try:
            return list(topologies.get_topology_desc(**self.kind.topology(self.count)).devices)
        except (NotImplementedError, RuntimeError, TypeError, ValueError) as error:
            raise UsageError(
                f"XLA's compiler for {self.name} did not start ({brief(error)}). "
                "On Linux with Python 3.12 or later, install it with the `plan` extra: pip install '.[plan]'. "
                "For GPUs alone, '.[cuda]' is enough."
            ) from error
