"""One call of a reward, whatever it does: the result is finite scores, or the reason that there are none."""

import contextlib
import inspect
import json
import math
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple, TypeVar

from diffusiongemma_jax.core import registry
from diffusiongemma_jax.core.errors import UsageError, brief
from diffusiongemma_jax.data.tables import column_name
from diffusiongemma_jax.rewards.built_in import TaskReward
from diffusiongemma_jax.tasks import LiveCodeBench

Reward = Callable[..., Any]
Outcome = list[float] | str

_Function = TypeVar("_Function", bound=Reward)


class RewardError(UsageError):
    """A reward raised, hung or gave no number. The weights are still good, and are saved."""


class Case(NamedTuple):
    problem: str  # the JSON of [prompt, record], so that each call gets copies of its own
    reply: str


def batched(function: _Function) -> _Function:
    """Marks a reward that takes a step's prompts, replies and records as three lists, and returns their scores."""
    function.is_batched = True  # type: ignore[attr-defined]
    return function


def is_batched(function: Reward) -> bool:
    return getattr(function, "is_batched", False)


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


def call(function: Reward, cases: Sequence[Case]) -> Outcome:
    problems = [json.loads(case.problem) for case in cases]
    columns = [one for one, _ in problems], [case.reply for case in cases], [_Record(one) for _, one in problems]
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Standard output may be promised to JSON.
            scores = function(*columns) if is_batched(function) else list(map(function, *columns))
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
    return f"did not return within {seconds:g} s (reward.timeout)"


class _Overran(BaseException):
    """Not an `Exception`, which a reward might catch."""


def can_interrupt() -> bool:
    return hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()


def call_within(seconds: float, function: Reward, cases: Sequence[Case]) -> Outcome:
    """In this process, by an alarm. That cannot interrupt compiled code that never looks for signals."""
    try:
        with _alarm(seconds) as rung:
            outcome = call(function, cases)
        return overran(seconds) if rung else outcome  # A bare `except` may have turned the alarm into a score.
    except _Overran:
        return overran(seconds)


@contextlib.contextmanager
def _alarm(seconds: float) -> Iterator[list[int]]:
    rung: list[int] = []

    def ring(number: int, frame: Any) -> None:
        rung.append(number)
        raise _Overran

    usual = signal.signal(signal.SIGALRM, ring)
    earlier = signal.setitimer(signal.ITIMER_REAL, seconds, 0.1)  # It rings again, for a bare `except`.
    try:
        yield rung
    finally:
        signal.setitimer(signal.ITIMER_REAL, *earlier)
        signal.signal(signal.SIGALRM, usual or signal.SIG_DFL)
