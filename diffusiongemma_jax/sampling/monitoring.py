"""The loop for replies that the host must read as they grow: those with a grammar, or with stop strings.

The device runs until some reply grows. Its monitor then keeps, cuts or ends what is new, and says which tokens may come
next. Only tokens that are not yet in the KV cache are ever cut from a reply that goes on, so nothing is rolled back.
"""

import abc
import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, UInt32

from diffusiongemma_jax.model import Params, Transformer
from diffusiongemma_jax.parallel import processes
from diffusiongemma_jax.sampling.loop import Until, run, with_carry
from diffusiongemma_jax.sampling.outputs import Output
from diffusiongemma_jax.sampling.sampler import Drafted, Sampler
from diffusiongemma_jax.sampling.state import Allowed, State, TokenScores, on_mesh

MOST_FORCED = 32  # tokens that a monitor may add at once


class Reply(NamedTuple):
    """One row, between two passes. The counts are from the reply's start."""

    tokens: list[int]
    is_done: bool
    cached: int
    furthest: int  # the length up to which tokens may be added


class Amendment(NamedTuple):
    """What becomes of a reply."""

    kept: int  # how many of its tokens
    added: Sequence[int] = ()
    ends: bool = False


class Monitor(abc.ABC):
    """Follows one reply on the host."""

    has_masks: ClassVar[bool] = False

    @abc.abstractmethod
    def review(self, reply: Reply) -> Amendment | None:
        """Reads what the reply has gained since the last call, which may be nothing."""

    @abc.abstractmethod
    def present(self, output: Output, is_done: bool) -> Output:
        """The reply, so far or finished, as its caller should see it. It raises `UsageError` if the reply failed."""

    def fill_masks(self, bits: UInt32[np.ndarray, "masks words"], chain: list[int], siblings: list[int]) -> None:
        """Writes this row of `Allowed.bits`, if it `has_masks`."""
        raise NotImplementedError


class _View(NamedTuple):
    """All that the host reads of a state."""

    tokens: Int[Any, "batch capacity"]
    prompt_length: Int[Any, "batch"]
    length: Int[Any, "batch"]
    cached: Int[Any, "batch"]
    furthest: Int[Any, "batch"]
    done: Bool[Any, "batch"]
    failed: Bool[Any, "batch"]
    drafted: Drafted

    def reply(self, row: int) -> Reply:
        start = int(self.prompt_length[row])
        tokens = self.tokens[row, start : self.length[row]].tolist()
        return Reply(tokens, bool(self.done[row]), int(self.cached[row]) - start, int(self.furthest[row]) - start)


def run_monitored(
    model: Transformer, params: Params, sampler: Sampler, state: State, until: Until, monitors: Mapping[int, Monitor]
) -> State:
    """`run`, with a monitor for some of the slots. The other rows' replies are what they would be without any."""
    if not monitors:
        return run(model, params, sampler, state, int(until))
    first = processes.to_host(_view(model, sampler, state))
    state, view = _review(model, sampler, state, first, monitors)  # A grammar may force a reply's start.
    has_run = False
    while True:
        events = [False, (view.done != first.done).any(), (view.length != first.length).any(), has_run]
        if events[until] or view.done.all():
            return state
        masking = {row: monitor for row, monitor in monitors.items() if monitor.has_masks and not view.done[row]}
        allowed = _masks(model, view, masking) if masking else None
        state = _run_within(model, params, sampler, state, Until.PASS if until == Until.PASS else Until.TOKENS, allowed)
        state, view = _review(model, sampler, state, processes.to_host(_view(model, sampler, state)), monitors)
        has_run = True


def compile_monitored(model: Transformer, params: Params, sampler: Sampler, state: State, has_masks: bool) -> State:
    """Compiles what `run_monitored` runs, on a state that has no live row."""
    view = processes.to_host(_view(model, sampler, state))
    state = _amended(model, sampler, state, {})
    return _run_within(model, params, sampler, state, Until.DONE, _masks(model, view, {}) if has_masks else None)


def _run_within(
    model: Transformer, params: Params, sampler: Sampler, state: State, until: Until, allowed: Allowed | None
) -> State:
    return run(model, params, sampler, state.replace(allowed=allowed), int(until)).replace(allowed=None)


@functools.partial(jax.jit, static_argnames="model")
def _view(model: Transformer, sampler: Sampler, state: State) -> _View:
    requests = state.requests
    return _View(
        tokens=requests.tokens,
        prompt_length=requests.prompt_length,
        length=state.length,
        cached=state.cached,
        furthest=jnp.minimum(sampler.furthest(state), requests.limit),
        done=state.done,
        failed=state.failed,
        drafted=sampler.drafted(with_carry(model, sampler, state)),
    )


def _masks(model: Transformer, view: _View, monitors: Mapping[int, Monitor]) -> Allowed:
    chains, siblings = view.drafted
    rows = len(chains)
    bits = np.zeros((rows, 1 + chains.shape[1] + siblings.shape[1], -(-model.config.vocab_size // 32)), np.uint32)
    for row, monitor in monitors.items():
        monitor.fill_masks(bits[row], chains[row].tolist(), siblings[row].tolist())
    has_grammar = np.isin(np.arange(rows), list(monitors))
    return Allowed(*jax.device_put((has_grammar, bits), model.backend.sharding()))


def _review(
    model: Transformer, sampler: Sampler, state: State, view: _View, monitors: Mapping[int, Monitor]
) -> tuple[State, _View]:
    reviews = {row: monitor.review(view.reply(row)) for row, monitor in monitors.items() if not view.failed[row]}
    amendments = {row: amendment for row, amendment in reviews.items() if amendment is not None}
    if not amendments:
        return state, view
    state = _amended(model, sampler, state, amendments)
    return state, processes.to_host(_view(model, sampler, state))


def _amended(model: Transformer, sampler: Sampler, state: State, amendments: Mapping[int, Amendment]) -> State:
    rows = len(state.length)
    kept = np.full(rows, -1, np.int32)
    added = np.full((rows, MOST_FORCED), -1, np.int32)
    ends = np.zeros(rows, bool)
    for row, amendment in amendments.items():
        kept[row] = amendment.kept
        added[row, : len(amendment.added)] = amendment.added
        ends[row] = amendment.ends
    return _amend(model, sampler, state, kept, added, ends)


@functools.partial(jax.jit, static_argnames="model", donate_argnames="state")
def _amend(model: Transformer, sampler: Sampler, state: State, kept: Array, added: Array, ends: Array) -> State:
    """`kept` is −1 in a row that stays as it is, and `added` is padded with −1."""
    length = jnp.where(kept >= 0, state.requests.prompt_length + kept, state.length)
    state = state.replace(
        requests=state.requests.replace(limit=jnp.where(ends, length, state.requests.limit)),
        length=length,
        stopped=state.stopped & (length == state.length),
    )
    certain = TokenScores(jnp.zeros(added.shape), jnp.ones(added.shape))
    return on_mesh(model, state.append(added, added >= 0, sampler.final_tokens, certain))
