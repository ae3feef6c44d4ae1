"""The training loop."""

import contextlib
import dataclasses
import logging
import math
import os
import signal
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from diffusiongemma_jax.core.config import to_settings
from diffusiongemma_jax.core.errors import NonFiniteError, UsageError
from diffusiongemma_jax.core.files import user_path
from diffusiongemma_jax.model.transformer import Params
from diffusiongemma_jax.model.weights import count_values, join
from diffusiongemma_jax.parallel.runtime import cache_compilations
from diffusiongemma_jax.rewards.calls import RewardError
from diffusiongemma_jax.store import checkpoints, run
from diffusiongemma_jax.store.checkpoints import CheckpointWriter, Progress
from diffusiongemma_jax.training.experiment import Experiment, build_experiment
from diffusiongemma_jax.training.step import TrainState
from diffusiongemma_jax.training.writers import MetricWriter, ProgressBar, describe_heldout, read_metrics

log = logging.getLogger(__name__)


def train(config: ConfigDict | Mapping[str, Any], workdir: str | os.PathLike[str]) -> dict[str, float]:
    """Trains into `workdir`, resuming if it holds this run, and returns the last line of its metrics.

    Ctrl-C and SIGTERM save a checkpoint and then raise KeyboardInterrupt.
    """
    return run_experiment(build_experiment(to_settings(config)), user_path(workdir))


def run_experiment(experiment: Experiment, workdir: Path) -> dict[str, float]:
    cache_compilations()
    steps = experiment.record.settings.train.steps
    with run.claim(workdir, experiment.record):
        saved = checkpoints.saved_steps(workdir)
        if saved and saved[-1] >= steps:
            key = "tokens" if experiment.record.settings.train.tokens else "steps"
            log.info(f"{workdir} has already finished its {steps} steps. Raise --config.train.{key} to go on.")
        else:
            state, frozen, progress = _restore(experiment, workdir, saved[-1]) if saved else _start(experiment, workdir)
            run.begin(workdir, experiment.record, progress.step, experiment.origin)
            _train_from(experiment, workdir, state, frozen, progress)
        return (read_metrics(workdir, steps) or [{"step": steps}])[-1]


def _start(experiment: Experiment, workdir: Path) -> tuple[TrainState, Params, Progress]:
    # A run that was killed before its first save starts again. One whose checkpoints were taken away must not.
    steps, folder = experiment.record.settings.train.steps, workdir / "checkpoints"
    logged = [row["step"] for row in read_metrics(workdir, steps)]
    if logged and not any(folder.glob("*")) and (logged[-1] == steps or not folder.exists()):
        raise UsageError(
            f"{workdir} has a log up to step {logged[-1]}, but its checkpoints are missing. "
            "Restore them, or choose another --workdir."
        )
    backend, (weights, frozen) = experiment.trainer.model.backend, experiment.starting_weights()
    devices = backend.mesh.size if backend.mesh else 1
    beside = f", beside {count_values(frozen):,} frozen," if frozen else ""
    log.info(f"Training {count_values(weights):,} parameters{beside} on {devices} × {backend.platform}.")
    return experiment.trainer.init(weights), frozen, Progress()


def _restore(experiment: Experiment, workdir: Path, step: int) -> tuple[TrainState, Params, Progress]:
    templates, frozen = experiment.trainer.abstract_state._asdict(), experiment.trainer.abstract_frozen
    items = {name: shapes and checkpoints.read_item(workdir, step, name, shapes) for name, shapes in templates.items()}
    if experiment.source and experiment.record.base:
        frozen = experiment.source.read_merged(frozen)
    elif frozen:
        frozen = checkpoints.read_item(workdir, step, "weights", frozen)
    log.info(f"Resuming {workdir} from step {step}.")
    return TrainState(**items), frozen, checkpoints.read_progress(workdir, step)


def _train_from(experiment: Experiment, workdir: Path, state: TrainState, frozen: Params, progress: Progress) -> None:
    settings, stage, trainer = experiment.record.settings, experiment.stage, experiment.trainer
    options, tuning, updates, reference = (
        settings.train,
        trainer.tuning,
        settings.rollout.updates,
        experiment.reference(),
    )
    with contextlib.ExitStack() as stack:
        interrupted = stack.enter_context(_interruptions())
        stack.enter_context(contextlib.closing(stage))
        saver = stack.enter_context(contextlib.closing(CheckpointWriter(workdir, options.keep_last)))
        writer = stack.enter_context(contextlib.closing(MetricWriter(workdir, progress.step)))
        bar = stack.enter_context(contextlib.closing(ProgressBar(progress.step, options.steps)))
        last_saved = progress.step

        def due(step: int, every: int) -> bool:
            return step == options.steps or (every > 0 and step % every == 0)

        def evaluates(step: int) -> bool:
            return stage.has_heldout and due(step, options.eval_every)

        def logs(step: int) -> bool:
            return step == 1 or due(step, options.log_every) or evaluates(step)

        def teacher() -> Params:
            if settings.rollout.teacher == "frozen":
                return join(frozen, reference or {})
            is_averaged = settings.rollout.teacher == "averaged" and progress.step > 0
            return tuning.params((is_averaged and state.averaged) or state.weights, frozen)

        def report(step: int, on_device: Sequence[Mapping[str, Any]], on_host: Mapping[str, float]) -> dict[str, float]:
            each = [_scalars(update) for update in jax.device_get(on_device)]
            metrics = {name: sum(update[name] for update in each) / len(each) for name in each[0]} | dict(on_host)
            _check_finite(metrics, step, last_saved)
            bar.advance(step, metrics)
            rate = {"learning_rate": float(experiment.rate((step - 1) * updates))} if logs(step) else {}
            if evaluates(step):
                weights = tuning.params(state.averaged or state.weights, frozen)
                try:
                    metrics |= stage.heldout_metrics(experiment.language_model(weights))
                except RewardError:
                    writer.write(step, metrics | rate)  # The step is about to be saved, and will not run again.
                    raise
                _check_finite(metrics, step, last_saved)
                log.info(f"step {step}: {describe_heldout(metrics)}")
            if logs(step):
                writer.write(step, metrics | rate)
            return metrics

        def save() -> None:
            trees = {"weights": state.weights, "averaged": state.averaged}
            items = {name: tuning.to_save(tree, frozen) for name, tree in trees.items() if tree}
            saver.save(progress, items | ({"optimizer": state.optimizer} if state.optimizer else {}))

        unread: tuple[int, Sequence[Mapping[str, Any]], Mapping[str, float]] | None = None
        steps = range(progress.step + 1, options.steps + 1)
        try:
            for step, read in zip(steps, stage.stream(skip=progress.examples), strict=False):
                lesson, losses = stage.prepare(read, step, teacher, logs(step)), []
                for number, (batch, totals) in enumerate(lesson.batches, (step - 1) * updates + 1):
                    state, update = trainer.update(state, frozen, reference, batch, totals, settings.seed, number)
                    losses.append(update)
                examples, tokens = progress.examples + options.batch_size, progress.tokens + lesson.tokens
                progress = dataclasses.replace(progress, step=step, examples=examples, tokens=tokens)
                # The last step's metrics are read while this one runs, so the device never waits for the host.
                if unread:
                    report(*unread)
                if lesson.replies and logs(step):
                    writer.show_replies(step, lesson.replies, aloud=step == 1 or evaluates(step))
                if settings.rollout.save_every and due(step, settings.rollout.save_every):
                    writer.save_replies(step, lesson.replies)
                if options.keep_every and step % options.keep_every == 0:
                    progress = dataclasses.replace(progress, kept_steps=(*progress.kept_steps, step))
                stopping = interrupted.is_set()
                saving = stopping or due(step, options.checkpoint_every) or due(step, options.keep_every)
                unread = (step, losses, {"tokens": tokens, **lesson.metrics})
                if not (saving or evaluates(step)):
                    continue
                waiting, unread = unread, None
                scalars = report(*waiting)
                if evaluates(step) and options.keep_best and stage.rank(scalars) > progress.best_score:
                    progress, saving = (
                        dataclasses.replace(progress, best_step=step, best_score=stage.rank(scalars)),
                        True,
                    )
                if saving:
                    save()
                    last_saved = step
                if stopping and step < options.steps:
                    log.info(f"Saving step {step}. The same command resumes from there.")
                    raise KeyboardInterrupt
        except RewardError:
            if unread:
                report(*unread)
            if progress.step > last_saved:
                log.info(f"Saving step {progress.step}.")
                save()
            raise


def _scalars(metrics: Mapping[str, Any]) -> dict[str, float]:
    scalars = {name: float(value) for name, value in metrics.items() if name != "expert_tokens"}
    if (tokens := metrics.get("expert_tokens")) is not None:
        scalars["expert_load_max"] = float(np.max(tokens / tokens.mean(1, keepdims=True)))  # 1 is an even load
        scalars["expert_idle_share"] = float(np.mean(tokens == 0))
    return {"loss": scalars["loss"], **scalars}


def _check_finite(metrics: Mapping[str, float], step: int, last_saved: int) -> None:
    for name, value in metrics.items():
        if not math.isfinite(value):
            kept = f"The checkpoint of step {last_saved} is kept" if last_saved else "No checkpoint had been saved"
            raise NonFiniteError(
                f"Training stopped at step {step}: {name} is non-finite ({value}). {kept}. "
                "Try a lower optimizer.learning_rate in a new workdir."
            )


@contextlib.contextmanager
def _interruptions() -> Iterator[threading.Event]:
    """Turns the first Ctrl-C or SIGTERM into a flag, so that the step can be saved. A second acts as usual."""
    flag = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    usual = {number: signal.getsignal(number) or signal.SIG_DFL for number in numbers}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def notice(number: int, frame: Any) -> None:
        flag.set()
        restore()

    for number in numbers:
        signal.signal(number, notice)
    try:
        yield flag
    finally:
        restore()
