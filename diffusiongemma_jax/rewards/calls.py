"""One call of a reward, whatever it does: the result is finite scores, or the reason that there are none."""

import contextlib
import inspect
import json
import math
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from diffusiongemma_jax.core import registry
from diffusiongemma_jax.core.errors import UsageError, brief
from diffusiongemma_jax.data.tables import column_name
from diffusiongemma_jax.tasks import Gsm8k, LiveCodeBench, Math, MultipleChoice, Problem, Task
from diffusiongemma_jax.tasks.multiple_choice import check_choices_are_shown

Reward = Callable[..., Any]
Outcome = list[float] | str  # the scores, or why there are none

_Function = TypeVar("_Function", bound=Reward)
# Their `read` only checks a problem and words its prompt, which a reply has already answered.
_JUDGED_BY_THE_ANSWER = (Gsm8k, Math, MultipleChoice)


class RewardError(UsageError):
    """A reward raised, hung or gave no number. The weights are still good, and are saved."""


class Attempt(NamedTuple):
    """A reply to be scored."""

    problem: str  # the JSON of [prompt, record], so that each call gets copies of its own
    reply: str


def batched(function: _Function) -> _Function:
    """Marks a reward that takes a step's prompts, replies and records as three lists, and returns their scores."""
    function.is_batched = True  # type: ignore[attr-defined]
    return function


def is_batched(function: Reward) -> bool:
    """Whether `batched` has marked it."""
    return getattr(function, "is_batched", False)


@dataclass(frozen=True)
class TaskReward:
    """1 if `task` judges the reply right. `is_read` says that the prompt and the response have been through it."""

    task: Task
    is_read: bool = False

    def __call__(self, prompt: Any, reply: str, record: Mapping[str, Any]) -> float:
        response = record.get("response")
        problem = Problem(prompt, None if response is None else str(response))
        if not self.is_read and isinstance(self.task, MultipleChoice):
            turns = [prompt] if isinstance(prompt, str) else [turn["content"] for turn in prompt]
            check_choices_are_shown("\n".join(map(str, turns)), record)
        if not self.is_read and type(self.task) not in _JUDGED_BY_THE_ANSWER:
            if not isinstance(prompt, str):  # A task reads text, so it gets a conversation's last turn.
                problem = problem._replace(prompt=prompt[-1]["content"])
            if hasattr(self.task, "read_row"):
                problem = self.task.read_row(problem, record)
            problem = self.task.read(problem)
        return float(bool(self.task.is_correct(problem, reply)))


def checked_reward(name: str, task: str = "", task_args: Mapping[str, Any] | None = None) -> Reward:
    """The reward `name`, or else the judge of the task `name`.

    `task` and `task_args` are those that have read the problems, if any have.
    """
    if name not in registry.names("reward") and name in registry.names("task"):
        judge = registry.build("task", name, (task_args or {}) if name == task else {}, "task_args")
        if isinstance(judge, LiveCodeBench):
            raise UsageError("livecodebench cannot be a reward, as code is never run here. Write a reward of your own.")
        return TaskReward(judge, is_read=name == task)
    reward = registry.lookup("reward", name)
    try:
        inspect.signature(reward).bind("prompt", "reply", {})
    except TypeError as error:
        raise UsageError(f"The reward {name!r} must take (prompt, reply, record): {error}.") from error
    return reward


class _Record(dict[str, Any]):
    """Finds a column by any spelling that the readers take for the same name."""

    def __missing__(self, name: str) -> Any:
        if not isinstance(name, str) or name == column_name(name) or name not in self:
            raise KeyError(name)
        return self[column_name(name)]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or (isinstance(name, str) and super().__contains__(column_name(name)))

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


def call(function: Reward, cases: Sequence[Attempt]) -> Outcome:
    """With no time limit."""
    problems = [json.loads(case.problem) for case in cases]
    prompts = [prompt for prompt, _ in problems]
    records = [_Record(record) for _, record in problems]
    arguments = prompts, [case.reply for case in cases], records
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Standard output may be promised to JSON.
            scores = function(*arguments) if is_batched(function) else list(map(function, *arguments))
            if isinstance(scores, Mapping | Set) or not hasattr(scores, "__len__") or len(scores) != len(cases):
                return f"returned {scores!r:.60}, and not a score for each of its {len(cases)} replies"
            for score in scores:
                if not _is_score(score):
                    return f"returned {score!r:.60}, and not a finite number"
            return [float(score) for score in scores]
    except (Exception, SystemExit) as error:
        if isinstance(function, TaskReward):
            function = function.task.is_correct
        own = getattr(getattr(function, "__code__", None), "co_filename", None)
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == own]
        is_built_in = getattr(function, "__module__", "").startswith("diffusiongemma_jax.")
        place = f" at {own}, line {frames[-1].lineno}" if frames and not is_built_in else ""
        return f"raised {type(error).__name__}{place}: {brief(error)}"


def _is_score(score: Any) -> bool:
    """Training squares it in float32."""
    try:
        return math.isfinite(score) and abs(score) < 1e15
    except (TypeError, OverflowError):
        return False


def overran(seconds: float) -> str:
    """The outcome of a call that passed its time limit."""
    return f"did not return within {seconds:g} s (reward.timeout)"


class _Overran(BaseException):
    """Not an `Exception`, which a reward might catch."""


def can_interrupt() -> bool:
    """Whether `call_within` works here."""
    return hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()


def call_within(seconds: float, function: Reward, cases: Sequence[Attempt]) -> Outcome:
    """`call` under an alarm, so that a reward may use what this process holds, such as a judging model on the GPU."""
    has_rung = False

    def ring(number: int, frame: Any) -> None:
        nonlocal has_rung
        has_rung = True  # A bare `except` may turn the exception into a score.
        raise _Overran

    usual_handler = signal.signal(signal.SIGALRM, ring)
    usual_timer = signal.setitimer(signal.ITIMER_REAL, seconds, 0.1)  # It rings again, for a bare `except`.
    with contextlib.suppress(_Overran):
        try:
            outcome = call(function, cases)
        finally:
            signal.setitimer(signal.ITIMER_REAL, *usual_timer)
            signal.signal(signal.SIGALRM, usual_handler or signal.SIG_DFL)
    return overran(seconds) if has_rung else outcome
