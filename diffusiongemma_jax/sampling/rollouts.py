"""Groups of replies, each with a few of the states that the sampler met on the way.

A fixed number of slots works through the queue in one program: a finished row's slot goes to the next rollout, which
starts from its prompt's cache. A rollout keeps a fixed number of states, and no state holds a distribution, so memory
grows with neither the steps nor the vocabulary.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from diffusiongemma_jax.diffusion.keys import Purpose
from diffusiongemma_jax.model import Transformer
from diffusiongemma_jax.model.transformer import Params
from diffusiongemma_jax.sampling.diffusion import Diffusion, Visit
from diffusiongemma_jax.sampling.state import State, on_mesh, where_rows


class Rollouts(NamedTuple):
    """Prompt p's group is the rows from p × group_size."""

    state: State  # at the end, without its draft and cache
    visits: Visit  # [rollouts, kept]: drawn evenly from the denoising steps. With fewer steps, the rest are `idle`.
    ahead: Int[Array, "rollouts kept canvas"]  # a draw from the belief `lookahead` steps on, or the finished canvas
    entropy: Float[Array, "rollouts"]  # a position's, summed over the steps


class _Slots(NamedTuple):
    state: State
    owner: Int[Array, "slots"]  # the rollout in each; past the last one, the slot is empty
    visits: Visit
    ahead: Int[Array, "slots kept canvas"]
    entropy: Float[Array, "slots"]

    def results(self) -> Rollouts:
        return Rollouts(self.state.replace(draft=None, cache=()), self.visits, self.ahead, self.entropy)


@functools.partial(jax.jit, static_argnames=("model", "group_size", "slots", "kept"))
def roll_out(
    model: Transformer,
    params: Params,
    sampler: Diffusion,
    prompts: State,
    lookahead: Array | int = 1,
    *,
    group_size: int,
    slots: int,
    kept: int,
) -> Rollouts:
    """`group_size` replies to each row of the prefilled `prompts`. They do not depend on `slots`."""
    total = len(prompts.length) * group_size

    def start(owner: Array) -> _Slots:
        state = jax.tree.map(lambda rows: jnp.take(rows, owner // group_size, 0, mode="clip"), prompts)
        requests = state.requests.replace(identity=state.requests.identity.at[:, 2].set(owner % group_size))
        state = on_mesh(model, state.replace(requests=requests, length=jnp.where(owner < total, state.length, 0)))
        visits = jax.tree.map(lambda rows: jnp.repeat(rows[:, None], kept, 1), Visit.idle(model, slots))
        return _Slots(state, owner, visits, jnp.zeros_like(visits.canvas), jnp.zeros(slots))

    def advance(busy: _Slots) -> _Slots:
        state, visit = sampler.visit(model, params, busy.state)
        return _remember(busy, visit, lookahead)._replace(state=state)

    def turn(carry: tuple[_Slots, Array, Rollouts]) -> tuple[_Slots, Array, Rollouts]:
        busy, queued, results = carry
        busy = jax.lax.while_loop(lambda busy: ~_finished(busy, total).any(), advance, busy)
        finished = _finished(busy, total)
        places = jnp.where(finished, busy.owner, total)
        results = jax.tree.map(lambda rows, new: rows.at[places].set(new, mode="drop"), results, busy.results())
        return where_rows(finished, start(queued + finished.cumsum() - 1), busy), queued + finished.sum(), results

    def room(rows: Any) -> Array:
        return model.backend.constrain(jnp.zeros((total, *rows.shape[1:]), rows.dtype), "batch")

    first = start(jnp.arange(slots))
    carry = (first, jnp.asarray(slots), jax.tree.map(room, first.results()))
    return jax.lax.while_loop(lambda carry: (carry[0].owner < total).any(), turn, carry)[2]


def _finished(busy: _Slots, total: int) -> Bool[Array, "slots"]:
    return busy.state.done & (busy.owner < total)


def _remember(busy: _Slots, visit: Visit, lookahead: Array | int) -> _Slots:
    """Reservoir sampling (Vitter's Algorithm R): each step so far is equally likely to be among those kept."""
    kept, seen = busy.ahead.shape[1], busy.state.steps.sum(1) + busy.state.draft.steps
    keys = busy.state.keys(Purpose.VISIT, seen)
    drawn = jax.vmap(lambda key, seen: jax.random.randint(key, (), 0, seen + 1))(keys, seen)
    place = jnp.where(visit.step > 0, jnp.where(seen < kept, seen, drawn), kept)
    rows = jnp.arange(len(place))
    visits = jax.tree.map(lambda old, new: old.at[rows, place].set(new, mode="drop"), busy.visits, visit)

    age = visit.step[:, None] - visits.step
    follows = (visits.step > 0) & (visits.number == visit.number[:, None]) & (age >= 0) & (age < lookahead)
    ahead = jnp.where(follows[..., None], visit.outcome[:, None], busy.ahead)
    return busy._replace(visits=visits, ahead=ahead, entropy=busy.entropy + visit.entropy)
