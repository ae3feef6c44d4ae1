"""Runs the points of a study that have not been run, and writes its tables and its report."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ml_collections import ConfigDict

from diffusiongemma_jax.checkpoints.record import read_record
from diffusiongemma_jax.checkpoints.sources import open_source
from diffusiongemma_jax.checkpoints.stored import Source
from diffusiongemma_jax.core.config import plain_values
from diffusiongemma_jax.core.errors import NonFiniteError, UsageError, brief, printable
from diffusiongemma_jax.core.files import user_path
from diffusiongemma_jax.core.identity import package_fingerprint
from diffusiongemma_jax.core.memory import claim_device_memory
from diffusiongemma_jax.evaluation.benchmarks import check_benchmark
from diffusiongemma_jax.studies import tables
from diffusiongemma_jax.studies.folder import Measurement, Result, StudyFolder, digest
from diffusiongemma_jax.studies.inputs import Inputs
from diffusiongemma_jax.studies.measure import ScoredModel
from diffusiongemma_jax.studies.points import POINT, Point, expand, parent_of, settings_of, training_part
from diffusiongemma_jax.studies.publish import publish

if TYPE_CHECKING:
    from diffusiongemma_jax.studies.runs import StudyRuns

log = logging.getLogger(__name__)


def sweep(config: ConfigDict | Mapping[str, Any], workdir: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """The `sweep` command. It returns the rows of `results.csv`, in which a point that failed has an `error`."""
    config = config if isinstance(config, ConfigDict) else ConfigDict(config)
    return tables.result_rows(run_study(config, user_path(workdir)))


def run_study(config: ConfigDict, workdir: Path) -> list[Result]:
    claim_device_memory()  # Processes share out points, and so do not join into one mesh.
    points = expand(config)
    study = _Study(config, points, StudyFolder(workdir))
    results = study.visit(points, working=True)
    if not study.has_begun:  # Not one point got as far as any work, so the mistake is the whole study's.
        raise UsageError(results[0].error)
    with study.folder.alone():
        # Whichever process comes last sees every point.
        again = iter(study.visit([result.point for result in results if not result.measurement], working=False))
        results = [result if result.measurement else next(again) for result in results]
        publish(results, study.folder, plain_values(config))
    waiting = sum(not (result.measurement or result.error) for result in results)
    if waiting:
        log.info(f"{waiting} points are in other processes' hands. The last to finish writes the whole report.")
    return results


class _Study:
    def __init__(self, config: ConfigDict, points: Sequence[Point], folder: StudyFolder) -> None:
        self._config = config
        self._points = points
        self.folder = folder
        self.has_begun = False

    def visit(self, points: Sequence[Point], working: bool) -> list[Result]:
        """Model by model, so that each is loaded once."""
        by_model: dict[str, list[int]] = {}
        for index, point in enumerate(points):
            is_given = point.changes.get("checkpoint", self._config.get("checkpoint"))
            by_model.setdefault(digest([point.model_changes, None if is_given else point.seed]), []).append(index)
        results: dict[int, Result] = {}
        for indices in by_model.values():
            opened, failure = _attempt(self._open, points[indices[0]], working)
            for index in indices:
                point = points[index]
                result = None
                error = failure
                if opened:
                    result, error = _attempt(self._score, point, opened, working, f"{len(results) + 1}/{len(points)}")
                if working and error and error not in (earlier.error for earlier in results.values()):
                    log.warning(f"{point} failed. {printable(error)}")
                results[index] = result or Result(point, error=error or ("" if working else self.folder.failure(point)))
        if working and self.has_begun:
            self.folder.note_failures(results.values())
        return [results[index] for index in range(len(points))]

    def _begin(self) -> None:
        if not self.has_begun:
            self.folder.begin(plain_values(self._config))
            self.has_begun = True

    def _open(self, point: Point, working: bool) -> ScoredModel | None:
        """The point's model, trained if need be. None if that is for another process to do."""
        settings = settings_of(self._config, point.model_changes, point.seed)
        if settings.checkpoint:
            return self._given_model(open_source(settings.checkpoint, base=settings.base))

        from diffusiongemma_jax.studies.runs import finished
        from diffusiongemma_jax.training.loop import run_experiment

        if not any(key.startswith("eval.") for key in point.changes):
            check_benchmark(settings.eval, settings.data)
        if settings.init.startswith(POINT):
            parent = self._open(parent_of(point, self._points, self._config), working)
            if parent is None:
                return None
            settings = dataclasses.replace(settings, init=str(self.folder.run(parent.id)))
        experiment, workdir = self._runs.find(training_part(settings), point.changes)
        self._begin()
        source = finished(workdir, experiment.record.settings.train.steps)
        if source is None:
            if not working:
                return None
            with self.folder.claim(workdir.name) as claimed:
                if not claimed:
                    return None
                log.info(f"Training {point.model_name or 'the model'}, seed {point.seed}, in {workdir}")
                run_experiment(experiment, workdir)
            source = open_source(workdir)
        elif working and read_record(workdir).code != package_fingerprint():
            log.info(f"{workdir} was trained by another version of this package. Delete it to train it again.")
        return ScoredModel(workdir.name, source)

    def _given_model(self, source: Source) -> ScoredModel:
        if source.tokenizer and not source.is_run:  # A run has a date of its own.
            source = dataclasses.replace(source, tokenizer=source.tokenizer.on_date(self.folder.date))
        return ScoredModel(source.identity(), source)

    @functools.cached_property
    def _runs(self) -> "StudyRuns":
        from diffusiongemma_jax.studies.runs import StudyRuns  # A study that only scores needs no training code.

        return StudyRuns(self.folder)

    def _score(self, point: Point, model: ScoredModel, working: bool, place: str) -> Result | None:
        scoring = model.scoring(point, settings_of(self._config, point.changes, point.seed))
        self._begin()
        inputs = Inputs(scoring.components, self.folder)

        def current() -> Measurement | None:
            stored = self.folder.measurement(scoring.id, model.weights)
            return stored if stored and inputs.are_as(stored.inputs) else None

        measurement = current()
        if working and not measurement:
            with self.folder.claim(scoring.id) as claimed:
                measurement = current()
                if claimed and not measurement:
                    log.info(f"[{place}] {point}")
                    measured, replies = model.measure(scoring)
                    self.folder.save(scoring.id, dataclasses.replace(measured, inputs=inputs.record()), replies)
                    measurement = self.folder.measurement(scoring.id)
        return Result(point, scoring.id, measurement, curves=model.curves) if measurement else None


def _attempt(function: Callable[..., Any], *arguments: Any) -> tuple[Any, str]:
    try:
        return function(*arguments), ""
    except (UsageError, NonFiniteError) as error:
        return None, str(error)
    except Exception as error:  # A user's component may raise anything, and the other points go on.
        return None, f"{type(error).__name__}: {brief(error, 300)}"
