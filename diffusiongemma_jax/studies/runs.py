"""The runs that a study trains: which folder holds a point's run, and whether that run is finished."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Collection, Sequence
from pathlib import Path

from diffusiongemma_jax.checkpoints import orbax_store, run, version_1
from diffusiongemma_jax.checkpoints.record import RunRecord
from diffusiongemma_jax.checkpoints.sources import open_source
from diffusiongemma_jax.checkpoints.stored import Source
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.settings import Settings
from diffusiongemma_jax.studies.folder import StudyFolder, digest
from diffusiongemma_jax.studies.measure import unusual
from diffusiongemma_jax.studies.points import Point
from diffusiongemma_jax.text.hub_tokenizer import HubTokenizer
from diffusiongemma_jax.training.experiment import Experiment, build_experiment
from diffusiongemma_jax.training.launch import Launch
from diffusiongemma_jax.training.loop import run_experiment
from diffusiongemma_jax.training.resuming import places_of_init
from diffusiongemma_jax.training.trackers import Writer

log = logging.getLogger(__name__)


class StudyRuns:
    def __init__(self, folder: StudyFolder, writers: Sequence[Writer] = (), may_exit: bool = False) -> None:
        self._folder = folder
        self._launch = Launch(writers, may_exit=may_exit)  # Its compiled programs serve every run.

    def train(self, point: Point, experiment: Experiment, workdir: Path) -> bool:
        """False if another process has the run."""
        with self._folder.claim(workdir.name) as claimed:
            if claimed:
                name = f"{point.model_name or 'the model'}, seed {point.seed}"
                log.info(f"Training {name}, in {workdir}")
                run_experiment(experiment, workdir, dataclasses.replace(self._launch, name=name))
        return claimed

    def find(self, settings: Settings, chosen: Collection[str]) -> tuple[Experiment, Path]:
        """The experiment of a point that has `chosen` some keys itself, and its workdir."""
        of_version_1 = {workdir: record for workdir, record in self._stored.items() if record.began_in_version_1}
        if of_version_1:  # A new point is trained like the old ones, or the two could not be compared.
            has_hub_tokenizer = any(isinstance(one.tokenizer, HubTokenizer) for one in of_version_1.values())
            settings = version_1.with_its_defaults(settings, has_hub_tokenizer and bool(settings.init), chosen)
        settings = self._with_init_at_hand(settings)
        experiment = build_experiment(
            _on_date(settings, settings.data.date or self._folder.date), resuming=bool(of_version_1)
        )
        # Version 1 named a run by other fingerprints, and fixed no date.
        for workdir, stored in of_version_1.items():
            date = settings.data.date or stored.settings.data.date
            on_its_date = dataclasses.replace(experiment.record, settings=_on_date(experiment.record.settings, date))
            is_as_long = stored.settings.train.steps == on_its_date.settings.train.steps
            if is_as_long and not run.differences(stored, on_its_date):
                return build_experiment(settings, workdir), workdir
        # A key that the study varies, such as train.eval_every or reward.timeout, must show its effect.
        identity = run.training_identity(experiment.record, also=chosen)
        return experiment, self._folder.run(digest(unusual(identity)))

    @functools.cached_property
    def _stored(self) -> dict[Path, RunRecord]:
        found = {}
        for workdir in sorted((self._folder.path / "runs").glob("*")):
            with contextlib.suppress(UsageError):  # The point that it belongs to reports it.
                found[workdir] = run.stored_work(workdir)
        return {workdir: record for workdir, record in found.items() if record}

    def _with_init_at_hand(self, settings: Settings) -> Settings:
        """Where `init` has been deleted, a run that began from it has a copy."""
        with contextlib.suppress(UsageError):
            if not settings.init or open_source(settings.init, base=settings.base, weights=False):
                return settings
        for workdir, stored in self._stored.items():
            kept = str(workdir / run.KEPT_INIT)
            if kept in places_of_init(settings.init, workdir, stored):
                return dataclasses.replace(settings, init=kept)
        return settings


def _on_date(settings: Settings, date: str) -> Settings:
    return dataclasses.replace(settings, data=dataclasses.replace(settings.data, date=date))


def finished(workdir: Path, steps: int) -> Source | None:
    """The run's last step, if it has been reached and its weights are whole. Training mends anything else."""
    if orbax_store.saved_steps(workdir)[-1:] != [steps] or run.is_unfinished(workdir):
        return None
    source = open_source(workdir)
    try:
        source.fingerprint()
    except UsageError:
        return None
    return source
