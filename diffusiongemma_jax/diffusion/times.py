"""Drawing a time for each canvas."""

from typing import Protocol

import flax.struct
import jax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.core.schema import bounded


class TimeSampler(Protocol):
    """The distribution of the time t at which a training canvas is noised."""

    def __call__(self, key: PRNGKeyArray, index: Int[Array, ""], batch_size: Int[Array, ""]) -> Float[Array, ""]:
        """The time of one canvas of the example at `index` in the whole batch."""


@register("times", "uniform")
@flax.struct.dataclass
class UniformTimes:
    """t ~ U[low, high]. A `skew` above 1 favours late times: the quantile u gives u^(1 / skew) of the range."""

    low: float = bounded(0.0, at_least=0, at_most=1)
    high: float = bounded(1.0, at_least=0, at_most=1)
    skew: float = bounded(1.0, above=0)

    def __call__(self, key: PRNGKeyArray, index: Array, batch_size: Array) -> Array:
        return self._at_quantile(jax.random.uniform(key))

    def _at_quantile(self, quantile: Array) -> Array:
        return self.low + (self.high - self.low) * quantile ** (1 / self.skew)


@register("times", "stratified")
@flax.struct.dataclass
class StratifiedTimes(UniformTimes):
    """Each example draws from its own equal slice of the quantiles, which lowers the variance of the loss."""

    def __call__(self, key: PRNGKeyArray, index: Array, batch_size: Array) -> Array:
        return self._at_quantile((index + jax.random.uniform(key)) / batch_size)
