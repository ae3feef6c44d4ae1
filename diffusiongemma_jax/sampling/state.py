"""The sampler's state: one slot for each row, with everything that a row needs held as arrays over rows."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32

from diffusiongemma_jax.diffusion.keys import fold
from diffusiongemma_jax.model import Transformer, empty_cache
from diffusiongemma_jax.model.cache import Cache

_Tree = TypeVar("_Tree")

UNSCORED = np.inf  # as a token's log-probability


class Requests(flax.struct.PyTreeNode):
    """The prompt of each row of a batch, with its length limit and its random stream."""

    tokens: Int[Array, "batch capacity"]  # the prompt, then room for the reply
    prompt_length: Int[Array, "batch"]  # 0 leaves the slot empty
    limit: Int[Array, "batch"]  # the length at which prompt and reply are cut off
    identity: Int[Array, "batch 3"]  # seed, request and sample: all that a row's random draws depend on
    fixed: Bool[Array, "batch capacity"] | None = None  # where `tokens` already holds the reply's

    @classmethod
    def of(
        cls,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int,
        *,
        seed: int = 0,
        indices: Sequence[int] | None = None,
        rows: int | None = None,
        capacity: int | None = None,
        fixed: Sequence[Sequence[int | None]] | None = None,
    ) -> "Requests":
        """Pads `prompts` to `rows` × `capacity`. `indices` numbers the requests, by default from 0.

        `fixed` has the start of each reply, with None for a token that `Diffusion` is to fill in.
        """
        needed = max(map(len, prompts), default=0) + max_new_tokens
        if capacity is not None and capacity < needed:
            raise ValueError(f"A capacity of {capacity} cannot hold {needed} tokens.")
        tokens = np.zeros((rows or len(prompts), capacity or needed), np.int32)
        lengths = np.zeros(len(tokens), np.int32)
        identity = np.zeros((len(tokens), 3), np.int32)
        for row, prompt in enumerate(prompts):
            tokens[row, : len(prompt)] = prompt
            lengths[row] = len(prompt)
            identity[row, :2] = seed, row if indices is None else indices[row]
        is_fixed = np.zeros(tokens.shape, bool)
        for row, reply in enumerate(fixed or ()):
            for place, token in enumerate(reply, lengths[row]):
                tokens[row, place] = token or 0
                is_fixed[row, place] = token is not None
        arrays = tokens, lengths, lengths + max_new_tokens, identity, None if fixed is None else is_fixed
        return cls(*jax.device_put(arrays))


class TokenScores(NamedTuple):
    """What an `Output` tells of each token, from the distribution p that it was chosen from."""

    log_prob: Float[Array, "..."]  # log p(token)
    confidence: Float[Array, "..."]  # max p

    @classmethod
    def of(cls, logits: Float[Array, "... vocab"], tokens: Int[Array, "..."]) -> "TokenScores":
        """For p = softmax(logits). Both are NaN if a logit is NaN or +∞."""
        centred = logits - logits.max(-1, keepdims=True)
        denominator = jnp.exp(centred).sum(-1)
        chosen = jnp.take_along_axis(centred, tokens[..., None], -1, mode="clip")[..., 0]
        return cls(chosen - jnp.log(denominator), 1 / denominator)

    @classmethod
    def blank(cls, shape: tuple[int, ...]) -> "TokenScores":
        """For tokens that have none."""
        return cls(jnp.full(shape, UNSCORED, jnp.float32), jnp.zeros(shape, jnp.float32))


class Draft(flax.struct.PyTreeNode):
    """The canvas that each row is denoising."""

    steps: Int[Array, "batch"]  # taken so far
    tokens: Int[Array, "batch canvas"]
    held: Bool[Array, "batch canvas"]  # Elsewhere the next step reads fresh noise.
    argmax: Int[Array, "batch canvas"]
    conditioning: Float[Array, "batch canvas width"]
    confidence: Float[Array, "batch canvas"]  # the argmax's tempered probability
    scores: TokenScores  # of `tokens`; at a canvas's last step, of `argmax`

    @classmethod
    def blank(cls, model: Transformer, rows: int) -> "Draft":
        """Before a canvas's first step."""
        shape = (rows, model.config.canvas_length)
        return cls(
            steps=jnp.zeros(rows, jnp.int32),
            tokens=jnp.zeros(shape, jnp.int32),
            held=jnp.zeros(shape, bool),
            argmax=jnp.full(shape, -1, jnp.int32),
            conditioning=jnp.zeros((*shape, model.config.width), jnp.float32),
            confidence=jnp.zeros(shape, jnp.float32),
            scores=TokenScores.blank(shape),
        )


class Allowed(flax.struct.PyTreeNode):
    """The token masks of a grammar: for the reply's next token, and for the one after each of `Sampler.drafted`."""

    rows: Bool[Array, "batch"]  # that have a grammar
    bits: UInt32[Array, "batch masks words"]  # one for each token, lowest first

    def at(self, masks: Int[Array, "#batch n"], vocab_size: int) -> Bool[Array, "batch n vocab"]:
        """The masks of these numbers. Every token is allowed at −1, and in a row that has no grammar."""
        words = jnp.take_along_axis(self.bits, masks[..., None], 1, mode="clip")
        bits = (words[..., None] >> jnp.arange(32, dtype=jnp.uint32)) & 1
        is_free = ~self.rows[:, None] | (masks < 0)
        return (bits.reshape(*words.shape[:2], -1)[..., :vocab_size] == 1) | is_free[..., None]


class State(flax.struct.PyTreeNode):
    """What `run` carries from pass to pass. A row encodes while `cached` is behind `length`, and then generates."""

    requests: Requests  # whose `tokens` grow into prompt and reply
    length: Int[Array, "batch"]  # of prompt and reply
    cached: Int[Array, "batch"]  # how many of those tokens the cache holds
    stopped: Bool[Array, "batch"]  # at a stop token
    failed: Bool[Array, "batch"]  # at a non-finite output
    steps: Int[Array, "batch canvases"]  # of each finished canvas, or as `count_pass` counts them
    draft: Draft
    cache: Cache
    scores: TokenScores  # beside `requests.tokens`
    forwards: Int[Array, "batch"]  # passes after the prompt's, which `run` counts
    carry: Any  # the sampler's own
    has_carry: Bool[Array, "batch"]  # Elsewhere, `prefill` and `run` first ask the sampler for one.
    canvas_length: int = flax.struct.field(pytree_node=False)
    allowed: Allowed | None = None  # only while `run` is following a grammar, and until some reply grows

    @property
    def done(self) -> Bool[Array, "batch"]:
        """Where a reply has ended, or a slot is empty."""
        return self.stopped | self.failed | (self.length >= self.requests.limit) | (self.length == 0)

    @property
    def reply_length(self) -> Int[Array, "batch"]:
        """In tokens."""
        return self.length - self.requests.prompt_length

    def keys(self, purpose: int, *indices: Int[Array, "batch"]) -> PRNGKeyArray:
        """A random key for each row, which depends only on its request, on `purpose` and on its `indices`."""

        def row(identity: Array, *indices: Array) -> PRNGKeyArray:
            return fold(jax.random.key(identity[0]), identity[1], identity[2], purpose, *indices)

        return jax.vmap(row)(self.requests.identity, *indices)

    def uncached(self, width: int) -> Int[Array, "batch width"]:
        """The next `width` tokens that the cache lacks; past `length` they mean nothing."""
        return jnp.take_along_axis(self.requests.tokens, self.cached[:, None] + jnp.arange(width), 1, mode="clip")

    def given(self, size: int) -> tuple[Int[Array, "batch canvas"], Bool[Array, "batch canvas"]]:
        """The tokens of the current canvas, and where they are known: fixed by the user, or verified."""
        places = (self.length - self.reply_length % size)[:, None] + jnp.arange(size)
        known = places < self.length[:, None]
        if self.requests.fixed is not None:
            known |= jnp.take_along_axis(self.requests.fixed, places, 1, mode="fill", fill_value=False)
        return jnp.take_along_axis(self.requests.tokens, places, 1, mode="clip"), known

    def gaps(self, size: int) -> Bool[Array, "batch canvas"] | None:
        """Where in the current canvas a stop token would cut off a fixed one."""
        fixed = self.requests.fixed
        if fixed is None:
            return None
        last = jnp.where(fixed, jnp.arange(fixed.shape[1]), -1).max(1, keepdims=True)
        return self.length[:, None] + jnp.arange(size) < last

    def count_steps(self, canvas: Int[Array, "batch"], steps: Int[Array, "batch"]) -> "State":
        """Adds `steps` to each row's count for its canvas of this number."""
        return self.replace(steps=self.steps + steps[:, None] * (jnp.arange(self.steps.shape[1]) == canvas[:, None]))

    def count_pass(self, size: int, rows: Bool[Array, "batch"]) -> "State":
        """Where every pass adds tokens, it is a step of the canvas of `size` in which the first of them falls."""
        return self.count_steps(self.reply_length // size, rows.astype(jnp.int32))

    def append(
        self, tokens: Int[Array, "batch n"], rows: Array, stop_tokens: Sequence[int], scores: TokenScores | None = None
    ) -> "State":
        """Extends the replies of `rows`, up to and including a stop token, and never past the limit.

        `rows` is a mask of the batch or, with the shape of `tokens`, of a prefix of each row.
        """
        places = self.length[:, None] + jnp.arange(tokens.shape[1])
        is_stop = jnp.isin(tokens, jnp.asarray(stop_tokens, jnp.int32))
        after_stop = jnp.cumsum(is_stop, 1) > is_stop
        taken = rows.reshape(len(rows), -1) & ~after_stop & (places < self.requests.limit[:, None])
        places = jnp.where(taken, places, self.requests.tokens.shape[1])

        def write(old: Array, new: Array) -> Array:
            return old.at[jnp.arange(len(rows))[:, None], places].set(new, mode="drop")

        return self.replace(
            requests=self.requests.replace(tokens=write(self.requests.tokens, tokens)),
            scores=self.scores if scores is None else jax.tree.map(write, self.scores, scores),
            length=self.length + taken.sum(1),
            stopped=self.stopped | (taken & is_stop).any(1),
        )


@functools.partial(jax.jit, static_argnames="model")
def init(model: Transformer, requests: Requests) -> State:
    """A state whose rows have yet to encode their prompts."""
    rows, capacity = requests.tokens.shape
    state = State(
        # Copies, because `run` reuses the state's buffers, and the caller may still want the requests.
        requests=jax.tree.map(jnp.copy, requests),
        length=jnp.copy(requests.prompt_length),
        cached=jnp.zeros(rows, jnp.int32),
        stopped=jnp.zeros(rows, bool),
        failed=jnp.zeros(rows, bool),
        steps=jnp.zeros((rows, -(-capacity // model.config.canvas_length)), jnp.int32),
        draft=Draft.blank(model, rows),
        cache=empty_cache(model.config, rows, capacity, model.dtype),
        scores=TokenScores.blank((rows, capacity)),
        forwards=jnp.zeros(rows, jnp.int32),
        carry=None,
        has_carry=jnp.zeros(rows, bool),
        canvas_length=model.config.canvas_length,
    )
    return on_mesh(model, state)


def insert(model: Transformer, state: State, slot: Array | int, request: Requests) -> State:
    """Gives `slot` to a request of one row and the same capacity. The other rows go on undisturbed."""
    return copy_row(state.replace(carry=None), slot, init(model, request), 0).replace(carry=state.carry)


def copy_row(state: State, slot: Array | int, source: State, row: Array | int) -> State:
    return jax.tree.map(lambda rows, fresh: rows.at[slot].set(fresh[row]), state, source)


def on_mesh(model: Transformer, state: State) -> State:
    """Every program returns this layout, so none compiles for a second."""
    return jax.tree.map(lambda x: model.backend.constrain(x, *layout_of(x)), state)


def layout_of(leaf: Array | jax.ShapeDtypeStruct) -> tuple[str | None, ...]:
    """A state's rows are sharded, and the heads of its keys and values too."""
    return ("batch", None, "heads") if leaf.ndim == 4 else ("batch",)


def where_rows(rows: Bool[Array, "batch"], chosen: _Tree, otherwise: _Tree) -> _Tree:
    """`jnp.where` over the first axis of two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(rows.reshape(-1, *[1] * (a.ndim - 1)), a, b), chosen, otherwise)
