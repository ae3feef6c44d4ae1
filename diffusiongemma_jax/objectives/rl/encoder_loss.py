"""The next-token loss that keeps AR mode, while RL or distillation trains the decoder."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from diffusiongemma_jax.model import Forward, Params, Transformer
from diffusiongemma_jax.objectives.rl.groups import Groups

UNSCORED = -1  # an action or a target, at a position that has none


class Replies(NamedTuple):
    """What the encoder's next-token loss reads."""

    tokens: Int[Any, "batch reply"]  # UNSCORED past the end, and throughout a reply that is left out
    starts: Int[Any, "batch"]  # where each is in the text that the encoder reads
    passed: Bool[Any, "batch"]

    @classmethod
    def of(cls, groups: Groups, has_signal: bool) -> "Replies":
        """If no other term has a signal, all are left out, so that the weights stay as they are."""
        tokens = np.full((len(groups.outputs), groups.batch.canvases[0].size), UNSCORED, np.int32)
        for row, output in enumerate(groups.outputs):
            if has_signal and groups.counted.flat[row]:
                tokens[row, : len(output.tokens)] = output.tokens
        return cls(tokens, np.asarray(groups.trajectories.state.requests.prompt_length), groups.passed.ravel())

    @property
    def total(self) -> float:
        """The loss's denominator."""
        return float(max((self.tokens != UNSCORED).sum(), 1))


def encoder_losses(
    model: Transformer,
    params: Params,
    encoded: Forward,
    reference: Params,
    reference_encoded: Forward,
    replies: Replies,
) -> Float[Array, "batch reply"]:
    """The encoder's loss, which keeps AR mode: the decoder shares its weights, and no other term asks what comes next.

    A reply that passed is its own target, as in rejection-sampling fine-tuning. Along any other, the target is the
    reference's next-token distribution, by the forward KL of knowledge distillation.
    """
    before = replies.starts[:, None] - 1 + jnp.arange(replies.tokens.shape[1])

    def predicting(encoded: Forward) -> Array:
        return jnp.take_along_axis(encoded.hidden, before[..., None], 1, mode="clip")

    next_token = model.next_token(
        params, predicting(encoded), replies.tokens, (reference, predicting(reference_encoded))
    )
    losses = jnp.where(replies.passed[:, None], next_token.cross_entropy, next_token.kl)
    return jnp.where(replies.tokens == UNSCORED, 0, losses)
