"""A benchmark of problems: where they come from, and who says whether a reply is right."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from diffusiongemma_jax.core import registry
from diffusiongemma_jax.core.errors import UsageError, brief
from diffusiongemma_jax.core.settings import DataSettings, EvalSettings
from diffusiongemma_jax.data.images import by_content
from diffusiongemma_jax.data.prompts import for_rewards
from diffusiongemma_jax.data.records import Columns, stream_prompts
from diffusiongemma_jax.data.tables import column_name
from diffusiongemma_jax.evaluation import scores
from diffusiongemma_jax.hub.messages import for_display
from diffusiongemma_jax.lm import LanguageModel
from diffusiongemma_jax.rewards import calls
from diffusiongemma_jax.tasks import GeneratedTask, LiveCodeBench, Problem, Task
from diffusiongemma_jax.tasks.task import heldout_problems

GENERATED_PROBLEMS = 512
_VERIFIER_SECONDS = 60.0


class Evaluation(NamedTuple):
    scores: dict[str, Any]
    replies: list[dict[str, Any]]
    metric: str  # the score that measures quality; empty if there is none
    each: list[float]  # one value a problem, whose mean is that score


class Case(NamedTuple):
    place: str
    problem: Problem
    difficulty: float | str | None
    columns: dict[str, Any]  # kept only for a verifier


@dataclass(frozen=True)
class Problems:
    task_name: str
    task: Task | None
    cases: Sequence[Case]
    samples: int
    verifier: str

    @property
    def prompts(self) -> list[Any]:
        return [case.problem.prompt for case in self.cases]

    @property
    def sampler_defaults(self) -> dict[str, Any]:
        return {}

    def identity(self) -> Any:
        """All that the scores depend on, besides the model and the sampler."""
        sources = registry.source_fingerprints([("task", self.task_name), ("reward", self.verifier)])
        arguments = self.task and asdict(self.task)  # type: ignore[call-overload]
        cases = [((by_content(one.prompt), one.answer), *rest) for _, one, *rest in self.cases]
        return [self.task_name, arguments, self.verifier, sources, self.samples, cases]

    def run(self, lm: LanguageModel, **options: Any) -> Evaluation:
        outputs, timing = lm.generate_timed(self.prompts * self.samples, **options)
        cases, size = [*self.cases] * self.samples, lm.config.canvas_length
        is_judged = self.verifier or not isinstance(self.task, LiveCodeBench)
        verdicts = self._judge(cases, [output.text for output in outputs]) if is_judged else None
        table = None if verdicts is None else np.reshape(verdicts, (self.samples, -1))
        found = {
            "n": len(self.cases),
            **({"accuracy": None, "accuracy_ci95": None} if table is None else scores.quality(table)),
            **scores.speed(outputs, timing, size, self.samples),
            "by_difficulty": scores.by_difficulty([case.difficulty for case in self.cases], outputs, table, size),
        }
        replies = [
            {
                "problem": index % len(self.cases),
                "sample": index // len(self.cases),
                **case.problem._replace(prompt=for_display(case.problem.prompt))._asdict(),
                "difficulty": case.difficulty,
                "correct": verdicts and verdicts[index],
                **asdict(output),
            }
            for index, (case, output) in enumerate(zip(cases, outputs, strict=True))
        ]
        return Evaluation(found, replies, *(("", []) if table is None else ("accuracy", table.mean(0).tolist())))

    def _judge(self, cases: Sequence[Case], replies: Sequence[str]) -> list[bool]:
        if self.verifier:
            return _verify(self.verifier, cases, replies)
        assert self.task is not None
        verdicts = []
        for case, reply in zip(cases, replies, strict=True):
            try:
                verdicts.append(bool(self.task.is_correct(case.problem, reply)))
            except Exception as error:  # A user's own may raise anything.
                reason = f"{type(error).__name__}: {brief(error)}"
                raise UsageError(f"{case.place}: the task raised {reason}, on the reply {reply!r:.80}.") from error
        return verdicts


def open_problems(settings: EvalSettings, trained_on: DataSettings) -> Problems:
    if settings.verifier:
        calls.checked_reward(settings.verifier)
    name, task = _task(settings, trained_on)
    cases = _read(settings, task) if settings.data else _generate(settings, task)
    if isinstance(task, LiveCodeBench) and len({case.problem.answer for case in cases}) < len(cases):
        raise UsageError(f"{settings.data} has a question_id twice. Remove the repeats.")
    return Problems(name, task, cases, settings.samples, settings.verifier)


def _task(settings: EvalSettings, trained_on: DataSettings) -> tuple[str, Task | None]:
    name, arguments = settings.task, settings.task_args
    if settings.verifier and settings.data and not (name or arguments):
        return "", None
    if not (name := name or trained_on.task):
        raise UsageError(f"This checkpoint has no task of its own. Give --task: {', '.join(registry.names('task'))}.")
    if arguments and settings.data and name.startswith("sudoku"):
        raise UsageError("--task_args shapes generated puzzles, so it does not apply with --data.")
    # A run's own task also answers to the name of its family, as `sudoku4` does to `sudoku`.
    if trained_on.task in registry.names("task") and issubclass(
        registry.lookup("task", trained_on.task), registry.lookup("task", name)
    ):
        name, arguments = trained_on.task, trained_on.task_args | arguments
    return name, registry.build("task", name, arguments, "task_args")


def _read(settings: EvalSettings, task: Task | None) -> list[Case]:
    if settings.split != "test":
        raise UsageError("--split chooses among generated problems, so it does not apply with --data.")
    level = column_name(settings.difficulty_column)
    needs_rows = bool(settings.verifier or level or hasattr(task, "read_row"))
    prompt_column, cases = settings.prompt_column or getattr(task, "prompt_column", ""), []
    columns = Columns(prompt_column, settings.response_column, keep_rows=needs_rows, image=settings.image_column)
    for record in stream_prompts(settings.data, columns):
        problem, row = record.problem(task), record.row or {}
        if level and level not in row:
            raise UsageError(f"{record.place} has no column {settings.difficulty_column}.")
        difficulty = _as_level(row[level]) if level else _difficulty(task, problem)
        cases.append(Case(record.place, problem, difficulty, row if settings.verifier else {}))
    if not cases:
        raise UsageError(f"{settings.data} holds no problems.")
    return cases[: settings.limit]


def _generate(settings: EvalSettings, task: Task | None) -> list[Case]:
    if settings.prompt_column or settings.response_column or settings.difficulty_column or settings.image_column:
        raise UsageError("--prompt_column and the other flags that name a column apply only to --data=FILE.")
    if not isinstance(task, GeneratedTask):
        raise UsageError("This task generates no problems. Give them with --data=FILE.")
    problems = heldout_problems(task, settings.split, settings.limit or GENERATED_PROBLEMS)
    return [Case(f"problem {number}", one, _difficulty(task, one), {}) for number, one in enumerate(problems, 1)]


def _difficulty(task: Any, problem: Problem) -> float | str | None:
    return _as_level(task.difficulty(problem)) if hasattr(task, "difficulty") else None


def _as_level(value: Any) -> float | str | None:
    """A table's `3` and JSON's are the same level."""
    if isinstance(value, int | float) and value == value:
        return value
    text = "" if value is None else str(value).strip()
    return int(text) if text.isdecimal() and len(text) < 10 else text or None


def _verify(name: str, cases: Sequence[Case], replies: Sequence[str]) -> list[bool]:
    """A reply is right if the reward `name` gives it more than 0."""
    verifier = registry.lookup("reward", name)
    asked = [
        calls.Case(for_rewards(case.problem, case.columns), reply) for case, reply in zip(cases, replies, strict=True)
    ]
    width, verdicts = len(asked) if calls.is_batched(verifier) else 1, []
    for first in range(0, len(asked), width):
        part = asked[first : first + width]
        seconds = _VERIFIER_SECONDS * width
        outcome = calls.call_within(seconds, verifier, part) if calls.can_interrupt() else calls.call(verifier, part)
        if isinstance(outcome, str):
            where = "" if width > 1 else f" on {cases[first].place}, whose reply was {replies[first]!r:.80}"
            raise UsageError(f"The verifier {name!r} {outcome.removesuffix(' (reward.timeout)').rstrip('.')}{where}.")
        verdicts += [score > 0 for score in outcome]
    return verdicts
