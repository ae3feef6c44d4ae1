"""Which positions a denoising step accepts. Under masked noise, each ranking rule unmasks at least one a step."""

import flax.struct
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.core.schema import bounded
from diffusiongemma_jax.kernels.belief import Belief
from diffusiongemma_jax.sampling.rules import Decision, Step


@register("accept", "entropy_bound")
@flax.struct.dataclass
class EntropyBound:
    """The EB-Sampler: accepts the surest positions while their summed entropy, less the largest, fits the bound.

    Ben-Hamu et al., arXiv 2505.24857. Under uniform noise, every position is ranked again at each step.
    """

    entropy_bound: float = SamplerSettings.entropy_bound

    def __call__(self, belief: Belief, step: Step, key: PRNGKeyArray) -> Decision:
        order = jnp.argsort(belief.entropy, stable=True)
        spent_before = jnp.cumulative_sum(belief.entropy[order], include_initial=True)[:-1]
        return _accepting(jnp.zeros(len(order), bool).at[order].set(spent_before <= self.entropy_bound))


@register("accept", "confidence")
@flax.struct.dataclass
class Confidence:
    """Accepts where the likeliest token has at least this probability, and always the surest position."""

    threshold: float = bounded(0.9, at_least=0, at_most=1)

    def __call__(self, belief: Belief, step: Step, key: PRNGKeyArray) -> Decision:
        return _at_least(jnp.exp(belief.top_log_probs[:, 0]), self.threshold, step)


@register("accept", "margin")
@flax.struct.dataclass
class Margin:
    """Accepts where the two likeliest tokens' probabilities are this far apart, and always the widest gap."""

    threshold: float = bounded(0.8, at_least=0, at_most=1)

    def __call__(self, belief: Belief, step: Step, key: PRNGKeyArray) -> Decision:
        first, second = jnp.exp(belief.top_log_probs).T
        return _at_least(first - second, self.threshold, step)


@register("accept", "fixed")
@flax.struct.dataclass
class FixedNumber:
    """Accepts the n · `count` positions of lowest entropy at step n. A count of 0 spreads them over the budget."""

    count: int = bounded(0, at_least=0)

    def __call__(self, belief: Belief, step: Step, key: PRNGKeyArray) -> Decision:
        pinned = jnp.sum(step.pinned)  # They rank first, and take none of the quota.
        rank = jnp.argsort(jnp.argsort(jnp.where(step.settled, -1, belief.entropy), stable=True)) - pinned
        evenly = -(-(len(rank) - pinned) * step.number // step.max_steps)
        return _accepting(rank < jnp.where(self.count, jnp.minimum(self.count, len(rank)) * step.number, evenly))


def _at_least(score: Float[Array, "canvas"], threshold: float, step: Step) -> Decision:
    surest = jnp.argmax(jnp.where(step.settled, -1, score))
    return _accepting((score >= threshold).at[surest].set(True))


def _accepting(accept: Bool[Array, "canvas"]) -> Decision:
    return Decision(accept=accept, keep=jnp.zeros_like(accept))
