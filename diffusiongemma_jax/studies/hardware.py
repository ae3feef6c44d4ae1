"""Devices that XLA can compile for when none is attached."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from diffusiongemma_jax.core.errors import UsageError, brief, unknown

# XLA's GpuTargetConfigProto for an H100 SXM, in text form.
_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64
}
"""
_V6E_SLICES = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}


def _h100(count: int) -> dict[str, Any]:
    topology = f"1x{-(-count // 8)}x{min(count, 8)}"  # slices × hosts × GPUs in a host
    return {"topology_name": "h100", "platform": "cuda", "target_config": _H100, "topology": topology}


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


KINDS = {
    "h100": Kind(84_942_979_072, (1, 2, 4, *range(8, 1025, 8)), _h100),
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
                "For H100s alone, '.[cuda]' is enough."
            ) from error
