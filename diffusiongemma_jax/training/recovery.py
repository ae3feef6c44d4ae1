"""Where a run goes on from, whatever ended it, and what it says when the disk is full."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator
from pathlib import Path

from diffusiongemma_jax.checkpoints import orbax_store, run
from diffusiongemma_jax.checkpoints.orbax_store import Progress
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.files import lack_of_room
from diffusiongemma_jax.model import Params
from diffusiongemma_jax.parallel import processes
from diffusiongemma_jax.training.experiment import Experiment
from diffusiongemma_jax.training.step import Trainer, TrainState
from diffusiongemma_jax.training.writers import read_metrics

log = logging.getLogger(__name__)


def last_good_step(experiment: Experiment, workdir: Path) -> int:
    """The newest whole checkpoint, or 0. Later ones are cleared away, but only once this is known to be whole."""
    steps = experiment.record.settings.train.steps
    saved = orbax_store.saved_steps(workdir)
    logged = max((row["step"] for row in read_metrics(workdir, steps)), default=0)
    if not saved:
        _check_none_were_taken(workdir, logged, steps)
    damaged = {}
    while saved and (damage := orbax_store.find_damage(workdir, saved[-1], _items(experiment))):
        damaged[saved.pop()] = damage
    if damaged and not saved:
        raise UsageError(f"{damaged[max(damaged)]} No other checkpoint is whole. Restore one, or use a new --workdir.")
    for step, damage in damaged.items():
        log.warning(f"{damage} It has been moved to {orbax_store.set_aside(workdir, step)}.")
    for name in orbax_store.clear_unfinished(workdir):
        log.warning(f"The checkpoint of step {name} was left half-written, and has been deleted.")
    good = saved[-1] if saved else 0
    if logged > good:
        log.warning(f"The run had logged step {logged}. The steps after {good} were not saved, and will run again.")
    return good


def _check_none_were_taken(workdir: Path, logged: float, steps: int) -> None:
    """A run that was killed before its first save starts again. One whose checkpoints were taken away must not."""
    has_finished = logged == steps and not run.is_unfinished(workdir)
    if logged and (has_finished or not (workdir / "checkpoints").exists()):
        raise UsageError(
            f"{workdir} has a log up to step {logged}, but its checkpoints are missing. "
            "Restore them, or choose another --workdir."
        )


def begin(experiment: Experiment, workdir: Path, step: int, trainer: Trainer) -> tuple[TrainState, Params, Progress]:
    """The state, the frozen weights and the progress that a launch starts from. `step` is `last_good_step`."""
    if step:
        log.info(f"Resuming {workdir} from step {step}.")
        return _restore(experiment, workdir, step)
    fork = experiment.fork
    if fork is None:
        weights, frozen = experiment.starting_weights()
        return trainer.init(weights), frozen, Progress()
    damage = processes.on_first(lambda: orbax_store.find_damage(fork.folder, fork.step, _items(experiment)))
    if damage:
        raise UsageError(f"{damage} Fork from another step.")
    log.info(f"Forking from step {fork.step} of {fork.folder}.")
    state, frozen, progress = _restore(experiment, fork.folder, fork.step)
    return state, frozen, dataclasses.replace(progress, best_step=None, best_score=(), kept_steps=())


def saved_reference(experiment: Experiment, workdir: Path, step: int) -> Params | None:
    """Of an objective that renews it, from the checkpoint that `begin` read. None in a new run."""
    fork = experiment.fork
    if not experiment.objective.reference_every or not (step or fork):
        return None
    place = (fork.folder, fork.step) if fork and not step else (workdir, step)
    return orbax_store.read_item(*place, "reference", experiment.trainer.abstract_state.weights, check=False)


def _items(experiment: Experiment) -> list[str]:
    items = [name for name, shapes in experiment.trainer.abstract_state._asdict().items() if shapes]
    return [*items, "reference"] if experiment.objective.reference_every else items


def _restore(experiment: Experiment, workdir: Path, step: int) -> tuple[TrainState, Params, Progress]:
    """From a step that is known to be whole. The objective gets its state back too."""
    templates = experiment.trainer.abstract_state._asdict()
    frozen = experiment.trainer.abstract_frozen
    read = functools.partial(orbax_store.read_item, workdir, step, check=False)
    items = {name: shapes and read(name, shapes) for name, shapes in templates.items()}
    if experiment.source and experiment.record.base:
        frozen = experiment.read_init(frozen)
    elif frozen:
        frozen = read("weights", frozen)
    progress = orbax_store.read_progress(workdir, step)
    experiment.objective.state.update(progress.stage)
    return TrainState(**items), frozen, progress


def final_weights(experiment: Experiment, workdir: Path, step: int) -> Params:
    """Of a run that was cut short after its last save."""
    state, frozen, _ = _restore(experiment, workdir, step)
    return experiment.trainer.tuning.params(state.averaged or state.weights, frozen)


@contextlib.contextmanager
def explaining_a_full_disk(workdir: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = lack_of_room(error)
        if not cause or isinstance(error, UsageError):
            raise
        saved = orbax_store.saved_steps(workdir)
        kept = f"The checkpoint of step {saved[-1]} is kept" if saved else "No checkpoint had been saved"
        raise OSError(
            f"Cannot write to {workdir}: {cause}. {kept}. Make room, and the same command goes on from there."
        ) from error
