"""Groups of replies, each with a few of the states that the sampler met on the way.

This is continuous batching in one program: a finished row's slot goes to the next rollout, which starts from its
prompt's cache. A rollout keeps a fixed number of states, and no state holds a distribution, so memory grows with
neither the steps nor the vocabulary.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.diffusion.keys import Purpose
from diffusiongemma_jax.model import Params, Transformer
from diffusiongemma_jax.sampling.diffusion import Diffusion, Transition
from diffusiongemma_jax.sampling.loop import count_forward, with_carry
from diffusiongemma_jax.sampling.sampler import Sampler
from diffusiongemma_jax.sampling.state import State, on_mesh, where_rows


class Rollouts(NamedTuple):
    """Prompt p's group is the rows from p × group_size."""

    state: State  # at the end, without its draft, carry and cache
    transitions: (
        Transition  # [rollouts, kept]: drawn evenly from the denoising steps. With fewer steps, the rest are `idle`.
    )
    ahead: Int[Array, "rollouts kept canvas"]  # a draw from the belief `lookahead` steps on, or the finished canvas
    entropy: Float[Array, "rollouts"]  # a position's, summed over the steps; 0 if none is kept
    previous_entropy: Float[Array, "rollouts kept"]  # a position's, at the step before, if the canvas had one


class _Slots(NamedTuple):
    state: State
    owner: Int[Array, "slots"]  # the rollout in each; past the last one, the slot is empty
    transitions: Transition
    ahead: Int[Array, "slots kept canvas"]
    entropy: Float[Array, "slots"]
    previous_entropy: Float[Array, "slots kept"]
    last_entropy: Float[Array, "slots"]

    def results(self) -> Rollouts:
        state = self.state.replace(draft=None, carry=None, cache=())
        return Rollouts(state, self.transitions, self.ahead, self.entropy, self.previous_entropy)


@functools.partial(jax.jit, static_argnames=("model", "group_size", "slots", "kept"))
def roll_out(
    model: Transformer,
    params: Params,
    sampler: Sampler,
    prompts: State,
    lookahead: Array | int = 1,
    *,
    group_size: int,
    slots: int,
    kept: int,
) -> Rollouts:
    """`group_size` replies to each row of the prefilled `prompts`. They do not depend on `slots`.

    Any sampler can write them, but only a `Diffusion` records its steps, of which each rollout has `kept`.
    """
    if kept and not isinstance(sampler, Diffusion):
        raise UsageError(f"{type(sampler).__name__} records no denoising steps. Roll out with a diffusion sampler.")
    total = len(prompts.length) * group_size

    def start(owner: Array) -> _Slots:
        state = jax.tree.map(lambda rows: jnp.take(rows, owner // group_size, 0, mode="clip"), prompts)
        requests = state.requests.replace(identity=state.requests.identity.at[:, 2].set(owner % group_size))
        state = state.replace(requests=requests, length=jnp.where(owner < total, state.length, 0))
        state = on_mesh(model, with_carry(model, sampler, state.replace(carry=None)))
        transitions = jax.tree.map(lambda rows: jnp.repeat(rows[:, None], kept, 1), Transition.idle(model, slots))
        ahead = jnp.zeros_like(transitions.canvas)
        return _Slots(state, owner, transitions, ahead, jnp.zeros(slots), jnp.zeros((slots, kept)), jnp.zeros(slots))

    def advance(busy: _Slots) -> _Slots:
        if kept and isinstance(sampler, Diffusion):
            state, transition = sampler.step_and_record(model, params, busy.state)
            busy = _remember(busy, transition, lookahead)
        else:
            state = sampler.step(model, params, busy.state)
        return busy._replace(state=count_forward(sampler, busy.state, state))

    def turn(loop: tuple[_Slots, Array, Rollouts]) -> tuple[_Slots, Array, Rollouts]:
        busy, queued, results = loop
        busy = jax.lax.while_loop(lambda busy: ~_finished(busy, total).any(), advance, busy)
        finished = _finished(busy, total)
        places = jnp.where(finished, busy.owner, total)
        results = jax.tree.map(lambda rows, new: rows.at[places].set(new, mode="drop"), results, busy.results())
        return where_rows(finished, start(queued + finished.cumsum() - 1), busy), queued + finished.sum(), results

    def room(rows: Any) -> Array:
        return model.backend.constrain(jnp.zeros((total, *rows.shape[1:]), rows.dtype), "batch")

    first = start(jnp.arange(slots))
    loop = (first, jnp.asarray(slots), jax.tree.map(room, first.results()))
    return jax.lax.while_loop(lambda loop: (loop[0].owner < total).any(), turn, loop)[2]


def _finished(busy: _Slots, total: int) -> Bool[Array, "slots"]:
    return busy.state.done & (busy.owner < total)


def _remember(busy: _Slots, transition: Transition, lookahead: Array | int) -> _Slots:
    """Reservoir sampling (Vitter's Algorithm R): each step so far is equally likely to be among those kept."""
    kept = busy.ahead.shape[1]
    seen = busy.state.steps.sum(1) + busy.state.draft.steps
    keys = busy.state.keys(Purpose.RESERVOIR, seen)
    drawn = jax.vmap(lambda key, seen: jax.random.randint(key, (), 0, seen + 1))(keys, seen)
    place = jnp.where(transition.step > 0, jnp.where(seen < kept, seen, drawn), kept)
    rows = jnp.arange(len(place))
    transitions = jax.tree.map(lambda old, new: old.at[rows, place].set(new, mode="drop"), busy.transitions, transition)

    age = transition.step[:, None] - transitions.step
    follows = (
        (transitions.step > 0) & (transitions.number == transition.number[:, None]) & (age >= 0) & (age < lookahead)
    )
    ahead = jnp.where(follows[..., None], transition.outcome[:, None], busy.ahead)
    return busy._replace(
        transitions=transitions,
        ahead=ahead,
        entropy=busy.entropy + transition.entropy,
        previous_entropy=busy.previous_entropy.at[rows, place].set(busy.last_entropy, mode="drop"),
        last_entropy=transition.entropy,
    )
