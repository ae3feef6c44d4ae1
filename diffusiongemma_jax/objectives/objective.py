"""What the training loop asks of an objective."""

from typing import Any, Protocol

from jaxtyping import Array, Float, PRNGKeyArray

from diffusiongemma_jax.model.transformer import Params, Transformer

Totals = dict[str, Any]
Metrics = dict[str, Array]


class Objective(Protocol):
    def totals(self, batch: Any) -> Totals:
        """The denominators of the whole batch, counted on the host before it is cut into microbatches."""

    def loss(
        self, params: Params, model: Transformer, batch: Any, totals: Totals, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        """A microbatch's share of the loss and of each metric. The shares of a batch add up; nothing is averaged."""
