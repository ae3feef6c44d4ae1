"""Refuses a study whose points would be compared on different problems, or on different held-out data."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.settings import EvalSettings
from diffusiongemma_jax.studies.results import Problems

_OF_THE_MODEL = ("batch_size", "dtype", "quantize")


def problem_keys(settings: EvalSettings) -> dict[str, Any]:
    """The keys under `eval` that say what the problems are, and how they are judged."""
    return {key: value for key, value in dataclasses.asdict(settings).items() if key not in _OF_THE_MODEL}


def refuse_unlike_problems(by_point: Mapping[str, Problems]) -> None:
    """For points with the same `problem_keys`, which differ only if each is left to its own run's task."""
    (first, usual), *others = by_point.items()
    for name, problems in others:
        if problems.id != usual.id:
            raise UsageError(
                f"{first} would be scored on {usual.task or 'nothing'}, and {name} on {problems.task or 'nothing'}. "
                "Give them the same problems, with eval.task and eval.task_args, or with eval.data."
            )


def refuse_unlike_heldout(measure: str, by_point: Mapping[str, Mapping[str, Any]]) -> None:
    """`by_point` has each one's `heldout_keys`. Only a loss depends on the noise."""
    first, usual = next(iter(by_point.items()), ("", {}))
    for name, keys in by_point.items():
        for key in keys:
            if keys[key] != usual[key] and (key.startswith("data.") or "loss" in measure):
                raise UsageError(
                    f"{first} and {name} differ in {key}, so their {measure} cannot be compared. "
                    "Choose another measure, such as a score on problems that they share."
                )
