"""The loops over steps and canvases, as flat `while_loop`s that never return to the host between steps."""

import enum
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from diffusiongemma_jax.model import Block, Params, SoftTokens, Transformer, commit
from diffusiongemma_jax.sampling.sampler import Sampler
from diffusiongemma_jax.sampling.state import State, on_mesh, where_rows

PREFILL_CHUNK = 512


class Until(enum.IntEnum):
    """When `run` returns. It is traced, so all four share one program."""

    DONE = 0  # Every row is done.
    ROW = 1  # Some row has just become done.
    TOKENS = 2  # Some reply has just grown: by a canvas, a token, or what one pass verified.
    PASS = 3  # One forward pass has run.


@functools.partial(jax.jit, static_argnames=("model", "chunk"), donate_argnames="state")
def prefill(
    model: Transformer,
    params: Params,
    sampler: Sampler,
    state: State,
    chunk: int = PREFILL_CHUNK,
    images: SoftTokens | None = None,
) -> State:
    """Encodes the prompts, `chunk` tokens a pass. `run` would do it too, but only text, and more slowly."""
    chunk = chunk if images is None else max(chunk, images.embeddings.shape[2])

    def pending(state: State) -> Array:
        return jnp.where(state.done, 0, jnp.maximum(state.length - sampler.held_back - state.cached, 0))

    def encode(state: State) -> State:
        count = jnp.minimum(pending(state), chunk)
        count = count if images is None else images.before_split_image(state.cached + count) - state.cached
        output = model.forward(params, Block.encoder(state.uncached(chunk), state.cached, images), state.cache)
        return state.replace(cache=commit(state.cache, output.kv, count), cached=state.cached + count)

    return on_mesh(
        model, jax.lax.while_loop(lambda state: pending(state).any(), encode, with_carry(model, sampler, state))
    )


@functools.partial(jax.jit, static_argnames="model", donate_argnames="state")
def run(model: Transformer, params: Params, sampler: Sampler, state: State, until: Until | int = 0) -> State:
    """Repeats `sampler.step`. The buffers of `state` are reused for the result."""

    def advance(loop: tuple[State, Array]) -> tuple[State, Array]:
        before, _ = loop
        after = count_forward(sampler, before, sampler.step(model, params, before))
        events = [False, (after.done != before.done).any(), (after.length != before.length).any(), True]
        return after, jnp.asarray(events)[until] | after.done.all()

    state, _ = jax.lax.while_loop(lambda loop: ~loop[1], advance, (with_carry(model, sampler, state), state.done.all()))
    return on_mesh(model, state)


def with_carry(model: Transformer, sampler: Sampler, state: State) -> State:
    """Gives the sampler's first carry to each row that has a new request."""
    # Any pytree with `held_back` and `step` can be run, though it is no `Sampler`.
    carry = sampler.init_carry(model, state) if isinstance(sampler, Sampler) else None
    if jax.tree.structure(carry) == jax.tree.structure(state.carry):  # type: ignore[operator]
        carry = where_rows(state.has_carry, state.carry, carry)
    return state.replace(carry=carry, has_carry=jnp.ones_like(state.has_carry))


def count_forward(sampler: Sampler, before: State, after: State) -> State:
    """Counts the pass between two states as a function evaluation (NFE), unless it only encoded the prompt."""
    is_past_prompt = before.cached >= before.requests.prompt_length - sampler.held_back
    return after.replace(forwards=after.forwards + (~before.done & (is_past_prompt | (after.length > before.length))))
