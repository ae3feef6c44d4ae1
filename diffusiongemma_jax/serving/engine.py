"""The one thread that runs the model. It encodes the waiting jobs' prompts in turn, between passes of the samplers."""

import collections
import logging
import queue
import threading
from collections.abc import Generator, Hashable
from typing import NamedTuple, Self

import jax

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.lm import LanguageModel
from diffusiongemma_jax.sampling import Sampler, Until
from diffusiongemma_jax.sampling.generation import Snapshot, bucket
from diffusiongemma_jax.sampling.outputs import Output
from diffusiongemma_jax.serving.batch import Batch, batch_key
from diffusiongemma_jax.serving.jobs import Finished, Job
from diffusiongemma_jax.serving.limits import MAX_BATCHES, Limits
from diffusiongemma_jax.serving.prefill import LONG_CHUNK, Prefiller

log = logging.getLogger(__name__)

_Passes = Generator[int, None, None]  # yields the width of each encoder pass, or `_NO_SLOT`
_NO_SLOT = LONG_CHUNK  # It uses up a turn's budget for encoding.


class _Waiting(NamedTuple):
    job: Job
    passes: _Passes


class Engine:
    """Runs jobs in the order of their arrival. Use it in a `with` block, and call it from any thread."""

    def __init__(self, lm: LanguageModel, limits: Limits) -> None:
        if jax.process_count() > 1:
            raise UsageError("serve and chat run as one process. Give it every device of its host with --mesh.*.")
        self.limits = limits.for_model(lm.config.max_context, lm.model.backend.platform)
        self._model = lm.model
        self._params = lm._decoding.of(lm.model, lm.params)
        self._prefiller = Prefiller(lm.model, self._params, lm._load_vision, limits.cache_tokens)
        shards = lm.model.backend.shards("batch")
        self._least_rows = shards  # A lone job does not pay for a whole batch.
        self._most_rows = limits.batch_size + -limits.batch_size % shards
        self._inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._waiting: collections.deque[_Waiting] = collections.deque()
        self._batches: dict[Hashable, Batch] = {}
        self._compiled: set[Hashable] = set()
        self._thread = threading.Thread(target=self._work, name="engine", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._inbox.put(None)
        self._thread.join()

    def compile(self, sampler: Sampler) -> None:
        """What a short request needs. Call it before the `with` block."""
        capacity = self.limits.min_context
        self._prefiller.compile(capacity)
        for rows in sorted({self._least_rows, self._most_rows}):
            self._announce(sampler, rows, capacity)
            Batch(self._model, self._params, sampler, rows, capacity).compile()

    def submit(self, job: Job) -> None:
        """Its listener hears the rest."""
        self._inbox.put(job)

    def follow(self, job: Job) -> Generator[Snapshot, None, None]:
        """Submits `job`, and waits for each report. Closing the iterator cancels the job."""
        updates: queue.SimpleQueue[Snapshot | Exception] = queue.SimpleQueue()
        job.listener = updates.put
        self.submit(job)
        try:
            while True:
                update = updates.get()
                if isinstance(update, Exception):
                    raise update
                yield update
                if update.is_done:
                    return
        finally:
            job.is_cancelled = True

    def load(self) -> dict[str, int]:
        """How many jobs have a slot, and how many wait for one."""
        running = sum(len(batch.jobs) for batch in list(self._batches.values()))
        return {"running": running, "waiting": len(self._waiting) + self._inbox.qsize()}

    def _work(self) -> None:
        while self._receive():
            self._encode()
            for key, batch in list(self._batches.items()):
                try:
                    self._decode(batch)
                except Exception as error:  # Its state is lost, as its buffers were given to the program that failed.
                    del self._batches[key]
                    for job in batch.jobs.values():
                        job.listener(error)
            # A batch is kept for as long as jobs may be on their way to it.
            self._batches = {key: batch for key, batch in self._batches.items() if batch.jobs or self._waiting}

    def _receive(self) -> bool:
        """Takes in new jobs, and waits for one if there is nothing else to do. False means that it is time to stop."""
        while not self._inbox.empty() or not (self._waiting or self._batches):
            job = self._inbox.get()
            if job is None:
                return False
            self._waiting.append(_Waiting(job, self._admission(job)))
        self._waiting = collections.deque(one for one in self._waiting if not one.job.is_cancelled)
        return True

    def _encode(self) -> None:
        """About one long chunk, so that a long prompt does not hold up the replies that are under way."""
        budget = LONG_CHUNK
        while self._waiting and budget > 0:
            job, passes = self._waiting[0]
            try:
                budget -= next(passes)
            except StopIteration:
                self._waiting.popleft()
            except Exception as error:
                self._waiting.popleft()
                job.listener(error)

    def _decode(self, batch: Batch) -> None:
        for slot, job in batch.jobs.items():
            if job.is_cancelled:
                batch.release(slot)
        jobs = batch.jobs.values()
        if not jobs:
            return
        # A full batch need not return to the host between the steps of a canvas.
        is_busy = len(jobs) == self._most_rows and all(job.reports != Until.PASS for job in jobs)
        for finished in batch.advance(Until.TOKENS if is_busy else Until.PASS, self._prefiller.prefixes):
            if finished.job.scores_reply:
                self._waiting.appendleft(_Waiting(finished.job, self._scoring(finished)))
            else:
                finished.job.listener(finished.snapshot)

    def _admission(self, job: Job) -> _Passes:
        """Encodes a job's prompt, and then waits for a slot. Later jobs wait behind it, so none is starved."""
        length = len(job.prompt.tokens)
        capacity = self._capacity(job)
        if job.scores_prompt:
            job.prompt_scores = (yield from self._prefiller.encode(job.prompt, length - 1, capacity, 1)).scores
        if not job.max_new_tokens:
            job.listener(Snapshot(Output("", [], [], 0, "length"), True, 0, [], [], []))
            return
        end = max(length - job.sampler.held_back, 0)
        prefilled = yield from self._prefiller.encode(job.prompt, end, capacity)
        job.cached_tokens = 0 if job.scores_prompt else prefilled.reused
        key = batch_key(job.sampler)
        while not self._has_slot(key):
            yield _NO_SLOT
        batch = self._batches.get(key)
        is_alone = len(self._waiting) == 1 and (batch is None or len(batch.jobs) < self._least_rows)
        rows = self._least_rows if is_alone else self._most_rows
        if batch is None:
            self._batches = {key: other for key, other in self._batches.items() if other.jobs}
            batch = self._batches[key] = Batch(self._model, self._params, job.sampler, rows, capacity)
        batch.grow(rows, capacity)
        self._announce(job.sampler, *batch.shape, has_grammar=bool(job.monitor and job.monitor.has_masks))
        batch.admit(job, prefilled.cache, end)

    def _scoring(self, finished: Finished) -> _Passes:
        """The encoder reads a finished reply again, for the tokens that might have stood at each place."""
        job, snapshot = finished
        whole = job.prompt._replace(tokens=job.prompt.tokens + snapshot.so_far.tokens)
        passes = self._prefiller.encode(whole, len(whole.tokens) - 1, self._capacity(job), len(job.prompt.tokens))
        job.reply_scores = (yield from passes).scores
        job.listener(snapshot)

    def _has_slot(self, key: Hashable) -> bool:
        if key in self._batches:
            return len(self._batches[key].jobs) < self._most_rows
        return sum(bool(batch.jobs) for batch in self._batches.values()) < MAX_BATCHES

    def _capacity(self, job: Job) -> int:
        return min(bucket(job.length, self.limits.min_context), self.limits.max_context)

    def _announce(self, sampler: Sampler, rows: int, capacity: int, has_grammar: bool = False) -> None:
        program = jax.tree.structure(sampler), rows, capacity, has_grammar
        if program not in self._compiled:
            self._compiled.add(program)
            name = type(sampler).__name__ + " with a grammar" * has_grammar
            log.info(f"Compiling {name} for a batch of {rows}, with {capacity} tokens a row.")
