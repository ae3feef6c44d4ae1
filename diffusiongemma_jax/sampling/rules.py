"""What a sampler's rules see and decide, and the rules for when a canvas is finished.

A rule sees one canvas; the sampler maps it over rows. Its fields are traced, so a new number does not compile again.
"""

from typing import Protocol

import flax.struct
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.diffusion import Corruption, Uniform
from diffusiongemma_jax.kernels.belief import Belief


@flax.struct.dataclass
class Step:
    number: Int[Array, ""]  # from 1
    max_steps: Int[Array, ""]
    previous_argmax: Int[Array, "canvas"]  # −1 at the first step
    canvas: Int[Array, "canvas"] = 0  # type: ignore[assignment]  # what the decoder read
    corruption: Corruption = flax.struct.field(default_factory=Uniform)
    vocab_size: int = flax.struct.field(pytree_node=False, default=0)
    pinned: Bool[Array, "canvas"] = False  # type: ignore[assignment]  # fixed by the user, or verified

    @property
    def settled(self) -> Bool[Array, "canvas"]:
        """Tokens that stay whatever is decided. The belief there is certain of them."""
        return self.pinned | self.corruption.is_settled(jnp.broadcast_to(self.canvas, self.previous_argmax.shape))


@flax.struct.dataclass
class Decision:
    """Positions that neither take their sample nor keep their token get fresh noise."""

    accept: Bool[Array, "canvas"]
    keep: Bool[Array, "canvas"]


class AcceptRule(Protocol):
    def __call__(self, belief: Belief, step: Step, key: PRNGKeyArray) -> Decision: ...


class StopRule(Protocol):
    def __call__(self, belief: Belief, step: Step) -> Bool[Array, ""]: ...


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
