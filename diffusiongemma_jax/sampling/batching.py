"""Continuous batching: when a row finishes, a prompt that has been encoded and is waiting takes its slot."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int

from diffusiongemma_jax.model import Transformer
from diffusiongemma_jax.sampling.loop import Until
from diffusiongemma_jax.sampling.outputs import Output, Timing
from diffusiongemma_jax.sampling.state import State, copy_row, on_mesh


class Prefilled(NamedTuple):
    state: State
    requests: Sequence[int]  # the index of each of its first rows


def batch_continuously(
    model: Transformer,
    batches: Iterator[Prefilled],
    run: Callable[[State, Until], State],
    finished: Callable[[State, Iterable[int]], dict[int, Output]],
    timing: Timing,
) -> Iterator[tuple[int, Output]]:
    """Each request with its reply, as they finish. `finished` reads those of the given rows that are done.

    The batches have one shape, and one at most is held beside the one that runs.
    """
    state, requests = next(batches)
    rows = len(state.length)
    owners = dict(enumerate(requests))  # the request in each busy slot
    queue: list[tuple[int, int]] = []  # rows of `waiting`, with their requests
    passes = 0
    began = [0] * rows  # the pass at which each slot was filled
    while owners:
        state = run(state, Until.ROW)
        for slot, output in finished(state, owners).items():
            further = max(0, began[slot] + output.forwards - passes)
            passes += further
            timing.computed_rows += further * rows
            timing.live_rows += output.forwards
            yield owners.pop(slot), output
        while len(owners) < rows:
            if not queue:
                waiting = None  # Frees the spent batch before the next is made.
                waiting, requests = next(batches, (None, ()))
                queue = list(enumerate(requests))
            if not queue:
                break
            free = [slot for slot in range(rows) if slot not in owners][: len(queue)]
            moves = np.zeros((rows, 2), np.int32)
            for number, slot in enumerate(free):
                row, owners[slot] = queue.pop(0)
                moves[number] = slot, row
                began[slot] = passes
            state = refill(model, state, waiting, moves, len(free))


@functools.partial(jax.jit, static_argnames="model", donate_argnames="state")
def refill(model: Transformer, state: State, waiting: State, moves: Int[Array, "batch 2"], count: int) -> State:
    """Each of the first `count` moves is a slot of `state`, and the row of `waiting` that is copied into it."""

    def move(number: Array, state: State) -> State:
        slot, row = moves[number]
        return copy_row(state, slot, waiting, row)

    return on_mesh(model, jax.lax.fori_loop(0, count, move, state))
