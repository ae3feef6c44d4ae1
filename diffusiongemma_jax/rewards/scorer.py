"""Scores a step's groups of replies with every reward, and decides what a failure does."""

import logging
import queue
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from diffusiongemma_jax.core.schema import check
from diffusiongemma_jax.core.settings import DataSettings, RewardSettings
from diffusiongemma_jax.data.prompts import Prompt
from diffusiongemma_jax.rewards.calls import (
    Case,
    Outcome,
    RewardError,
    call_within,
    can_interrupt,
    checked_reward,
    is_batched,
)
from diffusiongemma_jax.rewards.worker import Worker, pack

_MOST_WARNINGS = 5

log = logging.getLogger(__name__)


class Scores(NamedTuple):
    """Each array is [prompts, group_size]. A dropped group scores 0."""

    total: np.ndarray
    by_name: dict[str, np.ndarray]
    counted: np.ndarray


class _Job(NamedTuple):
    name: str
    rows: range


class Scorer:
    def __init__(self, settings: RewardSettings, data: DataSettings | None = None) -> None:
        """`data` names the task that has read the prompts, if one has."""
        data = data or DataSettings()
        weights = {name: check(f"reward.weights.{name}", weight, float) for name, weight in settings.weights.items()}
        self.weights = {name: weight for name, weight in weights.items() if weight}
        self._settings = settings
        self._rewards = {name: checked_reward(name, data.task, data.task_args) for name in self.weights}
        count = settings.workers or int(not can_interrupt())
        packed = pack(self._rewards) if count and self._rewards else ""
        self._workers = [Worker(packed) for _ in range(count) if packed]
        self._idle, self._warnings = queue.SimpleQueue[Worker](), 0
        for worker in self._workers:
            self._idle.put(worker)

    def score(self, prompts: Sequence[Prompt], replies: Sequence[str]) -> Scores:
        """`replies` has each prompt's group in turn."""
        size = len(replies) // len(prompts)
        cases = [Case(prompts[row // size].problem, reply) for row, reply in enumerate(replies)]
        scores = {name: np.zeros(len(cases)) for name in self.weights}
        counted = np.ones(len(prompts), bool)

        def settle(name: str, rows: range, width: int) -> None:
            jobs = [_Job(name, rows[first : first + width]) for first in range(0, len(rows), width)]
            for job, outcome in self._run(jobs, cases, lambda job: counted[np.array(job.rows) // size].any()):
                if not isinstance(outcome, str):
                    scores[name][job.rows] = outcome
                    continue
                groups, dropped = np.array(job.rows) // size, (~counted).sum()
                if len(job.rows) > 1:  # Smaller calls find the example that a batch failed on.
                    settle(name, job.rows, size if len(job.rows) > size else 1)
                    outcome += f" on {len(job.rows)} replies from here on, but not on fewer at a time"
                if dropped == (~counted).sum():
                    self._fail(name, outcome, prompts[groups[0]], replies[job.rows[0]])
                    counted[groups] = False

        for name, reward in self._rewards.items():
            settle(name, range(len(cases)), len(cases) if is_batched(reward) else 1)
        kept = np.repeat(counted[:, None], size, 1)
        by_name = {name: np.where(kept, values.reshape(kept.shape), 0) for name, values in scores.items()}
        return Scores(
            sum((self.weights[name] * by_name[name] for name in by_name), np.zeros(kept.shape)), by_name, kept
        )

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    def _run(
        self, jobs: Iterable[_Job], cases: Sequence[Case], is_wanted: Callable[[_Job], bool]
    ) -> Iterator[tuple[_Job, Outcome]]:
        """In order. The rest of a group that has been dropped is skipped, as each call might take the whole limit."""
        seconds, idle = self._settings.timeout, self._idle
        if not self._workers:
            for job in filter(is_wanted, jobs):
                yield job, call_within(seconds, self._rewards[job.name], [cases[row] for row in job.rows])
            return

        def on_a_worker(job: _Job) -> tuple[_Job, Outcome]:
            worker = idle.get()
            try:
                wanted = is_wanted(job)
                return job, worker.call(job.name, [cases[row] for row in job.rows], seconds) if wanted else "skipped"
            finally:
                idle.put(worker)

        threads = ThreadPoolExecutor(len(self._workers))
        try:
            yield from (result for result in threads.map(on_a_worker, jobs) if is_wanted(result[0]))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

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


def _short(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 120 else f"{text[:70]}…{text[-40:]}"
