"""A benchmark of problems: where they come from, and who says whether a reply is right."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from diffusiongemma_jax.core import registry
from diffusiongemma_jax.core.errors import UsageError, brief
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.core.settings import DataSettings, EvalSettings
from diffusiongemma_jax.data.columns import Columns
from diffusiongemma_jax.data.encoding import without_thought
from diffusiongemma_jax.data.images import by_content
from diffusiongemma_jax.data.notes import Notes
from diffusiongemma_jax.data.prompts import for_rewards
from diffusiongemma_jax.data.reader import Reader
from diffusiongemma_jax.data.tables import column_name
from diffusiongemma_jax.data.trained_on import trained_on
from diffusiongemma_jax.evaluation import scores
from diffusiongemma_jax.evaluation.verifier import Verifier
from diffusiongemma_jax.lm import LanguageModel
from diffusiongemma_jax.rewards import calls
from diffusiongemma_jax.sampling.model_info import ModelInfo
from diffusiongemma_jax.sampling.outputs import Output, Timing
from diffusiongemma_jax.tasks import GeneratedTask, LiveCodeBench, Problem, Task
from diffusiongemma_jax.tasks.task import heldout_problems
from diffusiongemma_jax.text.messages import for_display
from diffusiongemma_jax.text.prompts import encode_prompts

GENERATED_PROBLEMS = 512
_VERIFIED_TOKENS = 1024  # for a verifier with no task to say how long a reply may be
_THINKING_SWITCH = 16  # tokens that --think may add to a prompt


class Evaluation(NamedTuple):
    scores: dict[str, Any]
    replies: list[dict[str, Any]]
    metric: str  # the score that measures quality; empty if there is none
    each: list[float]  # one value a problem, whose mean is that score


class Question(NamedTuple):
    place: str
    problem: Problem
    difficulty: float | str | None
    columns: dict[str, Any]  # kept only for a verifier
    as_asked: Any  # see `Record`


@dataclass(frozen=True)
class ProblemBenchmark:
    task_name: str
    task: Task | None
    cases: Sequence[Question]
    samples: int
    verifier: Verifier | None
    sampler_defaults: dict[str, Any] = field(default_factory=dict)
    trained_on: int | None = None  # how many of the cases the model's run was trained on, if that is known

    @property
    def prompts(self) -> list[Any]:
        return [case.problem.prompt for case in self.cases]

    @property
    def requests(self) -> list[Any]:
        """Every problem's first sample, then every second one, and so on."""
        return self.prompts * self.samples

    def for_model(self, model: ModelInfo) -> "ProblemBenchmark":
        known = trained_on(model.source)
        questions = [case.as_asked for case in self.cases]
        count = known.count(questions, [case.problem for case in self.cases]) if known else None
        cases = [case._replace(problem=without_thought(case.problem, model.tokenizer)) for case in self.cases]
        return replace(self, cases=cases, sampler_defaults=self._room_to_reason(model), trained_on=count)

    def _room_to_reason(self, model: ModelInfo) -> dict[str, int]:
        """The task's own `max_new_tokens`, as far as the context allows, unless the run chose one for this task."""
        wanted = getattr(self.task, "max_new_tokens", 0) if self.task else _VERIFIED_TOKENS
        usual = model.sampler.max_new_tokens
        is_own_task = model.source and model.source.is_run and model.source.data.task == self.task_name
        if wanted <= usual or (is_own_task and usual != SamplerSettings.max_new_tokens):
            return {}
        encoded = encode_prompts(self.prompts, model.tokenizer, model.config, 1, model.vision)
        room = model.config.max_context - max(len(prompt.tokens) for prompt in encoded) - _THINKING_SWITCH
        return {"max_new_tokens": max(usual, min(wanted, room))}

    def identity(self) -> Any:
        """All that the scores depend on, besides the model and the sampler."""
        verifier, threshold = (self.verifier.name, self.verifier.threshold) if self.verifier else ("", None)
        sources = registry.source_fingerprints([("task", self.task_name), ("reward", verifier)])
        arguments = self.task and asdict(self.task)  # type: ignore[call-overload]
        cases = [((by_content(one.prompt), one.answer), *rest) for _, one, *rest, _ in self.cases]
        return [self.task_name, arguments, verifier, threshold, sources, self.samples, cases, self.trained_on]

    def line(self, index: int, output: Output, is_correct: bool | None = None) -> dict[str, Any]:
        """The reply to `requests[index]`, as `--replies` saves it."""
        sample, number = divmod(index, len(self.cases))
        case = self.cases[number]
        return {
            "problem": number,
            "sample": sample,
            "prompt": for_display(case.problem.prompt),
            "answer": case.problem.answer,
            "difficulty": case.difficulty,
            "correct": is_correct,
            **asdict(output),
        }

    def run(self, lm: LanguageModel, **options: Any) -> Evaluation:
        return self.score(lm, *lm.generate_timed(self.requests, **options))

    def score(self, lm: LanguageModel, outputs: Sequence[Output], timing: Timing, **options: Any) -> Evaluation:
        cases = [*self.cases] * self.samples
        size = lm.config.canvas_length
        texts = [output.text for output in outputs]
        graded = {}
        if self.verifier:
            asked = [
                calls.Attempt(for_rewards(case.problem, case.columns), text)
                for case, text in zip(cases, texts, strict=True)
            ]
            rewards = self.verifier.scores(asked, [case.place for case in cases])
            graded = {"mean_score": float(np.mean(rewards))} if set(rewards) - {0, 1} else {}
            verdicts: list[bool] | None = self.verifier.verdicts(rewards)
        else:
            verdicts = None if isinstance(self.task, LiveCodeBench) else self._judge(cases, texts)
        table = None if verdicts is None else np.reshape(verdicts, (self.samples, -1))
        found = {
            "n": len(self.cases),
            **({"accuracy": None, "accuracy_ci95": None} if table is None else scores.quality(table)),
            **graded,
            **({} if self.trained_on is None else {"trained_on": self.trained_on}),
            **scores.speed(outputs, timing, size, self.samples),
            "by_difficulty": scores.by_difficulty([case.difficulty for case in self.cases], outputs, table, size),
        }
        replies = [
            self.line(index, output, verdicts[index] if verdicts else None) for index, output in enumerate(outputs)
        ]
        return Evaluation(found, replies, *(("", []) if table is None else ("accuracy", table.mean(0).tolist())))

    def _judge(self, cases: Sequence[Question], replies: Sequence[str]) -> list[bool]:
        assert self.task is not None
        verdicts = []
        for case, reply in zip(cases, replies, strict=True):
            try:
                verdicts.append(bool(self.task.is_correct(case.problem, reply)))
            except Exception as error:  # A user's own may raise anything.
                reason = f"{type(error).__name__}: {brief(error)}"
                raise UsageError(f"{case.place}: the task raised {reason}, on the reply {reply!r:.80}.") from error
        return verdicts


def open_problems(settings: EvalSettings, training: DataSettings, task: Task | None = None) -> ProblemBenchmark:
    """A `task` object takes the place of the one that `settings` name."""
    if task is None:
        name, task = task_of(settings, training)
    elif settings.task_args or settings.verifier:
        raise UsageError("task_args and verifier do not apply to a task that is given as an object. Register it.")
    elif isinstance(task, type) or not hasattr(task, "is_correct"):
        raise UsageError(f"task takes a name, or an object with read and is_correct, not {task!r}.")
    else:
        name = type(task).__name__
    verifier = None
    if settings.verifier:
        reward = calls.checked_reward(settings.verifier, name, asdict(task) if task else None)  # type: ignore[call-overload]
        verifier = Verifier(settings.verifier, reward, settings.verifier_threshold)
    elif settings.verifier_threshold is not None:
        raise UsageError("--verifier_threshold applies only with --verifier.")
    cases = _read(settings, task) if settings.data else _generate(settings, task)
    if isinstance(task, LiveCodeBench) and len({case.problem.answer for case in cases}) < len(cases):
        raise UsageError(f"{settings.data} has a question_id twice. Remove the repeats.")
    return ProblemBenchmark(name, task, cases, settings.samples, verifier)


def task_of(settings: EvalSettings, training: DataSettings) -> tuple[str, Task | None]:
    """The one that `settings` name, or else the run's own. A verifier on a file needs none."""
    name = settings.task or training.task
    arguments = settings.task_args
    if settings.verifier and settings.data and not (settings.task or arguments):
        return "", None
    if not name:
        raise UsageError(f"This checkpoint has no task of its own. Give --task: {', '.join(registry.names('task'))}.")
    if arguments and settings.data and name.startswith("sudoku"):
        raise UsageError("--task_args shapes generated puzzles, so it does not apply with --data.")
    # A run's own task also answers to the name of its family, as `sudoku4` does to `sudoku`.
    if training.task in registry.names("task") and issubclass(
        registry.lookup("task", training.task), registry.lookup("task", name)
    ):
        return training.task, registry.build("task", training.task, training.task_args | arguments, "task_args")
    return name, registry.build("task", name, arguments, "task_args")


def _read(settings: EvalSettings, task: Task | None) -> list[Question]:
    if settings.split != "test":
        raise UsageError("--split chooses among generated problems, so it does not apply with --data.")
    level = column_name(settings.difficulty_column)
    columns = Columns.of(settings)
    columns = replace(columns, prompt=columns.prompt or getattr(task, "prompt_column", ""))
    reader = Reader("eval", columns, settings.encoding, task, keep_rows=bool(settings.verifier or level))
    cases = []
    notes = Notes()
    for record in reader.records(settings.data, notes):
        row = record.row or {}
        if level and level not in row:
            raise UsageError(f"{record.place} has no column {settings.difficulty_column}.")
        difficulty = _as_level(row[level]) if level else _difficulty(task, record.problem)
        kept = row if settings.verifier else {}
        cases.append(Question(record.place, record.problem, difficulty, kept, record.as_asked))
    notes.report(settings.data)
    if not cases:
        raise UsageError(f"{settings.data} holds no problems.")
    return cases[: settings.limit]


def _generate(settings: EvalSettings, task: Task | None) -> list[Question]:
    if Columns.of(settings) != Columns() or settings.difficulty_column or settings.encoding:
        raise UsageError("--encoding and the flags that name a column apply only to --data=FILE.")
    if not isinstance(task, GeneratedTask):
        raise UsageError("This task generates no problems. Give them with --data=FILE.")
    problems = heldout_problems(task, settings.split, settings.limit or GENERATED_PROBLEMS)
    numbered = enumerate(problems, 1)
    return [Question(f"problem {number}", one, _difficulty(task, one), {}, one.prompt) for number, one in numbered]


def _difficulty(task: Any, problem: Problem) -> float | str | None:
    return _as_level(task.difficulty(problem)) if hasattr(task, "difficulty") else None


def _as_level(value: Any) -> float | str | None:
    """A table's `3` and JSON's are the same level."""
    if isinstance(value, int | float) and value == value:
        return value
    text = "" if value is None else str(value).strip()
    return int(text) if text.isdecimal() and len(text) < 10 else text or None
