"""How much checking a checkpoint's checksums adds to loading it.

    python benchmarks/checksums.py runs/mine exported

Each argument is a run directory or an export. The files are read once first, so the times are the processor's.
"""

import statistics
import sys
import time
from unittest import mock

import jax

import diffusiongemma_jax as dg
from diffusiongemma_jax.core import checksums

REPEATS = 9


def load(checkpoint: str) -> tuple[float, int]:
    """The seconds that it takes, and the bytes of the weights."""
    began = time.perf_counter()
    params = jax.block_until_ready(dg.load(checkpoint).params)
    return time.perf_counter() - began, sum(weight.nbytes for weight in jax.tree.leaves(params))


def measure(checkpoint: str) -> None:
    """Loads it with and without the check in turn, so that a change in the machine's load falls on both."""
    _, size = load(checkpoint)
    checked, unchecked = [], []
    for _ in range(REPEATS):
        checked.append(load(checkpoint)[0])
        with mock.patch.object(checksums, "check", lambda *arguments: None):
            unchecked.append(load(checkpoint)[0])
    with_check = statistics.median(checked)
    without = statistics.median(unchecked)
    print(
        f"{checkpoint}: {size / 1e6:,.0f} MB load in {without:.2f} s unchecked, "
        f"and {with_check:.2f} s checked ({with_check / without - 1:+.0%})"
    )


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        measure(argument)
