"""Reads a GPU's kernels back from a saved trace."""

import collections
import re
from pathlib import Path
from typing import Any

import jax

_SLOWEST = 16


def summary(folder: Path, steps: int) -> dict[str, Any]:
    """A step's launches, the time in them, and the slowest kernels by name. A CPU's trace has none."""
    trace = jax.profiler.ProfileData.from_file(str(max(folder.rglob("*.xplane.pb"))))
    streams = [line for plane in trace.planes if "GPU" in plane.name for line in plane.lines if "Stream" in line.name]
    kernels = collections.defaultdict(list)
    for event in (event for stream in streams for event in stream.events):
        kernels[re.sub(r"[_.\d]+$", "", event.name)].append(event.duration_ns / 1e6)
    rows = [{"kernel": name, "launches": len(each) / steps, "ms": sum(each) / steps} for name, each in kernels.items()]
    return {
        "launches": sum(map(len, kernels.values())) / steps,
        "kernel_ms": sum(map(sum, kernels.values())) / steps,
        "slowest": sorted(rows, key=lambda row: row["ms"], reverse=True)[:_SLOWEST],
    }
