"""Scores one model at one point of a study, and says what the scores depend on."""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from diffusiongemma_jax.checkpoints.stored import Source
from diffusiongemma_jax.core import registry
from diffusiongemma_jax.core.files import run_path
from diffusiongemma_jax.core.identity import package_fingerprint
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.core.schema import flatten
from diffusiongemma_jax.core.settings import DataSettings, Settings, StudySettings
from diffusiongemma_jax.evaluation.benchmarks import Benchmark, open_benchmark
from diffusiongemma_jax.evaluation.problems import ProblemBenchmark, task_of
from diffusiongemma_jax.lm import LanguageModel, from_source, prepare
from diffusiongemma_jax.model import ModelConfig
from diffusiongemma_jax.parallel.capacity import describe_devices
from diffusiongemma_jax.parallel.runtime import resolve_dtype
from diffusiongemma_jax.sampling.generation import bucket
from diffusiongemma_jax.sampling.options import apply_options, build_sampler, components_of, refuse_idle_options
from diffusiongemma_jax.studies.folder import digest
from diffusiongemma_jax.studies.logged import read_training
from diffusiongemma_jax.studies.points import Point
from diffusiongemma_jax.studies.problem_sets import problem_keys
from diffusiongemma_jax.studies.results import Measurement, Problems, Training
from diffusiongemma_jax.tasks import Sudoku
from diffusiongemma_jax.text.messages import as_messages, text_of

NO_TASK = "none"


class Scoring(NamedTuple):
    id: str
    settings: StudySettings
    sampler: SamplerSettings
    benchmark: Benchmark
    problems: str

    @property
    def components(self) -> list[tuple[str, str]]:
        """The kind and name of each that runs for this point."""
        components = components_of(self.sampler)
        if isinstance(self.benchmark, ProblemBenchmark):
            components += [("task", self.benchmark.task_name), ("reward", self.settings.eval.verifier)]
        return components


def unusual(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Without the keys at their defaults, so that a key that a later release adds changes no identity."""
    return {key: value for key, value in flat.items() if digest(value) != _defaults().get(key)}


@functools.cache
def _defaults() -> dict[str, str]:
    usual = Settings(model=dataclasses.asdict(ModelConfig()), sampler=dataclasses.asdict(SamplerSettings()))
    return {key: digest(value) for key, value in flatten(dataclasses.asdict(usual)).items()}


def problems_of(settings: StudySettings, trained_on: DataSettings) -> Problems:
    """Empty if the point is only trained: because it asks for that, or has no task. No problem is read."""
    asked = settings.eval
    has_any = asked.task or asked.data or asked.verifier or trained_on.task or settings.checkpoint
    if asked.task == NO_TASK or not has_any:
        return Problems()
    name, task = ("text", None) if asked.task == "text" else task_of(asked, trained_on)
    arguments = dataclasses.asdict(task) if task else asked.task_args  # type: ignore[call-overload]
    # `sudoku4`, and `sudoku` of size 4, are one task.
    kind = type(task).is_correct.__qualname__ if task else name
    id = digest([kind, arguments, problem_keys(asked) | {"task": "", "task_args": {}}])
    words = ", ".join(f"{key}={value}" for key, value in arguments.items())
    described = (name or f"the verifier {asked.verifier}") + (f" ({words})" if words else "")
    return Problems(id, described, asked.data or f"the {asked.split} split")


def sampler_of(
    point: Point, given: dict[str, Any], usual: SamplerSettings, stop_tokens: tuple[int, ...], config: ModelConfig
) -> SamplerSettings:
    """A model's `usual` settings under those that are `given`, checked."""
    sampler = apply_options(usual, given, "sampler.")
    # Only the point's own: the study's may be meant for another mode or rule.
    own = {key.split(".")[1] for key in point.changes if key.startswith("sampler.")}
    refuse_idle_options(sampler, {name: getattr(sampler, name) for name in own}, config)
    build_sampler(sampler, stop_tokens, config)
    return sampler


class ScoredModel:
    """Its weights are read at the first point that needs them, and once."""

    def __init__(self, id: str, source: Source, name: str) -> None:
        self.id = id
        self.name = name
        self.data = source.data
        self._source = source
        self.weights = source.fingerprint()
        self._benchmarks: dict[str, tuple[Benchmark, str]] = {}
        self._loaded: dict[tuple[str, str | None], LanguageModel] = {}

    @functools.cached_property
    def training(self) -> Training | None:
        source = self._source
        return read_training(run_path(source.id), int(source.revision)) if source.is_run else None

    def scoring(self, point: Point, settings: StudySettings) -> Scoring:
        key = repr(settings.eval)
        if key not in self._benchmarks:
            benchmark = open_benchmark(settings.eval, self._source)
            self._benchmarks[key] = benchmark, digest(benchmark.identity())
        benchmark, problems = self._benchmarks[key]
        source = self._source
        given = benchmark.sampler_defaults | settings.sampler
        sampler = sampler_of(point, given, source.sampler, source.stop_tokens, source.config)
        options = unusual(flatten(dataclasses.asdict(sampler), "sampler."))
        code = registry.source_fingerprints(components_of(sampler))
        dtype = resolve_dtype(settings.eval.dtype, jax.default_backend()).name
        quantize = settings.eval.quantize or self._source.quantize
        speed = settings.eval.batch_size, _mesh(settings)
        identity = [package_fingerprint(), self.id, problems, options, code, point.seed, dtype, quantize, speed]
        return Scoring(digest(identity), settings, sampler, benchmark, problems)

    def measure(self, scoring: Scoring) -> tuple[Measurement, list[dict[str, Any]]]:
        """With the replies."""
        settings = scoring.settings
        form = settings.eval.dtype, settings.eval.quantize
        if form not in self._loaded:
            self._loaded.clear()
            self._loaded[form] = from_source(self._source, settings.eval.dtype, _mesh(settings), settings.eval.quantize)
        lm = dataclasses.replace(self._loaded[form], sampler_defaults=scoring.sampler)
        found = scoring.benchmark.run(lm, seed=settings.seed, batch_size=settings.eval.batch_size)
        sampler = build_sampler(scoring.sampler, lm.stop_tokens, lm.config)
        measurement = Measurement(
            scores=found.scores,
            metric=found.metric,
            each=found.each,
            problems=scoring.problems,
            budget=scoring.sampler.max_steps if sampler.denoises else None,
            steps=dict(Counter(str(count) for reply in found.replies for count in reply["steps"])),
            replay=_replay(lm, scoring, found.replies) if sampler.denoises else None,
            is_hybrid=sampler.denoises and sampler.matches_ar,
            weights=self.weights,
            hardware=describe_devices(lm.model.backend),
        )
        return measurement, found.replies


def _mesh(settings: StudySettings) -> dict[str, int]:
    """Training's `data=-1` would take devices that a batch of problems may not fill."""
    mesh = dataclasses.asdict(settings.mesh)
    return mesh | {"data": max(1, mesh["data"])}


def _replay(lm: LanguageModel, scoring: Scoring, replies: list[dict[str, Any]]) -> dict[str, Any]:
    """The first canvas of the first problem, with the draws that scored it."""
    generator, (prompt,) = prepare(lm, scoring.benchmark.prompts[:1], scoring.settings.seed, {})
    frames = generator.first_canvas_frames(prompt, min(scoring.settings.eval.batch_size, bucket(len(replies), 1)))
    text = replies[0]["prompt"]
    spell = functools.cache(lambda token: lm.tokenizer.spell([token]) if lm.tokenizer else f"{token} ")
    is_grid = isinstance(getattr(scoring.benchmark, "task", None), Sudoku) and len(prompt.tokens) >= len(text)
    return {
        "prompt": text_of(as_messages(text)[-1]["content"], "[image]"),
        "columns": math.isqrt(len(text)) if is_grid else 0,
        "frames": [[(spell(token), accepted) for token, accepted in zip(*frame, strict=True)] for frame in frames],
    }
