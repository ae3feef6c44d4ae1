"""How a pass of speculative decoding spends its slots: on draft tokens, or on canvases that make the next draft."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

_SUREST = 0.98  # No draft token is taken for certain, so spare slots go to the places where one may yet fail.


class DraftTree(NamedTuple):
    """Its nodes, in order, are the reply's last token, a chain of draft tokens, and siblings of the first of those."""

    chain: Int[Array, "..."]  # how many there are
    siblings: Int[Array, "..."]
    canvases: Int[Array, "... nodes"]  # the length of the canvas that is used if verification ends at each node


def best_tree(
    confidence: Float[Array, "canvas"], sibling_confidence: Float[Array, "siblings"], rate: Float[Array, ""], slots: int
) -> DraftTree:
    """The use of `slots`, beside the root's, that gives the most tokens in expectation from this pass and the next.

    A node is worth the chance that verification reaches it: the product of the confidences on its path. Slot j of a
    canvas, from 1, is worth the chance that verification ends at its node, times `rate`ʲ. A confidence of 0 marks
    a token that was not drafted.
    """
    longest = min(len(confidence), slots)
    most_siblings = min(len(sibling_confidence), slots - 1)
    nodes = jnp.arange(1 + longest + most_siblings)
    survives = jnp.cumulative_prod(jnp.minimum(confidence, _SUREST), include_initial=True)
    discounts = rate ** jnp.arange(1, longest + 1)

    def with_canvases(chain: Array, siblings: Array) -> tuple[DraftTree, Array]:
        """The best tree that has these nodes, and its worth."""
        is_sibling = (chain < nodes) & (nodes <= chain + siblings)
        reaches_chain = jnp.where(nodes <= chain, survives.take(nodes, mode="clip"), 0)
        reaches_sibling = jnp.where(is_sibling, sibling_confidence.take(nodes - chain - 1, mode="clip"), 0)
        reaches = reaches_chain + reaches_sibling
        goes_on = jnp.append(reaches_chain[1:], 0) + (nodes == 0) * reaches_sibling.sum()
        worth = jnp.outer(reaches - goes_on, discounts).ravel()

        # Worth falls along a canvas, so the best slots are the start of each.
        best, places = jax.lax.top_k(worth, min(slots, len(worth)))
        spare = slots - chain - siblings
        is_taken = (jnp.arange(len(best)) < spare) & (best > 0)
        canvases = (is_taken & (places // longest == nodes[:, None])).sum(1)
        is_possible = (spare >= 0) & ((reaches > 0).sum() == 1 + chain + siblings)
        return DraftTree(chain, siblings, canvases), is_possible * (reaches.sum() + (best * is_taken).sum())

    trees, worths = jax.vmap(with_canvases)(*jnp.indices((longest + 1, most_siblings + 1)).reshape(2, -1))
    return jax.tree.map(lambda candidates: candidates[worths.argmax()], trees)
