"""Experiment trackers: the `Writer` protocol, and writers for Weights & Biases and MLflow."""

import importlib
import logging
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple, Protocol

from diffusiongemma_jax.core import registry
from diffusiongemma_jax.core.errors import UsageError, brief
from diffusiongemma_jax.core.schema import flatten

_PROJECT = "diffusiongemma"

log = logging.getLogger(__name__)


class RunInfo(NamedTuple):
    """The run that a `Writer` is about to hear of."""

    id: str  # the same at every launch of one run
    name: str
    config: dict[str, Any]  # resolved, as in `config.json`
    step: int  # that this launch starts from


class Writer(Protocol):
    """Gets a run's metrics, in the first process alone. Pass one to `dg.train`, or register it as a `writer`."""

    def open(self, run: RunInfo) -> None:
        """Called before the launch's first step. In a study, it is called again for each run."""

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        """A line of `metrics.jsonl`. Step 0 comes after step 1, and a resumed run repeats the steps that it lost."""

    def close(self, failed: bool) -> None:
        """Called at the end of the launch. It has `failed` if an error or an interruption ended it."""


@registry.register("writer", "wandb")
@dataclass
class WeightsAndBiases:
    """Weights & Biases, as its own `WANDB_*` variables set it up. It needs the `wandb` extra."""

    def __post_init__(self) -> None:
        self._wandb = _extra("wandb")

    def open(self, run: RunInfo) -> None:
        project = os.environ.get("WANDB_PROJECT", _PROJECT)
        self._run = self._wandb.init(project=project, id=run.id, name=run.name, resume="allow")
        self._run.config.update(run.config, allow_val_change=True)
        self._run.define_metric("*", step_metric="step")  # Its own step may never go back.

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({"step": step, **metrics})

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


@registry.register("writer", "mlflow")
@dataclass
class MLflow:
    """MLflow, at `MLFLOW_TRACKING_URI` or in its default store on the disk. It needs the `mlflow` extra."""

    def __post_init__(self) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # With a local store, nothing leaves the machine.
        self._mlflow = _extra("mlflow")

    def open(self, run: RunInfo) -> None:
        client = self._client = self._mlflow.MlflowClient()
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        experiment = client.get_experiment_by_name(name)
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(name)
        earlier = client.search_runs([experiment_id], f"tags.run_id = '{run.id}'")
        if earlier:  # A parameter cannot be changed, so they stay as they were at the first launch.
            self._id = earlier[0].info.run_id
            client.update_run(self._id, "RUNNING")
            return
        self._id = client.create_run(experiment_id, tags={"run_id": run.id}, run_name=run.name).info.run_id
        keys = flatten(run.config).items()
        client.log_batch(self._id, params=[self._mlflow.entities.Param(key, str(value)) for key, value in keys])

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        now = int(1000 * time.time())
        values = [self._mlflow.entities.Metric(key, value, now, step) for key, value in metrics.items()]
        self._client.log_batch(self._id, metrics=values)

    def close(self, failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")


def _extra(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UsageError(f"The writer {name} needs the `{name}` extra: pip install '.[{name}]'.") from error


def build_writers(given: Iterable[str | Writer]) -> list[Writer]:
    """Each by its registered name, or as it is."""
    if isinstance(given, str):
        raise UsageError(f"log_to is a list, such as [{given!r}].")
    writers = [registry.build("writer", one, {}, "log_to") if isinstance(one, str) else one for one in given]
    for writer in writers:
        if isinstance(writer, type) or not all(hasattr(writer, name) for name in ("open", "write", "close")):
            raise UsageError(f"log_to takes names, or objects with open, write and close, not {writer!r}.")
    return writers


class Trackers:
    """A launch's writers. One that cannot open stops the run. One that fails later only misses those lines."""

    def __init__(self, writers: Sequence[Writer]) -> None:
        self._waiting = writers
        self._open: list[Writer] = []
        self._failed: set[int] = set()

    def open(self, run: RunInfo) -> None:
        for writer in self._waiting:
            try:
                writer.open(run)
            except Exception as error:
                raise UsageError(f"The writer {type(writer).__name__} did not open: {brief(error, 300)}") from error
            self._open.append(writer)

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        self._call("write", step, metrics)

    def close(self, failed: bool) -> None:
        self._call("close", failed)

    def _call(self, method: str, *arguments: Any) -> None:
        for number, writer in enumerate(self._open):
            try:
                getattr(writer, method)(*arguments)
            except Exception as error:  # A server that is down must not cost the run.
                if number not in self._failed:
                    log.warning(f"{type(writer).__name__} failed ({brief(error)}). metrics.jsonl still has every line.")
                self._failed.add(number)
