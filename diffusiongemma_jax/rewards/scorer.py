"""Scores a step's groups of replies with every reward, and decides what a failure does."""

import functools
import logging
import pickle
import queue
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import cloudpickle
import numpy as np

from diffusiongemma_jax.core import registry
from diffusiongemma_jax.core.errors import UsageError, brief
from diffusiongemma_jax.core.schema import check
from diffusiongemma_jax.core.settings import DataSettings, RewardSettings
from diffusiongemma_jax.core.workers import Worker, WorkerFailed
from diffusiongemma_jax.data.prompts import Prompt
from diffusiongemma_jax.rewards import calls
from diffusiongemma_jax.rewards.calls import Attempt, Outcome, Reward, RewardError, TaskReward

_MOST_WARNINGS = 5

log = logging.getLogger(__name__)


class Scores(NamedTuple):
    """The rewards of a step's replies. Each array is [prompts, group_size]. A dropped group scores 0."""

    total: np.ndarray  # the weighted sum
    by_name: dict[str, np.ndarray]  # each reward, before its weight
    counted: np.ndarray  # False in a group that was dropped because a reward failed


class Scorer:
    """The rewards under `reward.weights`, each called within its time limit. `data` names the run's task, if any."""

    def __init__(self, settings: RewardSettings, data: DataSettings | None = None) -> None:
        data = data or DataSettings()
        weights = {name: check(f"reward.weights.{name}", weight, float) for name, weight in settings.weights.items()}
        self.weights = {name: weight for name, weight in weights.items() if weight}
        self._settings = settings
        self._rewards = {name: calls.checked_reward(name, data.task, data.task_args) for name in self.weights}
        self._warnings = 0
        self._workers = _workers_for(self._rewards, settings.workers or int(not calls.can_interrupt()))
        self._idle = queue.SimpleQueue[Worker]()
        for worker in self._workers:
            self._idle.put(worker)

    def score(self, prompts: Sequence[Prompt], replies: Sequence[str]) -> Scores:
        """`replies` has the first prompt's group, then the second's, and so on."""
        group_size = len(replies) // len(prompts)
        cases = [Attempt(prompts[row // group_size].problem, reply) for row, reply in enumerate(replies)]
        scores = {name: np.zeros(len(cases)) for name in self.weights}
        counted = np.ones(len(prompts), bool)

        def is_wanted(rows: range) -> bool:
            """The rest of a dropped group is skipped, as each call might take the whole time limit."""
            return bool(counted[np.array(rows) // group_size].any())

        def score_rows(name: str, all_rows: range, per_call: int) -> None:
            batches = [all_rows[first : first + per_call] for first in range(0, len(all_rows), per_call)]
            for rows, outcome in self._outcomes(name, cases, batches, is_wanted):
                if not isinstance(outcome, str):
                    scores[name][rows] = outcome
                    continue
                counted_before = counted.sum()
                if len(rows) > 1:  # Smaller calls find the example that a batch failed on.
                    score_rows(name, rows, group_size if len(rows) > group_size else 1)
                    outcome += f" on {len(rows)} replies from here on, but not on fewer at a time"
                if counted.sum() == counted_before:
                    self._fail(name, outcome, prompts[rows[0] // group_size], replies[rows[0]])
                    counted[np.array(rows) // group_size] = False

        for name, reward in self._rewards.items():
            score_rows(name, range(len(cases)), len(cases) if calls.is_batched(reward) else 1)
        kept = np.repeat(counted[:, None], group_size, 1)
        by_name = {name: np.where(kept, values.reshape(kept.shape), 0) for name, values in scores.items()}
        total = sum((self.weights[name] * by_name[name] for name in by_name), np.zeros(kept.shape))
        return Scores(total, by_name, kept)

    def close(self) -> None:
        """Ends the worker processes, if there are any."""
        for worker in self._workers:
            worker.close()

    def _outcomes(
        self, name: str, cases: Sequence[Attempt], batches: Iterable[range], is_wanted: Callable[[range], bool]
    ) -> Iterator[tuple[range, Outcome]]:
        """One call for each of `batches` that is still wanted, in order."""

        def call(rows: range) -> tuple[range, Outcome]:
            return rows, self._call(name, cases[rows.start : rows.stop]) if is_wanted(rows) else "skipped"

        threads = ThreadPoolExecutor(len(self._workers) or 1)
        try:
            results = threads.map(call, batches) if self._workers else map(call, batches)
            yield from ((rows, outcome) for rows, outcome in results if is_wanted(rows))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _call(self, name: str, cases: Sequence[Attempt]) -> Outcome:
        seconds = self._settings.timeout
        if not self._workers:
            return calls.call_within(seconds, self._rewards[name], cases)
        worker = self._idle.get()
        try:
            return worker.call(name, cases, seconds=seconds)
        except TimeoutError:
            return calls.overran(seconds)
        except WorkerFailed as failure:
            if failure.exit_code is None:
                raise RewardError(f"The reward {name!r} was not called. {failure}") from failure
            return str(failure)
        finally:
            self._idle.put(worker)

    def _fail(self, name: str, reason: str, prompt: Prompt, reply: str) -> None:
        message = (
            f"{prompt.place}: the reward {name!r} {reason.rstrip('.')}. "
            f"The prompt was {_short(prompt.text)}, and the reply {_short(reply)}."
        )
        if self._settings.on_error == "stop":
            raise RewardError(
                f"{message} Resume with --config.reward.on_error=drop to skip such groups, or mend it for a new run."
            )
        message += " What it failed on is dropped, and counted in dropped_groups."
        self._warnings += 1
        if self._warnings <= _MOST_WARNINGS:
            log.warning(message + (" Later failures will not be shown." if self._warnings == _MOST_WARNINGS else ""))


def _workers_for(rewards: Mapping[str, Reward], count: int) -> list[Worker]:
    if not rewards or not count:
        return []
    files = registry.user_files(one.task if isinstance(one, TaskReward) else one for one in rewards.values())
    try:
        setup = functools.partial(_load_rewards, files, cloudpickle.dumps(rewards))
    except (pickle.PicklingError, TypeError) as error:
        raise UsageError(
            f"The rewards cannot be sent to a worker ({brief(error)}). Define them at the top level of a file."
        ) from error
    return [Worker(setup) for _ in range(count)]


def _load_rewards(files: Sequence[registry.UserFile], pickled: bytes) -> Callable[[str, Sequence[Attempt]], Outcome]:
    """In a worker. It runs the user's files as the parent did, so what they load is never pickled."""
    for file in files:
        module = registry.run_user_file(file.path, file.source)
        if file.config_arguments is not None:
            module.get_config(*file.config_arguments)
    rewards = pickle.loads(pickled)  # From our own parent, and never from a file.
    return lambda name, cases: calls.call(rewards[name], cases)


def _short(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 120 else f"{text[:70]}…{text[-40:]}"
