"""Stage two's loss, at states that the sampler visited. docs/stage-two.md has the whole objective."""

import functools
from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from diffusiongemma_jax.kernels.policy import Policy
from diffusiongemma_jax.model import Block, Transformer
from diffusiongemma_jax.model.transformer import Params
from diffusiongemma_jax.objectives.objective import Metrics, Totals
from diffusiongemma_jax.parallel import processes
from diffusiongemma_jax.sampling.diffusion import Visit

UNSCORED = -1  # an action or a target, at a position that has none

# Clipping leaves a negative advantage's ratio unbounded. This bounds it (Ye et al., arXiv 1912.09729).
_HIGHEST_RATIO = 3.0


class Visited(NamedTuple):
    """A row is one rollout, with some of its states. The weights carry the schedule and every exclusion."""

    tokens: Int[Any, "batch length"]  # the prompt and the reply's canvases but the last, then padding
    starts: Int[Any, "batch states"]  # where each state's canvas is in `tokens`
    visits: Visit
    counted: Float[Any, "batch"]  # 0 in a group that was dropped
    actions: Int[Any, "batch states canvas actions"]  # the accepted samples, then any of the group's final canvases
    advantages: Float[Any, "batch states actions"]
    targets: Int[Any, "batch states canvas 2"]  # the group's best canvas, and the rollout's own from further on
    target_weights: Float[Any, "batch states 2"]
    entropy_weight: Float[Any, "batch"]
    old_log_probs: Any = None  # of `actions`, once `with_old_log_probs` has been called


@flax.struct.dataclass
class SdRl:
    """A clipped policy gradient, cross-entropy to two targets, entropy, and KL to `reference`."""

    clip: float = 0.2
    kl_weight: float = flax.struct.field(pytree_node=False, default=0.0)
    reference: Params | None = None

    def totals(self, batch: Visited, measure_kl: bool = True) -> Totals:
        """With no KL term, the reference runs only if `measure_kl`."""
        positions = max(batch.counted.sum(), 1) * batch.visits.canvas[0].size
        actions = max(((batch.actions != UNSCORED).sum((1, 2, 3)) * batch.counted).sum(), 1)
        return {"positions": float(positions), "actions": float(actions), "measure_kl": measure_kl}

    def loss(
        self, params: Params, model: Transformer, batch: Visited, totals: Totals, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        """Draws nothing: old and new probabilities are of the same tokens, given the same noise."""
        hidden = revisit(model, params, batch)
        policy = _policy(model, params, batch, hidden, self._referred(model, batch, hidden, totals))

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
        loss, off = jnp.stack(list(terms.values())).sum(), jnp.abs(ratio - 1)
        metrics = terms | {"ratio_deviation": share(off, "actions"), "clipped_share": share(off > self.clip, "actions")}
        if self.reference is not None:
            metrics["kl"] = share(policy.kl)
        return loss + self.kl_weight * metrics["kl"] if self.kl_weight else loss, metrics

    def _referred(
        self, model: Transformer, batch: Visited, hidden: Array, totals: Totals
    ) -> tuple[Params, Array] | None:
        if (reference := self.reference) is None:
            return None
        needed = True if self.kl_weight else totals["measure_kl"]
        return reference, jax.lax.cond(needed, lambda: revisit(model, reference, batch), lambda: jnp.zeros_like(hidden))


def with_old_log_probs(model: Transformer, params: Params, batch: Visited) -> Visited:
    """`params` made the rollouts. Their hidden states were kept, so only the head runs again."""
    old = processes.to_host(old_log_probs(model, params, batch._replace(tokens=None)))
    return batch._replace(old_log_probs=old, visits=batch.visits._replace(hidden=None))  # type: ignore[arg-type]


@functools.partial(jax.jit, static_argnames="model")
def old_log_probs(model: Transformer, params: Params, batch: Visited) -> Array:
    hidden = model.backend.constrain(batch.visits.hidden, "batch")
    return _policy(model, params, batch, hidden.reshape(len(hidden), -1, hidden.shape[-1]), None).log_prob


def revisit(model: Transformer, params: Params, batch: Visited) -> Float[Array, "batch positions width"]:
    """The decoder's pass at each state again, with a row's states end to end. They share one encoder pass."""
    rows, states, _ = batch.visits.canvas.shape
    encoded = model.forward(params, Block.encoder(batch.tokens)).kv
    cache = jax.tree.map(lambda kv: jnp.repeat(kv, states, 0), encoded)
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
