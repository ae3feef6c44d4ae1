"""Stage two's loss, at states that the sampler visited. docs/stage-two.md has the whole objective."""

from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from diffusiongemma_jax.model import Block, Transformer
from diffusiongemma_jax.model.transformer import Params
from diffusiongemma_jax.objectives.objective import Metrics, Totals
from diffusiongemma_jax.sampling.diffusion import Visit

UNSCORED = -1  # a target at a position that has none


class Visited(NamedTuple):
    """A row is one rollout, with some of its states. The weights carry the schedule and every exclusion."""

    tokens: Int[Any, "batch length"]  # the prompt and the reply's canvases but the last, then padding
    starts: Int[Any, "batch states"]  # where each state's canvas is in `tokens`
    visits: Visit
    counted: Float[Any, "batch"]  # 0 in a group that was dropped
    advantage: Float[Any, "batch states"]  # times the number of steps that the state stands for
    targets: Int[Any, "batch states canvas 2"]  # the group's best canvas, and the rollout's own from further on
    target_weights: Float[Any, "batch states 2"]
    entropy_weight: Float[Any, "batch states"]


@flax.struct.dataclass
class SdRl:
    """A clipped policy gradient, cross-entropy to two targets, entropy, and KL to `reference`."""

    clip: float = 0.2
    kl_weight: float = flax.struct.field(pytree_node=False, default=0.0)
    reference: Params | None = None

    def totals(self, batch: Visited, measure_kl: bool = True) -> Totals:
        """With no KL term, the reference runs only if `measure_kl`."""
        states = max(batch.counted.sum(), 1) * batch.starts.shape[1]
        actions = max((batch.visits.acted.sum((1, 2)) * batch.counted).sum(), 1)
        return {"states": float(states), "actions": float(actions), "measure_kl": measure_kl}

    def loss(
        self, params: Params, model: Transformer, batch: Visited, totals: Totals, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        """Draws nothing: old and new probabilities are of the same samples, from the same noise."""
        visits, shape = batch.visits, batch.visits.canvas.shape
        hidden = revisit(model, params, batch)
        # A state that was never visited has no temperature, and no weight.
        temperature = jnp.broadcast_to(jnp.where(visits.step > 0, visits.temperature, 1)[..., None], shape)
        by_position = (x.reshape(len(x), -1, *x.shape[3:]) for x in (temperature, visits.outcome, batch.targets))
        policy = model.policy(params, hidden, *by_position, self._referred(model, batch, hidden, totals))
        policy = jax.tree.map(lambda x: x.reshape(*shape, *x.shape[2:]), policy)

        def mean(values: Array) -> Array:
            """Over positions and states."""
            return (batch.counted[:, None, None] * values).sum() / (totals["states"] * shape[2])

        def per_action(values: Array) -> Array:
            return (batch.counted[:, None, None] * visits.acted * values).sum() / totals["actions"]

        ratio = jnp.exp(jnp.where(visits.acted, policy.log_prob - visits.log_prob, 0))
        advantage = batch.advantage[..., None]
        gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - self.clip, 1 + self.clip) * advantage)
        distilled = jnp.where(batch.targets == UNSCORED, 0, policy.cross_entropy) * batch.target_weights[:, :, None]
        terms = {
            "rl_loss": mean(advantage - gain),  # 0 while every ratio is 1
            "best_loss": mean(distilled[..., 0]),
            "ahead_loss": mean(distilled[..., 1]),
            "entropy_loss": mean(batch.entropy_weight[..., None] * policy.entropy),
        }
        off = jnp.abs(ratio - 1)
        metrics = terms | {"ratio_deviation": per_action(off), "clipped_share": per_action(off > self.clip)}
        loss = jnp.stack(list(terms.values())).sum()
        if self.reference is not None:
            metrics["kl"] = mean(policy.kl)
        return loss + self.kl_weight * metrics["kl"] if self.kl_weight else loss, metrics

    def _referred(
        self, model: Transformer, batch: Visited, hidden: Array, totals: Totals
    ) -> tuple[Params, Array] | None:
        if (reference := self.reference) is None:
            return None
        needed = True if self.kl_weight else totals["measure_kl"]
        return reference, jax.lax.cond(needed, lambda: revisit(model, reference, batch), lambda: jnp.zeros_like(hidden))


def revisit(model: Transformer, params: Params, batch: Visited) -> Float[Array, "batch positions width"]:
    """The decoder's pass at each state again, with a row's states end to end. They share one encoder pass."""
    rows, states, _ = batch.visits.canvas.shape
    encoded = model.forward(params, Block.encoder(batch.tokens)).kv
    cache = jax.tree.map(lambda kv: jnp.repeat(kv, states, 0), encoded)
    inputs = (batch.visits.canvas, batch.starts, batch.visits.conditioning)
    hidden = model.forward(params, Block.decoder(*(x.reshape(-1, *x.shape[2:]) for x in inputs)), cache).hidden
    return hidden.reshape(rows, -1, hidden.shape[-1])
