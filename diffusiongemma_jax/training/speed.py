"""How fast a run goes: tokens a second, step time, model FLOPs utilisation (MFU) and peak memory."""

import contextlib
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from diffusiongemma_jax.model import Transformer
from diffusiongemma_jax.objectives.context import TrainStep
from diffusiongemma_jax.objectives.workload import flops
from diffusiongemma_jax.parallel import capacity

RATES = ("tokens_per_second", "step_seconds", "mfu")
TIMED = (*RATES, "peak_memory_bytes")  # the metrics that differ between two launches of the same run


class Lap(NamedTuple):
    """One step, from the end of the one before."""

    seconds: float
    has_compiled: bool
    tokens: float
    flops: float  # 0 if the objective gives no passes


class Stopwatch:
    """Times each step without making the host wait for it: another thread sees it end."""

    def __init__(self, model: Transformer) -> None:
        self._config = model.config
        self._watcher = ThreadPoolExecutor(1, "stopwatch")
        self._began = time.monotonic()
        self._has_compiled = False
        jax.monitoring.register_event_duration_secs_listener(self._notice)

    def time(self, step: TrainStep, tokens: float, outputs: Any) -> Future[Lap]:
        """Call it once the step has been sent to the devices. It ends when its `outputs` are ready."""
        has_compiled = self._has_compiled
        self._has_compiled = False
        work = flops(self._config, step.passes) if step.passes else 0

        def wait() -> Lap:
            jax.block_until_ready(outputs)
            began = self._began
            self._began = time.monotonic()
            return Lap(self._began - began, has_compiled, tokens, work)

        return self._watcher.submit(wait)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """For scoring and saving, which are no part of a step. Every step must have been waited for by its end."""
        yield
        self._began = time.monotonic()
        self._has_compiled = False

    def close(self) -> None:
        jax.monitoring.unregister_event_duration_listener(self._notice)
        self._watcher.shutdown(wait=False)

    def _notice(self, event: str, duration_secs: float, **details: Any) -> None:
        if event.endswith("jaxpr_to_mlir_module_duration"):
            self._has_compiled = True


class Speedometer:
    """The `TIMED` metrics of some steps on one mesh."""

    def __init__(self, model: Transformer) -> None:
        self._devices = capacity.devices_of(model.backend)
        self._peak = capacity.peak_flops(self._devices)

    def read(self, laps: list[Lap]) -> dict[str, float]:
        """Steps that compiled count only if there is no other."""
        laps = [lap for lap in laps if not lap.has_compiled] or laps
        seconds = sum(lap.seconds for lap in laps)
        work = sum(lap.flops for lap in laps)
        local = (device for device in self._devices if device.process_index == jax.process_index())
        return {
            "tokens_per_second": sum(lap.tokens for lap in laps) / seconds,
            "step_seconds": seconds / len(laps),
            **({"mfu": work / seconds / self._peak} if work else {}),
            "peak_memory_bytes": max(map(capacity.peak_bytes, local)),
        }


def describe_speed(speed: dict[str, float]) -> str:
    mfu = f"  MFU {speed['mfu']:.1%}" if "mfu" in speed else ""
    memory = speed["peak_memory_bytes"] / 1e9
    return f"{speed['tokens_per_second']:,.0f} tokens/s  {speed['step_seconds']:.3g} s/step{mfu}  {memory:.1f} GB"
