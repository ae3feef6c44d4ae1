"""The loss of SD·RL, at states that the sampler visited. docs/rl.md has the whole objective."""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from diffusiongemma_jax.kernels.policy import Policy
from diffusiongemma_jax.model import Block, Forward, Params, Patches, Transformer
from diffusiongemma_jax.objectives.denoising import Metrics, Totals
from diffusiongemma_jax.objectives.rl.encoder_loss import UNSCORED, Replies, encoder_losses
from diffusiongemma_jax.objectives.rl.policy_losses import PolicyLoss, Ppo, bounded_ratio
from diffusiongemma_jax.sampling.diffusion import Transition

BEST = 0  # of a state's targets: the group's best finished canvas
AHEAD = 1  # and the rollout's own canvas from further on


class StateBatch(NamedTuple):
    """A row is one rollout, with some of its states. The weights carry the schedule and every exclusion."""

    tokens: Int[Any, "batch length"]  # the prompt, the reply and padding; the last canvas only with `replies`
    starts: Int[Any, "batch states"]  # where each state's canvas is in `tokens`
    transitions: Transition
    counted: Float[Any, "batch"]  # 0 in a group that was dropped
    actions: Int[Any, "batch states canvas actions"]  # the accepted samples, then any of the group's final canvases
    advantages: Float[Any, "batch states actions"]
    targets: Int[Any, "batch states canvas 2"]  # `BEST` and `AHEAD`
    target_weights: Float[Any, "batch states 2"]
    entropy_weight: Float[Any, "batch"]
    previous_entropy: Float[Any, "batch states"]  # a position's, at the step before
    patches: Patches | None = None  # of the prompts' images
    replies: Replies | None = None  # None if the encoder has no loss
    old_log_probs: Any = None  # of `actions`, once `with_old_log_probs` has been called


@dataclass(frozen=True)
class SdRl:
    """The mean, over states and their positions, of

        policy loss + cross-entropy to two targets + entropy + kl_weight · KL(p ‖ the reference's p)

    plus `encoder_weight` times the encoder's next-token loss. The batch holds the weights of the first three terms.
    """

    policy_loss: PolicyLoss = field(default_factory=Ppo)
    kl_weight: float = 0.0
    encoder_weight: float = 0.0
    measure_kl: bool = True

    def totals(self, batch: StateBatch, is_logged: bool = True) -> Totals:
        """The denominators of a whole batch. With no KL term, the reference's decoder runs only if `is_logged`."""
        positions = max(batch.counted.sum(), 1) * batch.transitions.canvas[0].size
        actions = max(((batch.actions != UNSCORED).sum((1, 2, 3)) * batch.counted).sum(), 1)
        totals = {"positions": float(positions), "actions": float(actions), "is_logged": is_logged}
        if batch.replies is not None:
            totals["reply_tokens"] = batch.replies.total
        return totals

    def loss(
        self, params: Params, model: Transformer, batch: StateBatch, totals: Totals, key: PRNGKeyArray, reference: Any
    ) -> tuple[Float[Array, ""], Metrics]:
        """Draws nothing: old and new probabilities are of the same tokens, given the same noise."""
        encoded = encode(model, params, batch)
        hidden = decode(model, params, batch, encoded)
        reference_encoded = encode(model, reference, batch) if self.encoder_weight else None
        has_kl = reference is not None and bool(self.kl_weight or self.measure_kl)

        def decode_reference() -> Array:
            return decode(model, reference, batch, reference_encoded or encode(model, reference, batch))

        compared = None
        if has_kl:
            is_needed = True if self.kl_weight else totals["is_logged"]
            compared = reference, jax.lax.cond(is_needed, decode_reference, lambda: jnp.zeros_like(hidden))
        policy = _policy(model, params, batch, hidden, compared)

        def mean(values: Array, over: str = "positions") -> Array:
            return batch.counted @ values.reshape(len(values), -1).sum(1) / totals[over]

        log_ratio = jnp.where(batch.actions == UNSCORED, 0, policy.log_prob - batch.old_log_probs)
        distilled = distillation_losses(policy, batch)
        metrics = {
            "rl_loss": mean(self.policy_loss(log_ratio, batch.advantages[:, :, None])),
            "best_loss": mean(distilled[..., BEST]),
            "ahead_loss": mean(distilled[..., AHEAD]),
            "entropy_loss": mean(batch.entropy_weight[:, None, None] * self.entropy_losses(model, policy, batch)),
        }
        loss = jnp.stack(list(metrics.values())).sum()

        deviation = jnp.abs(bounded_ratio(log_ratio) - 1)
        metrics["ratio_deviation"] = mean(deviation, "actions")
        metrics["clipped_share"] = mean(deviation > getattr(self.policy_loss, "clip", jnp.inf), "actions")
        if has_kl:
            metrics["kl"] = mean(policy.kl)
        if self.kl_weight:
            loss = loss + self.kl_weight * metrics["kl"]
        if reference_encoded is not None and batch.replies is not None:
            losses = encoder_losses(model, params, encoded, reference, reference_encoded, batch.replies)
            metrics["encoder_loss"] = mean(losses, "reply_tokens")
            loss = loss + self.encoder_weight * metrics["encoder_loss"]
        return loss, metrics

    def entropy_losses(
        self, model: Transformer, policy: Policy, batch: StateBatch
    ) -> Float[Array, "batch states canvas"]:
        """What `batch.entropy_weight` multiplies."""
        return policy.entropy


def distillation_losses(policy: Policy, batch: StateBatch) -> Float[Array, "batch states canvas 2"]:
    """Weighted cross-entropy to each target, at τ = 1."""
    return jnp.where(batch.targets == UNSCORED, 0, policy.cross_entropy) * batch.target_weights[:, :, None]


def with_old_log_probs(model: Transformer, params: Params, batch: StateBatch) -> StateBatch:
    """`params` made the rollouts. Their hidden states were kept, so only the head runs again."""
    without_text = batch._replace(tokens=None, patches=None, replies=None)  # or each length of text would be compiled
    transitions = batch.transitions._replace(hidden=None)  # type: ignore[arg-type]
    return batch._replace(old_log_probs=old_log_probs(model, params, without_text), transitions=transitions)


@functools.partial(jax.jit, static_argnames="model")
def old_log_probs(model: Transformer, params: Params, batch: StateBatch) -> Array:
    """The log-probability of each action, from the hidden states that the rollouts kept."""
    hidden = model.backend.constrain(batch.transitions.hidden, "batch")
    return _policy(model, params, batch, hidden.reshape(len(hidden), -1, hidden.shape[-1]), None).log_prob


def encode(model: Transformer, params: Params, batch: StateBatch) -> Forward:
    """One causal pass over each rollout's text, which all its states share."""
    images = None if batch.patches is None else model.encode_images(params, batch.patches)
    return model.forward(params, Block.encoder(batch.tokens, 0, images))


def decode(
    model: Transformer, params: Params, batch: StateBatch, encoded: Forward
) -> Float[Array, "batch positions width"]:
    """The decoder's pass at each state again, with a row's states end to end."""
    rows, states, canvas_length = batch.transitions.canvas.shape
    context = batch.tokens.shape[1] - (0 if batch.replies is None else canvas_length)  # No state sees the last canvas.
    cache = jax.tree.map(lambda kv: jnp.repeat(kv[:, :context], states, 0), encoded.kv)
    canvas, conditioning = (
        x.reshape(-1, *x.shape[2:]) for x in (batch.transitions.canvas, batch.transitions.conditioning)
    )
    hidden = model.forward(params, Block.decoder(canvas, batch.starts.ravel(), conditioning), cache).hidden
    return hidden.reshape(rows, -1, hidden.shape[-1])


def _policy(
    model: Transformer, params: Params, batch: StateBatch, hidden: Array, reference: tuple[Params, Array] | None
) -> Policy:
    """With its positions as [batch, states, canvas]."""
    shape = batch.transitions.canvas.shape
    temperature = jnp.broadcast_to(batch.transitions.temperature[..., None], shape)
    temperature, actions, targets = (
        x.reshape(len(x), -1, *x.shape[3:]) for x in (temperature, batch.actions, batch.targets)
    )
    policy = model.policy(params, hidden, temperature, actions, targets, reference)
    return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[2:]), policy)
