"""From the settings of an evaluation to its scores. `eval`, `sweep` and `dg.evaluate` all come through here."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.schema import parse
from diffusiongemma_jax.core.settings import DataSettings, EvalSettings
from diffusiongemma_jax.evaluation.problems import Problems, open_problems
from diffusiongemma_jax.evaluation.text import Text, open_text, read_text
from diffusiongemma_jax.lm import from_source
from diffusiongemma_jax.parallel.runtime import start_jax
from diffusiongemma_jax.store.sources import Source, open_source

Benchmark = Problems | Text


def open_benchmark(settings: EvalSettings, source: Source) -> Benchmark:
    """Reads and checks every problem. No weight is read."""
    if settings.task == "text":
        return open_text(settings, source)
    if settings.judge:
        raise UsageError("--judge applies only to the task text. For a checker of your own, use --verifier.")
    return open_problems(settings, source.data).for_model(source)


def check_benchmark(settings: EvalSettings, trained_on: DataSettings) -> None:
    """What can be refused before the model that is to be scored has been trained."""
    if settings.task == "text":
        read_text(settings)
    else:
        open_problems(settings, trained_on)


def evaluate(src: str | os.PathLike[str], *, mesh: Mapping[str, int] | None = None, **options: Any) -> dict[str, Any]:
    """What `eval --json` prints, with `replies`. `options` are that command's flags for problems and for sampling."""
    start_jax()
    names = [field.name for field in dataclasses.fields(EvalSettings) if field.name in options]
    own = {name: os.fspath(value) if isinstance(value := options.pop(name), os.PathLike) else value for name in names}
    settings, source = (
        parse(EvalSettings, own),
        open_source(src, options.pop("averaged", True), options.pop("base", None)),
    )
    benchmark, lm = open_benchmark(settings, source), from_source(source, settings.dtype, mesh, settings.quantize)
    found = benchmark.run(lm, **benchmark.sampler_defaults | options, batch_size=settings.batch_size)
    return found.scores | {"replies": found.replies}
