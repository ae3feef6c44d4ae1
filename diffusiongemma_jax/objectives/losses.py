"""What SFT minimises at each position of a noisy canvas."""

import math
from typing import NamedTuple, Protocol

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.core.schema import bounded
from diffusiongemma_jax.diffusion import Corruption, Masked, Schedule, Uniform, bound
from diffusiongemma_jax.model import Params, Transformer

_LEAST_ALPHA = 1e-3  # The rate tends to a constant at 0, and below this float32 loses it.
_MOST_ALPHA = 1 - 1e-6  # The odds are infinite at 1.


class Prediction(NamedTuple):
    """The decoder's reading of noisy canvases, laid end to end in each row. A `Loss` is a function of it."""

    model: Transformer
    params: Params
    corruption: Corruption
    schedule: Schedule
    hidden: Float[Array, "batch length width"]
    clean: Int[Array, "batch length"]
    noisy: Int[Array, "batch length"]
    time: Float[Array, "batch length"]

    @property
    def alpha(self) -> Float[Array, "batch length"]:
        """α(t), the chance that a token was kept."""
        return jax.vmap(jax.vmap(self.schedule.__call__))(self.time)

    @property
    def slope(self) -> Float[Array, "batch length"]:
        """−dα/dt."""
        return -jax.vmap(jax.vmap(jax.grad(self.schedule.__call__)))(self.time)

    def cross_entropy(self) -> Float[Array, "batch length"]:
        """−log p(clean token), from the streamed head."""
        return self.model.cross_entropy(self.params, self.hidden, self.clean)

    def logits(self) -> Float[Array, "batch length vocab"]:
        """All of them. Unlike the other methods, this takes memory for the whole vocabulary."""
        return self.model.logits(self.params, self.hidden)

    def unsettled_cross_entropy(self) -> Float[Array, "batch length"]:
        """`cross_entropy`, but 0 where the noisy token is certainly clean, as an unmasked one is."""
        return jnp.where(self.corruption.is_settled(self.noisy), 0, self.cross_entropy())

    def bound_rate(self) -> Float[Array, "batch length"]:
        """The negative ELBO's integrand over α."""
        alpha = jnp.clip(self.alpha, _LEAST_ALPHA, 1 - bound.LEAST_NOISE)
        vocab_size = self.model.config.vocab_size
        if type(self.corruption) is Masked:
            return bound.masked_rate(alpha, ~self.corruption.is_settled(self.noisy), self.cross_entropy())
        terms = self.model.mixture(self.params, self.hidden, self.clean, self.noisy, bound.odds(alpha, vocab_size))
        return bound.uniform_rate(alpha, vocab_size, self.clean == self.noisy, *terms)


class Loss(Protocol):
    """What `sft.loss` names: a function from a `Prediction` to the loss at each position."""

    def __call__(self, prediction: Prediction) -> Float[Array, "batch length"]: ...


@register("loss", "cross_entropy")
@flax.struct.dataclass
class CrossEntropy:
    """Cross-entropy on every position, corrupted or not, times t^late · (1 − t)^early scaled to a mean of 1."""

    late: float = bounded(0.0, static=True, at_least=0, at_most=100)
    early: float = bounded(0.0, static=True, at_least=0, at_most=100)

    def __call__(self, prediction: Prediction) -> Array:
        if not (self.late or self.early):
            return prediction.cross_entropy()
        log_mean = math.lgamma(self.late + 1) + math.lgamma(self.early + 1) - math.lgamma(self.late + self.early + 2)
        weight = prediction.time**self.late * (1 - prediction.time) ** self.early / math.exp(log_mean)
        return weight * prediction.cross_entropy()


@register("loss", "leave_one_out")
@flax.struct.dataclass
class LeaveOneOut:
    """Leave-one-out cross-entropy, for uniform noise (Gourevitch et al., arXiv 2605.22765).

    The noisy token's logit gains log(1 + Vα / (1 − α)) before the cross-entropy. That is all that the token says of
    itself, so the network is left to learn what the other positions say.
    """

    def __call__(self, prediction: Prediction) -> Array:
        odds = bound.odds(jnp.minimum(prediction.alpha, _MOST_ALPHA), prediction.model.config.vocab_size)
        # Raising one logit changes the softmax by a closed form, so the head is still streamed.
        noisy_probability = jnp.exp(-prediction._replace(clean=prediction.noisy).cross_entropy())
        log_normaliser = jnp.log1p(odds * noisy_probability)
        boost = jnp.where(prediction.clean == prediction.noisy, jnp.log1p(odds), 0)
        return prediction.cross_entropy() - boost + log_normaliser


@register("loss", "bound")
@flax.struct.dataclass
class Bound:
    """The negative ELBO, if times are uniform. Canvases with less than the least noise stand for its last step.

    Under uniform noise it reads every position of one pass, and takes the true α's boost off the noisy token's logit.
    That is a looser bound than `Elbo`.
    """

    def __call__(self, prediction: Prediction) -> Array:
        last_step = prediction.unsettled_cross_entropy() / bound.LEAST_NOISE
        return prediction.slope * jnp.where(
            1 - prediction.alpha < bound.LEAST_NOISE, last_step, prediction.bound_rate()
        )


def check_has_bound(corruption: Corruption) -> None:
    """Refuses a noise whose ELBO is not known."""
    if type(corruption) not in (Uniform, Masked):
        raise UsageError("The likelihood bound is known only for uniform and masked noise.")


def check_noise_suits(loss: Loss, corruption: Corruption) -> None:
    """Refuses a built-in loss whose formula does not hold for this noise."""
    if isinstance(loss, Bound):
        check_has_bound(corruption)
    if isinstance(loss, LeaveOneOut) and type(corruption) is not Uniform:
        raise UsageError("sft.loss=leave_one_out applies only to uniform noise. Use cross_entropy with any other.")
