"""What a study knows of each point. No JAX, so that figures can be drawn anywhere."""

import dataclasses
from typing import Any

from diffusiongemma_jax.studies.points import Point


@dataclasses.dataclass(frozen=True)
class Measurement:
    """A model's scores on some problems. All is empty in a study that only trains."""

    scores: dict[str, Any] = dataclasses.field(default_factory=dict)
    metric: str = ""  # the score that measures quality; empty if there is none
    each: list[float] = dataclasses.field(default_factory=list)  # one value a problem, whose mean is that score
    problems: str = ""  # a hash of them, as this model met them
    budget: int | None = None  # max_steps; None in AR mode
    steps: dict[str, int] = dataclasses.field(default_factory=dict)  # how many canvases took each number
    replay: dict[str, Any] | None = None
    is_hybrid: bool = False
    weights: str = ""  # their fingerprint; a run that is trained again keeps its name
    inputs: dict[str, Any] = dataclasses.field(default_factory=dict)  # the files that the user's components read
    hardware: str = ""  # on which it was timed


@dataclasses.dataclass(frozen=True)
class Problems:
    """What a point is scored on, whatever its model."""

    id: str = ""  # Points that agree on it can be compared.
    task: str = ""  # with its arguments
    split: str = ""  # or the file


@dataclasses.dataclass(frozen=True)
class Training:
    """What the run of a point's model logged."""

    step: int
    values: dict[str, float]  # at that step, named `heldout_…` and `train_…`
    curves: dict[str, list[list[float]]]  # some of them, as steps and values
    heldout: dict[str, Any]  # the config keys that give its held-out scores their meaning
    schedule: str = ""  # with its arguments
    alphas: list[float] = dataclasses.field(default_factory=list)  # at even times from 0 to 1
    hardware: str = ""


@dataclasses.dataclass(frozen=True)
class Result:
    """With neither a measurement nor an error, the point is yet to be run, or another process is at work on it."""

    point: Point
    id: str = ""
    measurement: Measurement | None = None
    error: str = ""
    problems: Problems = Problems()
    checkpoint: str = ""  # the model's, with its step
    training: Training | None = None  # None if the model is not a run

    @property
    def status(self) -> str:
        return "done" if self.measurement else "failed" if self.error else "pending"

    @property
    def values(self) -> dict[str, float]:
        """Every number that can be a study's measure."""
        scores = self.measurement.scores if self.measurement else {}
        logged = self.training.values if self.training else {}
        return {name: value for name, value in (scores | logged).items() if isinstance(value, int | float)}
