"""The slots of one sampler, which jobs take and leave between passes (continuous batching)."""

import functools
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from diffusiongemma_jax.core.errors import NonFiniteError, UsageError
from diffusiongemma_jax.model import Params, Transformer
from diffusiongemma_jax.model.cache import Cache
from diffusiongemma_jax.sampling import Autoregressive, Sampler, Until
from diffusiongemma_jax.sampling.generation import NOT_FINITE, Snapshot, read_output, read_snapshot, small_arrays
from diffusiongemma_jax.sampling.loop import run, with_carry
from diffusiongemma_jax.sampling.monitoring import run_monitored
from diffusiongemma_jax.sampling.state import Requests, State, copy_row, init, on_mesh
from diffusiongemma_jax.serving.jobs import Finished, Job
from diffusiongemma_jax.serving.prefill import fitted, placed
from diffusiongemma_jax.serving.prefix_cache import PrefixCache, fingerprints

# What AR sampling can take a row at a time, with the value that an empty slot has.
_BY_ROW = {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}


def batch_key(sampler: Sampler) -> Hashable:
    """Equal for samplers that can share a batch: they differ at most in what is set by row."""
    leaves, structure = jax.tree.flatten(_by_row(sampler, [None]))
    return structure, tuple(np.asarray(leaf).tobytes() for leaf in leaves)


class Batch:
    """A sampler's state on the device, and the job in each of its slots. It starts small, and grows when it must."""

    def __init__(self, model: Transformer, params: Params, sampler: Sampler, rows: int, capacity: int) -> None:
        self._model = model
        self._params = params
        self._sampler = sampler
        self._state = self._blank(rows, capacity)
        self._slots: list[Job | None] = [None] * rows
        self._lengths = [0] * rows  # at which each job was last reported

    @property
    def jobs(self) -> dict[int, Job]:
        """By slot."""
        return {slot: job for slot, job in enumerate(self._slots) if job is not None}

    @property
    def shape(self) -> tuple[int, int]:
        """The rows, and the tokens that each has room for."""
        rows, capacity = self._state.requests.tokens.shape
        return rows, capacity

    def grow(self, rows: int, capacity: int) -> None:
        """To at least this shape. Replies that are under way go on as they would have."""
        rows, capacity = map(max, self.shape, (rows, capacity))
        if (rows, capacity) != self.shape:
            self._state = _moved(self._model, self._state, self._blank(rows, capacity))
            self._lengths += [0] * (rows - len(self._slots))
            self._slots += [None] * (rows - len(self._slots))

    def admit(self, job: Job, cache: Cache, cached: int) -> None:
        """Gives a free slot to `job`, the first `cached` tokens of whose prompt are in `cache`."""
        slot = self._slots.index(None)
        _, capacity = self.shape
        prompts = [job.prompt.tokens]
        request = Requests.of(prompts, job.max_new_tokens, seed=job.seed, indices=[job.index], capacity=capacity)
        self._state = _admit(self._model, self._state, slot, request, cache, cached)
        self._slots[slot] = job
        self._lengths[slot] = len(job.prompt.tokens)

    def release(self, slot: int) -> None:
        """Stops the reply in `slot`."""
        self._state = _release(self._model, self._state, slot)
        self._slots[slot] = None

    def compile(self) -> None:
        """With no live row the loop takes no turn, so this is compilation alone."""
        self._state = run(self._model, self._params, _by_row(self._sampler, self._slots), self._state, 0)

    def advance(self, until: Until, prefixes: PrefixCache) -> Iterator[Finished]:
        """Runs the sampler and reports to the jobs. Those that finish leave their keys and values in `prefixes`."""
        jobs = self.jobs
        monitors = {slot: job.monitor for slot, job in jobs.items() if job.monitor}
        sampler = _by_row(self._sampler, self._slots)
        self._state = run_monitored(self._model, self._params, sampler, self._state, until, monitors)
        host = small_arrays(self._state)
        is_done = host.done
        for slot, job in jobs.items():
            has_grown = host.length[slot] > self._lengths[slot]
            self._lengths[slot] = host.length[slot]
            if not (is_done[slot] or job.reports == Until.PASS or (job.reports == Until.TOKENS and has_grown)):
                continue
            try:
                snapshot = self._snapshot(host, slot, job)
            except (UsageError, NonFiniteError) as error:
                self.release(slot)
                job.listener(error)
                continue
            if not snapshot.is_done:
                job.listener(snapshot)
                continue
            sequence = fingerprints(host.requests.tokens[slot], job.prompt.images)[: host.cached[slot]]
            prefixes.add(sequence, _row_of(self._model, self._state.cache, slot), self.shape[1])
            self._slots[slot] = None
            yield Finished(job, snapshot)

    def _snapshot(self, host: Any, slot: int, job: Job) -> Snapshot:
        if host.failed[slot]:
            raise NonFiniteError(NOT_FINITE)
        output = read_output(host, slot, job.tokenizer, job.sampler)
        output = job.monitor.present(output, bool(host.done[slot])) if job.monitor else output
        return read_snapshot(host, slot, output, self._model.config)

    def _blank(self, rows: int, capacity: int) -> State:
        return _blank(self._model, self._sampler, Requests.of([], 0, rows=rows, capacity=capacity))


def _by_row(sampler: Sampler, slots: list[Job | None]) -> Sampler:
    """`sampler`, in which AR sampling has the settings of each slot's own job."""

    def is_ar(node: Any) -> bool:
        return type(node) is Autoregressive  # A subclass may not expect arrays.

    def stacked(shared: Any, *rows: Any) -> Any:
        if not is_ar(shared):
            return shared
        names = [name for name in _BY_ROW if getattr(shared, name) is not None]
        return shared.replace(**{name: column(name, rows) for name in names})

    def column(name: str, rows: tuple[Autoregressive, ...]) -> np.ndarray:
        values = [getattr(row, name) if job else _BY_ROW[name] for row, job in zip(rows, slots, strict=True)]
        return np.array(values, np.int32 if name == "top_k" else np.float32)

    return jax.tree.map(stacked, sampler, *(job.sampler if job else sampler for job in slots), is_leaf=is_ar)


@functools.partial(jax.jit, static_argnames="model")
def _blank(model: Transformer, sampler: Sampler, requests: Requests) -> State:
    return placed(model, with_carry(model, sampler, init(model, requests)))


@functools.partial(jax.jit, static_argnames="model", donate_argnames="blank")
def _moved(model: Transformer, state: State, blank: State) -> State:
    return on_mesh(model, fitted(state, blank))


@functools.partial(jax.jit, static_argnames="model", donate_argnames="state")
def _admit(model: Transformer, state: State, slot: int, request: Requests, cache: Cache, cached: int) -> State:
    fresh = init(model, request)
    fresh = fresh.replace(cache=fitted(cache, fresh.cache), cached=jnp.full(1, cached, jnp.int32))
    return on_mesh(model, copy_row(state.replace(carry=None), slot, fresh, 0).replace(carry=state.carry))


@functools.partial(jax.jit, static_argnames="model", donate_argnames="state")
def _release(model: Transformer, state: State, slot: int) -> State:
    return on_mesh(model, state.replace(stopped=state.stopped.at[slot].set(True)))


@functools.partial(jax.jit, static_argnames="model")
def _row_of(model: Transformer, cache: Cache, slot: int) -> Cache:
    return placed(model, jax.tree.map(lambda rows: rows[slot][None], cache))
