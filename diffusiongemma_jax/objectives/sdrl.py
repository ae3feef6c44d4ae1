"""Stage two's loss, at states that the sampler visited. docs/stage-two.md has the whole objective."""

import functools
from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from diffusiongemma_jax.core.settings import Settings
from diffusiongemma_jax.kernels.policy import Policy
from diffusiongemma_jax.model import Block, Forward, Transformer
from diffusiongemma_jax.model.transformer import Params
from diffusiongemma_jax.objectives.objective import Metrics, Totals
from diffusiongemma_jax.parallel import processes
from diffusiongemma_jax.sampling.diffusion import Visit

UNSCORED = -1  # an action or a target, at a position that has none

# Clipping leaves a negative advantage's ratio unbounded. This bounds it (Ye et al., arXiv 1912.09729).
_HIGHEST_RATIO = 3.0


class Replies(NamedTuple):
    """What the encoder's next-token loss reads."""

    tokens: Int[Any, "batch reply"]  # UNSCORED past the end, and throughout a reply that is left out
    starts: Int[Any, "batch"]  # where each is in `Visited.tokens`
    passed: Bool[Any, "batch"]


class Visited(NamedTuple):
    """A row is one rollout, with some of its states. The weights carry the schedule and every exclusion."""

    tokens: Int[Any, "batch length"]  # the prompt, the reply and padding; the last canvas only with `replies`
    starts: Int[Any, "batch states"]  # where each state's canvas is in `tokens`
    visits: Visit
    counted: Float[Any, "batch"]  # 0 in a group that was dropped
    actions: Int[Any, "batch states canvas actions"]  # the accepted samples, then any of the group's final canvases
    advantages: Float[Any, "batch states actions"]
    targets: Int[Any, "batch states canvas 2"]  # the group's best canvas, and the rollout's own from further on
    target_weights: Float[Any, "batch states 2"]
    entropy_weight: Float[Any, "batch"]
    replies: Replies | None = None  # None if the encoder has no loss
    old_log_probs: Any = None  # of `actions`, once `with_old_log_probs` has been called


@flax.struct.dataclass
class SdRl:
    """A clipped policy gradient, cross-entropy to two targets, entropy, KL to `reference`, and the encoder's loss."""

    clip: float = 0.2
    kl_weight: float = flax.struct.field(pytree_node=False, default=0.0)
    encoder_weight: float = flax.struct.field(pytree_node=False, default=0.0)
    measure_kl: bool = flax.struct.field(pytree_node=False, default=True)
    reference: Params | None = None

    @classmethod
    def of(cls, settings: Settings) -> "SdRl":
        """The objective of a run. Its trainer supplies `reference`."""
        return cls(
            settings.rl.clip, settings.rl.kl_weight, settings.rollout.encoder_weight, settings.rollout.measure_kl
        )

    def totals(self, batch: Visited, is_logged: bool = True) -> Totals:
        """The denominators of a whole batch. With no KL term, the reference's decoder runs only if `is_logged`."""
        positions = max(batch.counted.sum(), 1) * batch.visits.canvas[0].size
        actions = max(((batch.actions != UNSCORED).sum((1, 2, 3)) * batch.counted).sum(), 1)
        totals = {"positions": float(positions), "actions": float(actions), "is_logged": is_logged}
        if batch.replies is not None:
            totals["reply_tokens"] = float(max((batch.replies.tokens != UNSCORED).sum(), 1))
        return totals

    def loss(
        self, params: Params, model: Transformer, batch: Visited, totals: Totals, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        """Draws nothing: old and new probabilities are of the same tokens, given the same noise."""
        encoded = encode(model, params, batch)
        hidden = revisit(model, params, batch, encoded)
        reference_encoded = encode(model, self.reference, batch) if self.reference and self.encoder_weight else None
        reference = self._reference_at_states(model, batch, reference_encoded, hidden, totals)
        policy = _policy(model, params, batch, hidden, reference)

        def share(values: Array, of: str = "positions") -> Array:
            return batch.counted @ values.reshape(len(values), -1).sum(1) / totals[of]

        log_ratio = jnp.where(batch.actions == UNSCORED, 0, policy.log_prob - batch.old_log_probs)
        ratio = jnp.exp(jnp.minimum(log_ratio, jnp.log(_HIGHEST_RATIO)))
        advantage = batch.advantages[:, :, None]
        gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - self.clip, 1 + self.clip) * advantage)
        distilled = jnp.where(batch.targets == UNSCORED, 0, policy.cross_entropy) * batch.target_weights[:, :, None]
        terms = {
            "rl_loss": share(advantage - gain),  # 0 while every ratio is 1
            "best_loss": share(distilled[..., 0]),
            "ahead_loss": share(distilled[..., 1]),
            "entropy_loss": share(batch.entropy_weight[:, None, None] * policy.entropy),
        }
        loss = jnp.stack(list(terms.values())).sum()
        off = jnp.abs(ratio - 1)
        metrics = terms | {"ratio_deviation": share(off, "actions"), "clipped_share": share(off > self.clip, "actions")}
        if reference is not None:
            metrics["kl"] = share(policy.kl)
        if self.kl_weight:
            loss = loss + self.kl_weight * metrics["kl"]
        if self.encoder_weight:
            assert batch.replies is not None and self.reference is not None and reference_encoded is not None
            losses = next_token_losses(model, params, encoded, self.reference, reference_encoded, batch.replies)
            metrics["encoder_loss"] = share(losses, "reply_tokens")
            loss = loss + self.encoder_weight * metrics["encoder_loss"]
        return loss, metrics

    def _reference_at_states(
        self, model: Transformer, batch: Visited, encoded: Forward | None, hidden: Array, totals: Totals
    ) -> tuple[Params, Array] | None:
        """The reference's weights and its decoder's hidden states, if KL is wanted."""
        reference = self.reference
        if reference is None or not (self.kl_weight or self.measure_kl):
            return None

        def decode() -> Array:
            return revisit(model, reference, batch, encoded or encode(model, reference, batch))

        is_needed = True if self.kl_weight else totals["is_logged"]
        return reference, jax.lax.cond(is_needed, decode, lambda: jnp.zeros_like(hidden))


def next_token_losses(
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


def with_old_log_probs(model: Transformer, params: Params, batch: Visited) -> Visited:
    """`params` made the rollouts. Their hidden states were kept, so only the head runs again."""
    old = processes.to_host(old_log_probs(model, params, without_text(batch)))
    return batch._replace(old_log_probs=old, visits=batch.visits._replace(hidden=None))  # type: ignore[arg-type]


def without_text(batch: Visited) -> Visited:
    """For `old_log_probs`, which would otherwise compile again for each length of text."""
    return batch._replace(tokens=None, replies=None)


@functools.partial(jax.jit, static_argnames="model")
def old_log_probs(model: Transformer, params: Params, batch: Visited) -> Array:
    """The log-probability of each action, from the hidden states that the rollouts kept."""
    hidden = model.backend.constrain(batch.visits.hidden, "batch")
    return _policy(model, params, batch, hidden.reshape(len(hidden), -1, hidden.shape[-1]), None).log_prob


def encode(model: Transformer, params: Params, batch: Visited) -> Forward:
    """One causal pass over each rollout's text, which all its states share."""
    return model.forward(params, Block.encoder(batch.tokens))


def revisit(
    model: Transformer, params: Params, batch: Visited, encoded: Forward
) -> Float[Array, "batch positions width"]:
    """The decoder's pass at each state again, with a row's states end to end."""
    rows, states, canvas_length = batch.visits.canvas.shape
    context = batch.tokens.shape[1] - (0 if batch.replies is None else canvas_length)  # No state sees the last canvas.
    cache = jax.tree.map(lambda kv: jnp.repeat(kv[:, :context], states, 0), encoded.kv)
    canvas, conditioning = (x.reshape(-1, *x.shape[2:]) for x in (batch.visits.canvas, batch.visits.conditioning))
    hidden = model.forward(params, Block.decoder(canvas, batch.starts.ravel(), conditioning), cache).hidden
    return hidden.reshape(rows, -1, hidden.shape[-1])


def _policy(
    model: Transformer, params: Params, batch: Visited, hidden: Array, reference: tuple[Params, Array] | None
) -> Policy:
    """With its positions as [batch, states, canvas]."""
    shape = batch.visits.canvas.shape
    temperature = jnp.broadcast_to(batch.visits.temperature[..., None], shape)
    temperature, actions, targets = (
        x.reshape(len(x), -1, *x.shape[3:]) for x in (temperature, batch.actions, batch.targets)
    )
    policy = model.policy(params, hidden, temperature, actions, targets, reference)
    return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[2:]), policy)
