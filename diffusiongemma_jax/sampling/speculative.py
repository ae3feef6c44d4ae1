"""Hybrid mode of a shifted model: speculative decoding in which one pass verifies a draft and makes the next.

The encoder reads a small tree: the reply's last token x, the draft d1 d2, and a second choice e for d1. Where
verification will end is not known before the pass, so each node has a canvas that drafts what would follow there:

    x ─┬─ d1 ─┬─ d2 ── · · ·     if both are right
       │      └─ ·               if only d1 is
       ├─ e ── ·                 if AR's token is e
       └─ · ·                    if it is neither d1 nor e

Each token of the reply is drawn as AR mode draws it, with the same key, so drafts decide only how many a pass yields.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from diffusiongemma_jax.model import Block, Params, Transformer, commit
from diffusiongemma_jax.sampling.draft_tree import DraftTree, best_tree
from diffusiongemma_jax.sampling.sampler import Drafted
from diffusiongemma_jax.sampling.shifted import ShiftedSampler, prompt_left, with_guesses
from diffusiongemma_jax.sampling.state import State

MOST_SIBLINGS = 7


class _Siblings(NamedTuple):
    """The likeliest other choices for the draft's first token."""

    probabilities: Float[Array, "batch siblings"]
    tokens: Int[Array, "batch siblings"]


class Speculative(ShiftedSampler):
    """Hybrid mode of a shifted model: speculative decoding with a draft tree. The reply is that of `chooser`."""

    matches_ar = True

    def init_carry(self, model: Transformer, state: State) -> _Siblings:
        shape = (len(state.length), min(MOST_SIBLINGS, model.config.vocab_size - 1))
        return _Siblings(jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.int32))

    def drafted(self, state: State) -> Drafted:
        return Drafted(state.draft.argmax[:, : self.pass_tokens - 1], state.carry.tokens)

    def step(self, model: Transformer, params: Params, state: State) -> State:
        """One forward pass: it verifies each row's draft, and drafts again from where that ends."""
        size = model.config.canvas_length
        width = min(self.pass_tokens, (1 + size + MOST_SIBLINGS) * (1 + size))  # No pass could fill more.
        left = prompt_left(state)
        generating = ~state.done & (left == 0)

        choose_trees = jax.vmap(functools.partial(best_tree, slots=width - 1))
        tree = choose_trees(state.draft.confidence, state.carry.probabilities, _acceptance_rate(state))
        block = _lay_out(tree, state, self._noise(model, state), width)
        output = model.forward(params, block, state.cache)
        # Which slots matter is known only from the head, and reading it twice would cost more than the others do.
        logits = model.logits(params, output.hidden)
        masks = _mask_numbers(tree, width, self.drafted(state).chain.shape[1])
        predicted = self._predict(state, logits, block.positions, masks, _ways(tree, block.tokens))

        path, depth = _verify(tree, block.tokens, predicted.tokens)
        accepted = (jnp.arange(width) <= depth) & generating[:, None]
        last = jnp.take_along_axis(path, depth, 1)
        canvas = jnp.take_along_axis(_canvas_starts(tree), last, 1) + jnp.arange(size)
        made = jnp.arange(size) < jnp.take_along_axis(tree.canvases, last, 1)
        draft = with_guesses(state.draft, predicted.at(canvas), made, generating)
        first_logits = jnp.take_along_axis(logits, canvas[:, :1, None], 1, mode="clip")[:, 0]

        rows = jnp.arange(len(path))[:, None]
        on_path = jax.tree.map(lambda slots: slots[rows, path], output.kv)
        count = jnp.where(state.done, 0, jnp.where(left > 0, jnp.minimum(left, width), depth[:, 0] + 1))
        return self._append(state, predicted.at(path), accepted).replace(
            cache=commit(state.cache, on_path, count),
            cached=state.cached + count,
            draft=draft,
            carry=_siblings(draft.argmax[:, :1], first_logits, state.carry.tokens.shape[1]),
        )


def _acceptance_rate(state: State) -> Float[Array, "batch"]:
    """The share of the reply that came from drafts, with a prior of one half. At a rate r, a pass gives 1/(1 − r)."""
    return (state.reply_length - state.steps.sum(1) + 2) / (state.reply_length + 4)


def _canvas_starts(tree: DraftTree) -> Int[Array, "batch nodes"]:
    return (1 + tree.chain + tree.siblings)[:, None] + tree.canvases.cumsum(1) - tree.canvases


def _lay_out(tree: DraftTree, state: State, noise: Int[Array, "batch canvas"], width: int) -> Block:
    """The nodes, and then their canvases in the same order. Spare slots lengthen the last canvas, and are not read."""

    def take(array: Array, places: Array) -> Array:
        return jnp.take_along_axis(array, jnp.maximum(places, 0), 1, mode="clip")

    slots = jnp.arange(width)
    known = (state.length - state.cached)[:, None]  # only the root, unless the prompt is still being encoded
    chain_end = known + tree.chain[:, None]
    nodes = chain_end + tree.siblings[:, None]
    tokens = jnp.where(slots < known, state.uncached(width), take(state.draft.argmax, slots - known))
    tokens = jnp.where(slots < chain_end, tokens, take(state.carry.tokens, slots - chain_end))
    positions = state.cached[:, None] + jnp.where(slots < chain_end, slots, 1)
    branches = jnp.where(slots < chain_end, slots >= known, slots - chain_end + 2)

    starts = _canvas_starts(tree)
    owner = jnp.minimum((starts[:, None, :] <= slots[:, None]).sum(-1), nodes) - 1
    offsets = slots - take(starts, owner)
    block_starts = take(positions, owner) + 1
    in_canvas = slots >= nodes
    tokens = jnp.where(in_canvas, take(noise, offsets), tokens)
    positions = jnp.where(in_canvas, block_starts + offsets, positions)
    block = Block.with_canvases(tokens, positions, block_starts, in_canvas)
    return dataclasses.replace(block, branches=jnp.where(in_canvas, take(branches, owner), branches))


def _mask_numbers(tree: DraftTree, width: int, longest: int) -> Int[Array, "batch slots"]:
    """Each node's place among the root, the `longest` chain and the siblings. A canvas only drafts, and has −1."""
    slots = jnp.arange(width)
    chain = tree.chain[:, None]
    numbers = jnp.where(slots <= chain, slots, slots - chain + longest)
    return jnp.where(slots <= chain + tree.siblings[:, None], numbers, -1)


def _ways(tree: DraftTree, tokens: Int[Array, "batch slots"]) -> Int[Array, "batch slots slots"]:
    """The tokens on the way from the root to each node, padded with −1."""
    others = jnp.arange(tokens.shape[1])
    slots = others[:, None]
    chain = tree.chain[:, None, None]
    on_way = jnp.where(slots <= chain, others <= slots, others == slots)
    return jnp.where(on_way & (slots <= chain + tree.siblings[:, None, None]), tokens[:, None], -1)


def _verify(
    tree: DraftTree, tokens: Int[Array, "batch slots"], predicted: Int[Array, "batch slots"]
) -> tuple[Int[Array, "batch slots"], Int[Array, "batch 1"]]:
    """The slots on the way from the root that AR's tokens take, and how many steps of that way are right."""
    slots = jnp.arange(tokens.shape[1])
    chain = tree.chain[:, None]
    agrees = (predicted == jnp.roll(tokens, -1, 1)) & (slots < chain)
    is_right_sibling = (chain < slots) & (slots <= chain + tree.siblings[:, None]) & (tokens == predicted[:, :1])
    turns = is_right_sibling.any(1, keepdims=True)
    path = jnp.where(turns & (slots == 1), is_right_sibling.argmax(1, keepdims=True), slots)
    return path, jnp.where(turns, 1, agrees.cumprod(1).sum(1, keepdims=True))


def _siblings(first: Int[Array, "batch 1"], logits: Float[Array, "batch vocab"], count: int) -> _Siblings:
    """From the `logits` that a draft's `first` token was chosen by."""
    is_other = (jnp.arange(logits.shape[1]) != first) & (first >= 0)
    return _Siblings(*jax.lax.top_k(jnp.where(is_other, jax.nn.softmax(logits), 0), count))
