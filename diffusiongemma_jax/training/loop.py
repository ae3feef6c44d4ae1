"""The training loop. What a step learns from, and by which loss, is the objective's business."""

import contextlib
import dataclasses
import json
import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from diffusiongemma_jax.checkpoints import orbax_store, run
from diffusiongemma_jax.checkpoints.orbax_store import CheckpointWriter, Progress
from diffusiongemma_jax.core.config import to_settings
from diffusiongemma_jax.core.errors import UsageError, brief, unknown
from diffusiongemma_jax.core.files import run_path
from diffusiongemma_jax.model import Params
from diffusiongemma_jax.model.weights import join_params
from diffusiongemma_jax.objectives import Batch, RecoverableError, TrainStep
from diffusiongemma_jax.parallel import processes
from diffusiongemma_jax.parallel.runtime import cache_compilations, start_jax
from diffusiongemma_jax.sampling.options import apply_options
from diffusiongemma_jax.training import length, placement, recovery
from diffusiongemma_jax.training.experiment import Experiment, build_experiment
from diffusiongemma_jax.training.interruptions import interruptions
from diffusiongemma_jax.training.launch import Launch, Profiler, tracking
from diffusiongemma_jax.training.reference import Reference
from diffusiongemma_jax.training.reporting import Reporter, StepMetrics
from diffusiongemma_jax.training.speed import Stopwatch
from diffusiongemma_jax.training.step import TrainState
from diffusiongemma_jax.training.stepper import Stepper
from diffusiongemma_jax.training.trackers import Trackers, Writer, build_writers
from diffusiongemma_jax.training.writers import open_writer, read_metrics

_ALL_SAVED = "All the training is saved. The same command finishes the run."

log = logging.getLogger(__name__)


def train(
    config: ConfigDict | Mapping[str, Any],
    workdir: str | os.PathLike[str],
    *,
    log_to: Sequence[str | Writer] = (),
    profile: range = range(0),
) -> dict[str, float]:
    """Trains into `workdir`, resuming if it holds this run, and returns the last line of its metrics.

    `log_to` has writers that get the metrics too, by name or as objects. `profile` is the steps to trace, from 1.
    Ctrl-C and SIGTERM save a checkpoint and then raise KeyboardInterrupt.
    """
    start_jax()
    folder = run_path(workdir)
    launch = Launch(build_writers(log_to), profile)
    return run_experiment(build_experiment(to_settings(config), folder), folder, launch)


def run_experiment(experiment: Experiment, workdir: Path, launch: Launch) -> dict[str, float]:
    """Claims `workdir`, and does whatever is left of the run."""
    cache_compilations()
    record = experiment.record
    steps = record.settings.train.steps
    run.check_agreed(record)
    with recovery.explaining_a_full_disk(workdir), contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.closing(experiment.objective))
        checks: list[Callable[[], None]] = []  # Only the first process holds the workdir.
        processes.on_first(lambda: checks.append(stack.enter_context(run.claim(workdir, record))))
        step = processes.on_first(lambda: recovery.last_good_step(experiment, workdir))
        check_held = checks[0] if checks else lambda: None
        if step < steps:
            processes.on_each(lambda: run.check_shared(workdir))
            length.announce(record.settings.train, experiment.objective.data.size, experiment.converts)
            log.info(placement.describe(experiment.trainer))
            _log_terms(experiment.objective.terms)
            state, frozen, progress = recovery.begin(
                experiment, workdir, step, launch.programs.like(experiment.trainer)
            )
            reference = Reference(experiment, recovery.saved_reference(experiment, workdir, step) or state.weights)
            profiler = Profiler(launch.profile, workdir)
            profiler.check(range(progress.step + 1, steps + 1))
            processes.on_first(lambda: run.begin(workdir, record, step, experiment.origin))
            processes.on_first(lambda: run.keep_init(workdir, experiment.copy_init_to))
            processes.on_first(lambda: experiment.objective.data.trained_on.save(workdir))
            loop = _Loop(experiment, state, frozen, reference, progress, launch, profiler)
            with tracking(launch, workdir, progress.step) as trackers:
                _finish(experiment, workdir, check_held, loop.run(workdir, check_held, trackers))
        elif processes.on_first(lambda: run.is_unfinished(workdir)):
            _finish(experiment, workdir, check_held, recovery.final_weights(experiment, workdir, step))
        else:
            key = length.deciding_key(record.settings.train)
            log.info(f"{workdir} has already finished its {steps} steps. Raise --config.{key} to go on.")
        return processes.on_first(lambda: (read_metrics(workdir, steps) or [{"step": steps}])[-1])


class _Loop:
    def __init__(
        self,
        experiment: Experiment,
        state: TrainState,
        frozen: Params,
        reference: Reference,
        progress: Progress,
        launch: Launch,
        profiler: Profiler,
    ) -> None:
        self.launch = launch
        self.profiler = profiler
        self.experiment = experiment
        self.objective = experiment.objective
        self.options = experiment.record.settings.train
        self.frozen = frozen
        self.progress = progress
        self.reference = reference
        self.stepper = Stepper(experiment.trainer, experiment.rate, state, frozen, reference.weights, launch.programs)
        self.unread: StepMetrics | None = None

    def run(self, workdir: Path, check_held: Callable[[], None], trackers: Trackers) -> Params:
        """Trains to the last step and saves it. Returns the weights that sampling would load."""
        start = self.progress.step
        with (
            interruptions(self.launch.may_exit) as interrupted,
            contextlib.closing(CheckpointWriter(workdir, self.options.keep_last)) as self.saver,
            contextlib.closing(open_writer(workdir, start, check_held)) as self.writer,
            contextlib.closing(Reporter(self.experiment, self.frozen, self.writer, trackers, start)) as self.reporter,
            contextlib.closing(Stopwatch(self.experiment.trainer.model)) as self.stopwatch,
            contextlib.closing(self.profiler),
        ):
            with self.stopwatch.aside():
                if not start and self.objective.data.heldout and self.options.eval_every:
                    self.reporter.note_start(self.stepper.state.weights)
                self.profiler.after(start)
            numbers = range(start + 1, self.options.steps + 1)
            try:
                for number, items in zip(numbers, self.objective.data.stream(self.progress.examples), strict=False):
                    step = self._begin(number)
                    with jax.profiler.StepTraceAnnotation("train", step_num=number):
                        self._learn(step, items)
                    stopping = _in_any_process(interrupted)
                    self._evaluate_and_save(step, stopping)
                    if stopping and number < step.total:
                        log.info(f"Saving step {number}. The same command resumes from there.")
                        raise KeyboardInterrupt
            except RecoverableError:
                self._report()
                if self.progress.step > self.reporter.last_saved:
                    log.info(f"Saving step {self.progress.step}.")
                    self._save()
                raise
        if _in_any_process(interrupted):  # It came during the last step or its evaluation.
            log.info(_ALL_SAVED)
            raise KeyboardInterrupt
        return self.experiment.trainer.tuning.params(self._sampled_weights(), self.frozen)

    def _begin(self, number: int) -> TrainStep:
        seed = self.experiment.record.settings.seed
        step = TrainStep(number, self.options.steps, seed, self.objective.updates, self._params)
        step.is_evaluated = bool(self.objective.data.heldout) and step.is_due(self.options.eval_every)
        step.is_logged = number == 1 or step.is_due(self.options.log_every) or step.is_evaluated
        return step

    def _learn(self, step: TrainStep, items: Any) -> None:
        # All are made before the first update, which overwrites the weights that they may need.
        batches = [_on_host(batch) for batch in self.objective.batches(items, step)]
        if len(batches) != step.updates:
            raise UsageError(f"The objective gave {len(batches)} batches, but its `updates` is {step.updates}.")
        losses = [
            self.stepper.update(batch, self.objective.totals(batch), step.seed, number)
            for batch, number in zip(batches, step.update_numbers, strict=True)
        ]
        if self.reference.is_due(step.number):
            self.reference.renew(self.stepper.state.weights)
            self.stepper.use_reference(self.reference.weights)
        new_tokens = step.metrics.pop("tokens", _reply_tokens(batches[0]))
        lap = self.stopwatch.time(step, float(new_tokens), losses)
        tokens = self.progress.tokens + new_tokens
        step.metrics = {"tokens": tokens} | {name: np.asarray(value).item() for name, value in step.metrics.items()}
        examples = self.progress.examples + self.options.batch_size
        self._note(step=step.number, examples=examples, tokens=tokens, stage=_as_json(self.objective.state))

        # The last step's metrics are read while this one runs, so the device never waits for the host.
        self._report()
        self.unread = StepMetrics(step, losses, lap)
        for tag, values in step.texts.items():
            self.writer.write_text(step.number, tag, values)
        for folder, values in step.files.items():
            self.writer.write_file(step.number, folder, values)

    def _evaluate_and_save(self, step: TrainStep, stopping: bool) -> None:
        options = self.options
        self.saver.check()
        is_kept = options.keep_every > 0 and step.number % options.keep_every == 0
        if is_kept:
            self._note(kept_steps=(*self.progress.kept_steps, step.number))
        saving = stopping or is_kept or step.is_due(options.checkpoint_every)
        if saving or step.is_evaluated or step.number == 1 or self.profiler.is_edge(step.number):
            with self.stopwatch.aside():
                self._pause(step, saving)
                self.profiler.after(step.number)

    def _pause(self, step: TrainStep, saving: bool) -> None:
        """Waits for `step`, scores it if that is due, and saves it if that is due or it is the best."""
        scores = self._report()
        self._note(stage=_as_json(self.objective.state))  # Evaluating may have changed it.
        if step.is_evaluated and self.options.keep_best:
            rank = tuple(self.objective.rank(scores))
            if rank > self.progress.best_score:
                self._note(best_step=step.number, best_score=rank)
                saving = True
        if saving:
            self._save()

    def _report(self) -> dict[str, float]:
        """Logs the step whose metrics are unread, if there is one. Returns its held-out scores."""
        unread = self.unread
        self.unread = None
        if unread is None:
            return {}
        return self.reporter.report(unread, self._sampled_weights() if unread.step.is_evaluated else {})

    def _save(self) -> None:
        self.writer.flush()  # A checkpoint must never outlast the log of its steps.
        state = self.stepper.state
        to_save = self.experiment.trainer.tuning.to_save
        items: dict[str, Any] = {"weights": to_save(state.weights, self.frozen)}
        if state.averaged:
            items["averaged"] = to_save(state.averaged, self.frozen)
        if state.optimizer:
            items["optimizer"] = state.optimizer
        if self.reference.snapshot:
            items["reference"] = self.reference.snapshot
        self.saver.save(self.progress, items)
        self.reporter.last_saved = self.progress.step

    def _note(self, **changes: Any) -> None:
        self.progress = dataclasses.replace(self.progress, **changes)

    def _sampled_weights(self) -> Params:
        state = self.stepper.state
        return state.averaged or state.weights

    def _params(self, which: str = "current") -> Params:
        """`TrainStep.params`."""
        if which not in ("current", "averaged", "reference"):
            raise unknown("weights", which, ("current", "averaged", "reference"))
        if which == "reference":
            if self.reference.weights is None:
                raise UsageError("The objective asks for the reference. Set uses_reference = True in its class.")
            return join_params(self.frozen, self.reference.weights)
        if which == "averaged" and not self.options.average_decay:
            raise UsageError("The objective asks for averaged weights. Set train.average_decay, for example to 0.99.")
        is_averaged = which == "averaged" and self.progress.step > 0
        weights = self._sampled_weights() if is_averaged else self.stepper.state.weights
        return self.experiment.trainer.tuning.params(weights, self.frozen)


def _finish(experiment: Experiment, workdir: Path, check_held: Callable[[], None], weights: Params) -> None:
    """Lets the objective choose sampler settings for the last checkpoint, which is whole by now."""
    try:
        proposed = experiment.objective.finish(experiment.language_model(weights))
    except KeyboardInterrupt:
        log.info(_ALL_SAVED)
        raise
    chosen = {key: value for key, value in proposed.items() if key not in experiment.record.set_sampler_keys}
    checked = dataclasses.asdict(apply_options(experiment.sampler, chosen, "sampler."))
    last_step = experiment.record.settings.train.steps

    def finish() -> None:
        check_held()
        if chosen:
            orbax_store.write_sampler(workdir, last_step, {key: checked[key] for key in chosen})
        run.finish(workdir)

    processes.on_first(finish)


def _log_terms(terms: Mapping[str, float]) -> None:
    active = [f"{weight:g} × {name}" for name, weight in terms.items() if weight]
    if active:
        log.info(f"The loss is {' + '.join(active)}.")


def _on_host(batch: Any) -> Any:
    """An objective's own programs may have left some of its arrays sharded."""
    return jax.tree.map(lambda leaf: processes.to_host(leaf) if isinstance(leaf, jax.Array) else leaf, batch)


def _reply_tokens(batch: Any) -> int:
    nodes = jax.tree.leaves(batch, is_leaf=lambda node: isinstance(node, Batch))
    return sum(int(node.lengths.sum()) for node in nodes if isinstance(node, Batch))


def _as_json(state: dict[str, Any]) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(state))
    except TypeError as error:
        raise UsageError(f"An objective's state holds only JSON values ({brief(error)}). Use tolist().") from error


def _in_any_process(flag: threading.Event) -> bool:
    """A signal may reach only some."""
    return bool(processes.gather(np.array(flag.is_set())).any())
