"""Which positions a denoising step accepts, and when a canvas is finished.

A rule sees one canvas; the sampler maps it over rows. Its fields are traced, so a new number does not compile again.
"""

from typing import Protocol

import flax.struct
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.kernels.belief import Belief


@flax.struct.dataclass
class Step:
    number: Int[Array, ""]  # from 1
    max_steps: Int[Array, ""]
    previous_argmax: Int[Array, "canvas"]  # −1 at the first step


@flax.struct.dataclass
class Decision:
    """Positions that neither take their sample nor keep their token get fresh noise."""

    accept: Bool[Array, "canvas"]
    keep: Bool[Array, "canvas"]


class AcceptRule(Protocol):
    def __call__(self, belief: Belief, step: Step, key: PRNGKeyArray) -> Decision: ...


class StopRule(Protocol):
    def __call__(self, belief: Belief, step: Step) -> Bool[Array, ""]: ...


@register("accept", "entropy_bound")
@flax.struct.dataclass
class EntropyBound:
    """Accepts the surest positions while their summed entropy, less the largest, fits the bound.

    Ben-Hamu et al., arXiv 2505.24857. A position that was accepted earlier has to earn its place again.
    """

    entropy_bound: float = 0.1

    def __call__(self, belief: Belief, step: Step, key: PRNGKeyArray) -> Decision:
        order = jnp.argsort(belief.entropy, stable=True)
        spent_before = jnp.cumulative_sum(belief.entropy[order], include_initial=True)[:-1]
        nowhere = jnp.zeros(len(order), bool)
        return Decision(accept=nowhere.at[order].set(spent_before <= self.entropy_bound), keep=nowhere)


@register("stop", "confident")
@flax.struct.dataclass
class Confident:
    """Stops once the mean tempered entropy is at most `stop_entropy`."""

    stop_entropy: float = 0.005

    def __call__(self, belief: Belief, step: Step) -> Array:
        return belief.entropy.mean() <= self.stop_entropy


@register("stop", "stable")
@flax.struct.dataclass
class Stable:
    """Stops once the argmax repeats at every position, which it cannot do at the first step."""

    def __call__(self, belief: Belief, step: Step) -> Array:
        return (belief.argmax == step.previous_argmax).all()


@register("stop", "confident_and_stable")
@flax.struct.dataclass
class ConfidentAndStable:
    """The report's rule."""

    stop_entropy: float = 0.005

    def __call__(self, belief: Belief, step: Step) -> Array:
        return Confident(self.stop_entropy)(belief, step) & Stable()(belief, step)


@register("stop", "never")
@flax.struct.dataclass
class Never:
    """Spends the whole step budget."""

    def __call__(self, belief: Belief, step: Step) -> Array:
        return jnp.asarray(False)
