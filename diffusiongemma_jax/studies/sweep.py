"""Runs the points of a study that have not been run, and writes its tables and its report."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ml_collections import ConfigDict

from diffusiongemma_jax.checkpoints.record import read_record
from diffusiongemma_jax.checkpoints.sources import open_source, split_selector
from diffusiongemma_jax.checkpoints.stored import Source
from diffusiongemma_jax.core.config import plain_values
from diffusiongemma_jax.core.errors import NonFiniteError, UsageError, brief, printable
from diffusiongemma_jax.core.files import user_path
from diffusiongemma_jax.core.identity import package_fingerprint
from diffusiongemma_jax.core.memory import claim_device_memory
from diffusiongemma_jax.core.schema import parse
from diffusiongemma_jax.core.settings import StudySettings
from diffusiongemma_jax.evaluation.benchmarks import check_benchmark
from diffusiongemma_jax.studies import tables
from diffusiongemma_jax.studies.checks import check_study
from diffusiongemma_jax.studies.choosing import finalists
from diffusiongemma_jax.studies.comparisons import Findings, grouped
from diffusiongemma_jax.studies.folder import StudyFolder, digest
from diffusiongemma_jax.studies.inputs import Inputs
from diffusiongemma_jax.studies.measure import ScoredModel, problems_of, sampler_of
from diffusiongemma_jax.studies.points import POINT, Point, expand, parent_of, settings_of, training_part
from diffusiongemma_jax.studies.publish import publish
from diffusiongemma_jax.studies.results import Measurement, Result
from diffusiongemma_jax.training.trackers import Writer, build_writers

if TYPE_CHECKING:
    from diffusiongemma_jax.studies.runs import StudyRuns
    from diffusiongemma_jax.training.experiment import Experiment

log = logging.getLogger(__name__)


def sweep(
    config: ConfigDict | Mapping[str, Any], workdir: str | os.PathLike[str], *, log_to: Sequence[str | Writer] = ()
) -> list[dict[str, Any]]:
    """The `sweep` command. It returns the rows of `results.csv`, in which a point that failed has an `error`."""
    config = config if isinstance(config, ConfigDict) else ConfigDict(config)
    findings, on_test = Study(config, user_path(workdir), log_to).run()
    return tables.result_rows([*findings.results, *on_test.results])


class Study:
    """A checked config, with its folder."""

    def __init__(
        self, config: ConfigDict, workdir: Path, log_to: Sequence[str | Writer] = (), may_exit: bool = False
    ) -> None:
        claim_device_memory()  # Processes share out points, and so do not join into one mesh.
        self._config = config
        self._points = expand(config)
        self._settings = parse(StudySettings, plain_values(config))
        self._folder = StudyFolder(workdir)
        self._writers = build_writers(log_to)
        self._may_exit = may_exit
        self._has_begun = False
        self._checked: set[str] = set()  # the benchmarks that are known to open
        check_study(config, self._settings, self._points)

    def run(self) -> tuple[Findings, Findings]:
        """What it found on its own problems, and with `choose` on the test problems."""
        results = self._visit(self._points, working=True)
        if not self._has_begun:  # Not one point got as far as any work, so the mistake is the whole study's.
            raise UsageError(results[0].error)
        if self._settings.choose:
            with self._folder.alone():
                results = self._look_again(results)
            on_test = finalists(results, self._settings)
            if on_test:
                self._folder.begin(plain_values(self._config), [*self._points, *on_test])
                results += self._visit(on_test, working=True)
            else:
                log.info("Nothing is scored on the test problems until every point is finished.")
        with self._folder.alone():
            results = self._look_again(results)
            published = publish(results, self._folder, plain_values(self._config))
        waiting = sum(result.status == "pending" for result in results)
        if waiting:
            log.info(f"{waiting} points are in other processes' hands. The last to finish writes the whole report.")
        return published

    def rehearse(self) -> list[tuple[Point, str, str]]:
        """Each point, with what it needs (`cached`, `to score`, `to train` or `error`), and any error."""
        found = {}
        for indices in self._by_model(self._points):
            opened, failure = _attempt(self._find, self._points[indices[0]], False)
            for index in indices:
                point = self._points[index]
                need, error = (None, failure) if failure else _attempt(self._need, point, opened)
                found[index] = point, need or "error", error
        return [found[index] for index in sorted(found)]

    def _need(self, point: Point, opened: "ScoredModel | Experiment | None") -> str:
        settings = settings_of(self._config, point.changes, point.seed)
        if isinstance(opened, ScoredModel):
            return "cached" if self._score(point, opened, working=False) else "to score"
        if problems_of(settings, settings.data).id:
            self._check_benchmark(settings)
        if opened is not None:  # Otherwise it starts from another point, and can be checked once that is trained.
            sampler_of(point, settings.sampler, opened.sampler, opened.record.stop_tokens, opened.trainer.model.config)
        return "to train"

    def _look_again(self, results: list[Result]) -> list[Result]:
        """For what other processes have finished, so that whichever comes last sees every point."""
        again = iter(self._visit([result.point for result in results if not result.measurement], working=False))
        return [result if result.measurement else next(again) for result in results]

    def _by_model(self, points: Sequence[Point]) -> Iterator[list[int]]:
        def model(point: Point) -> str:
            is_given = point.changes.get("checkpoint", self._settings.checkpoint)
            return digest([point.model_changes, None if is_given else point.seed])

        return iter(grouped((model(point), index) for index, point in enumerate(points)).values())

    def _visit(self, points: Sequence[Point], working: bool) -> list[Result]:
        """Model by model, so that each is loaded once."""
        results: dict[int, Result] = {}
        for indices in self._by_model(points):
            opened, failure = _attempt(self._find, points[indices[0]], working)
            for index in indices:
                point = points[index]
                result = None
                error = failure
                if isinstance(opened, ScoredModel):
                    result, error = _attempt(self._score, point, opened, working, f"{len(results) + 1}/{len(points)}")
                if working and error and error not in (earlier.error for earlier in results.values()):
                    log.warning(f"{point} failed. {printable(error)}")
                if not (result or error or working):
                    error = self._folder.failure(point)
                results[index] = result or Result(point, error=error)
                if working and result:
                    self._folder.note(result)
        for result in results.values():
            if working and result.error and self._has_begun:
                self._folder.note(result)
        return [results[index] for index in range(len(points))]

    def _begin(self, working: bool) -> None:
        if working and not self._has_begun:
            self._folder.begin(plain_values(self._config), self._points)
            self._has_begun = True

    def _find(self, point: Point, working: bool) -> "ScoredModel | Experiment | None":
        """The point's model, trained if need be. If that is not for now, its experiment; None if that must wait too."""
        settings = settings_of(self._config, point.model_changes, point.seed)
        if settings.checkpoint:
            return self._given_model(settings.checkpoint, open_source(settings.checkpoint, base=settings.base))

        from diffusiongemma_jax.studies.runs import finished

        if not any(key.startswith("eval.") for key in point.changes) and problems_of(settings, settings.data).id:
            self._check_benchmark(settings)
        if settings.init.startswith(POINT):
            parent = self._find(parent_of(point, self._points, self._config), working)
            if not isinstance(parent, ScoredModel):
                return None
            settings = dataclasses.replace(settings, init=str(self._folder.run(parent.id)))
        experiment, workdir = self._runs.find(training_part(settings), point.changes)
        self._begin(working)
        source = finished(workdir, experiment.record.settings.train.steps)
        if source is None:
            if not (working and self._runs.train(point, experiment, workdir)):
                return experiment
            source = open_source(workdir)
        elif working and read_record(workdir).code != package_fingerprint():
            log.info(f"{workdir} was trained by another version of this package. Delete it to train it again.")
        return ScoredModel(workdir.name, source, f"runs/{workdir.name}@{source.revision}")

    def _check_benchmark(self, settings: StudySettings) -> None:
        key = repr((settings.eval, settings.data))
        if key not in self._checked:
            check_benchmark(settings.eval, settings.data)
            self._checked.add(key)

    def _given_model(self, name: str, source: Source) -> ScoredModel:
        if source.is_run:  # It has a date of its own.
            return ScoredModel(source.identity(), source, f"{split_selector(name)[0]}@{source.revision}")
        if source.tokenizer:
            source = dataclasses.replace(source, tokenizer=source.tokenizer.on_date(self._folder.date))
        return ScoredModel(source.identity(), source, f"{source.id}@{source.revision}" if source.revision else name)

    @functools.cached_property
    def _runs(self) -> "StudyRuns":
        from diffusiongemma_jax.studies.runs import StudyRuns  # A study that only scores needs no training code.

        return StudyRuns(self._folder, self._writers, self._may_exit)

    def _score(self, point: Point, model: ScoredModel, working: bool, place: str = "") -> Result | None:
        settings = settings_of(self._config, point.changes, point.seed)
        problems = problems_of(settings, model.data)
        scoring = model.scoring(point, settings) if problems.id else None
        id = scoring.id if scoring else digest([model.id])
        self._begin(working)
        inputs = Inputs(scoring.components if scoring else (), self._folder)

        def current() -> Measurement | None:
            stored = self._folder.measurement(id, model.weights)
            return stored if stored and inputs.are_as(stored.inputs) else None

        measurement = current()
        if working and not measurement:
            with self._folder.claim(id) as claimed:
                measurement = current()
                if claimed and not measurement:
                    log.info(f"[{place}] {point}")
                    measured, replies = model.measure(scoring) if scoring else (Measurement(weights=model.weights), [])
                    self._folder.save(id, dataclasses.replace(measured, inputs=inputs.record()), replies)
                    measurement = self._folder.measurement(id)
        return Result(point, id, measurement, "", problems, model.name, model.training) if measurement else None


def _attempt(function: Callable[..., Any], *arguments: Any) -> tuple[Any, str]:
    try:
        return function(*arguments), ""
    except (UsageError, NonFiniteError) as error:
        return None, str(error)
    except Exception as error:  # A user's component may raise anything, and the other points go on.
        return None, f"{type(error).__name__}: {brief(error, 300)}"
