"""What a study takes from a run's log: its last metrics, its curves and its noise schedule."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from diffusiongemma_jax.checkpoints.record import read_record
from diffusiongemma_jax.core import registry
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.settings import Settings
from diffusiongemma_jax.diffusion.schedules import curve
from diffusiongemma_jax.studies.measures import CURVES, column_of
from diffusiongemma_jax.studies.results import Training
from diffusiongemma_jax.training.speed import RATES
from diffusiongemma_jax.training.writers import read_metrics

_CURVE_POINTS = 100


def read_training(folder: Path, step: int) -> Training | None:
    """As the run stood at `step`. None if it had logged nothing."""
    record = read_record(folder)
    lines = read_metrics(folder, step)
    if not lines:
        return None
    last = lines[-1] if lines[-1]["step"] == step else {}  # An earlier line is of other weights.
    values = {key: value for key, value in last.items() if key != "step"}
    settled = [line for line in lines if line["step"] > 1] or lines  # Step 1 waited for compiling.
    for key in RATES:
        rates = [line[key] for line in settled if key in line]
        if rates:
            values[key] = float(np.median(rates))
    curves = {column_of(key): _thinned(lines, key) for key in lines[-1] | lines[0] if column_of(key) in CURVES}
    return Training(
        step=step,
        values={column_of(key): value for key, value in values.items()},
        curves=curves,
        heldout=heldout_keys(record.settings),
        hardware=record.hardware,
        **_schedule(record.settings),
    )


def heldout_keys(settings: Settings) -> dict[str, Any]:
    """Runs that differ in one of these have held-out scores that cannot be compared."""
    data = dataclasses.asdict(settings.data)
    keys = {f"data.{key}": data[key] for key in ("path", "task", "task_args", "sources", "heldout_fraction")}
    keys["noise.corruption"] = settings.noise.corruption or "uniform"
    return json.loads(json.dumps(keys))


def _thinned(lines: Sequence[Mapping[str, float]], key: str) -> list[list[float]]:
    """Neighbouring lines are averaged, which also smooths a long run's loss."""
    points = np.array([(line["step"], line[key]) for line in lines if key in line], float)
    return [part.mean(0).tolist() for part in np.array_split(points, min(len(points), _CURVE_POINTS))]


def _schedule(settings: Settings) -> dict[str, Any]:
    noise = settings.noise
    with contextlib.suppress(UsageError):  # It may be a component of the user's that is not loaded.
        if "noise.schedule".startswith(registry.lookup("objective", settings.objective).config_keys):
            alphas = curve(registry.build("schedule", noise.schedule, noise.schedule_args, "noise.schedule_args"))
            arguments = "".join(f", {name} {value}" for name, value in noise.schedule_args.items())
            return {"schedule": noise.schedule + arguments, "alphas": alphas.round(4).tolist()}
    return {}
