"""From the settings of an evaluation to its scores. `eval`, `sweep` and `dg.evaluate` all come through here."""

import dataclasses
import os
from typing import Any

from diffusiongemma_jax.checkpoints.sources import open_source
from diffusiongemma_jax.checkpoints.stored import Source
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.schema import parse
from diffusiongemma_jax.core.settings import DataSettings, EvalSettings
from diffusiongemma_jax.evaluation.problems import ProblemBenchmark, open_problems
from diffusiongemma_jax.evaluation.text import TextBenchmark, open_text, read_text
from diffusiongemma_jax.lm import LanguageModel, from_source
from diffusiongemma_jax.parallel.runtime import start_jax
from diffusiongemma_jax.sampling.model_info import ModelInfo
from diffusiongemma_jax.tasks import Task

Benchmark = ProblemBenchmark | TextBenchmark

_OF_LOADING = {"dtype", "quantize", "mesh", "averaged", "base"}


def open_benchmark(settings: EvalSettings, model: Source | LanguageModel, task: Task | None = None) -> Benchmark:
    """Reads and checks every problem. No weight is read."""
    info = model._info if isinstance(model, LanguageModel) else ModelInfo.of(model)
    if settings.task == "text":
        return open_text(settings, info)
    if settings.judge:
        raise UsageError("--judge applies only to the task text. For a checker of your own, use --verifier.")
    return open_problems(settings, info.source.data if info.source else DataSettings(), task).for_model(info)


def check_benchmark(settings: EvalSettings, trained_on: DataSettings) -> None:
    """What can be refused before the model that is to be scored has been trained."""
    if settings.task == "text":
        read_text(settings)
    else:
        open_problems(settings, trained_on)


def evaluate(src: str | os.PathLike[str] | LanguageModel, *, task: str | Task = "", **options: Any) -> dict[str, Any]:
    """What `eval --json` prints, with `replies`. `src` is whatever `load` takes, or a model in memory.

    `task` is a name or an object, and by default the run's own. `options` are the command's other flags, and the
    keywords of `load` and of `generate`, such as `sampler`.
    """
    start_jax()
    if isinstance(src, LanguageModel) and options.keys() & _OF_LOADING:
        raise UsageError(f"{min(options.keys() & _OF_LOADING)} does not apply to a model in memory. Give it to `load`.")
    own = {field.name: options.pop(field.name) for field in dataclasses.fields(EvalSettings) if field.name in options}
    own = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in own.items()}
    settings = parse(EvalSettings, own | {"task": task if isinstance(task, str) else ""})
    if isinstance(src, LanguageModel):
        model: Source | LanguageModel = src
    else:
        model = open_source(src, options.pop("averaged", True), options.pop("base", None))
    benchmark = open_benchmark(settings, model, None if isinstance(task, str) else task)
    if isinstance(model, Source):
        model = from_source(model, settings.dtype, options.pop("mesh", None), settings.quantize)
    found = benchmark.run(model, **benchmark.sampler_defaults | options, batch_size=settings.batch_size)
    return found.scores | {"replies": found.replies}
