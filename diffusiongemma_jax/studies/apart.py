"""A study made of runs that were trained apart. Its factors are the config keys in which they differ."""

import dataclasses
import glob
from collections.abc import Sequence
from pathlib import Path

from diffusiongemma_jax.checkpoints.record import holds_a_run, read_record
from diffusiongemma_jax.core import buckets
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.files import run_path
from diffusiongemma_jax.core.schema import flatten
from diffusiongemma_jax.studies.folder import digest
from diffusiongemma_jax.studies.logged import read_training
from diffusiongemma_jax.studies.points import MAX_POINTS, Point, point_of
from diffusiongemma_jax.studies.results import Measurement, Result
from diffusiongemma_jax.training.writers import read_metrics

# They change no weight, or only repeat another key.
_NO_FACTOR = (
    *("seed", "data.date", "data.cache", "train.log_every", "train.eval_every", "train.checkpoint_every"),
    *("train.keep_", "sampler.corruption", "sampler.special_tokens"),
)


def find_runs(patterns: Sequence[str]) -> list[Path]:
    """Each is a run directory, or a glob that matches some. The first is the control."""
    found: dict[Path, Path] = {}
    for pattern in patterns:
        place = run_path(pattern)
        matches = [place] if holds_a_run(place) else map(Path, sorted(glob.glob(str(place))))
        runs = [match for match in matches if match.is_dir() and holds_a_run(match)]
        if not runs:
            raise UsageError(f"There is no run directory at {pattern}.")
        found |= {buckets.absolute(run): run for run in runs}
    if len(found) > MAX_POINTS:
        raise UsageError(f"These are {len(found):,} runs, and the limit is {MAX_POINTS:,}.")
    return list(found.values())


def results_of(runs: Sequence[Path]) -> list[Result]:
    """A run that has not logged its last step is pending."""
    settings = [read_record(run).settings for run in runs]
    flat = [flatten(dataclasses.asdict(one)) for one in settings]
    keys = dict.fromkeys(key for one in flat for key in one if not key.startswith(_NO_FACTOR))
    differing = [key for key in keys if any(one.get(key) != flat[0].get(key) for one in flat)]
    changes = [{key: one[key] for key in differing if key in one} for one in flat]
    if len({digest([own, one.seed]) for own, one in zip(changes, settings, strict=True)}) < len(runs):
        differing.append("checkpoint")  # Only their folders tell some of them apart.
        changes = [own | {"checkpoint": str(run)} for own, run in zip(changes, runs, strict=True)]
    return [
        _result(run, point_of(own, differing, one.seed), one.train.steps)
        for run, own, one in zip(runs, changes, settings, strict=True)
    ]


def _result(run: Path, point: Point, steps: int) -> Result:
    if not any(line["step"] == steps for line in read_metrics(run, steps)):
        return Result(point)
    training = read_training(run, steps)
    return Result(point, digest([str(run), steps]), Measurement(), checkpoint=f"{run}@{steps}", training=training)
