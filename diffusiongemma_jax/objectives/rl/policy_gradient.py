"""What the policy gradients on finished replies share: advantages, and the old policy's log-probabilities."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from diffusiongemma_jax.data.batches import Batch
from diffusiongemma_jax.model import Params
from diffusiongemma_jax.objectives.context import TrainStep
from diffusiongemma_jax.objectives.rl.groups import Groups
from diffusiongemma_jax.objectives.rl.noising import Noise, Reading
from diffusiongemma_jax.objectives.rl.replies import ReplyBatch, ReplyObjective


class Credited(NamedTuple):
    advantages: Float[Any, "batch"]
    old_log_probs: Any = None  # None in a run with one update a step, where the old policy is the current one

    def log_ratio(self, log_probs: Array) -> Array:
        return log_probs - (jax.lax.stop_gradient(log_probs) if self.old_log_probs is None else self.old_log_probs)


@dataclass
class PolicyGradient(ReplyObjective):
    """The replies of a group get the same noise, so the gradients of the tokens on which they agree tend to cancel."""

    advantage: str = "rloo"
    advantage_args: dict[str, Any] = field(default_factory=dict)

    has_ratio: ClassVar[bool] = True
    averages_tokens: ClassVar[bool] = True  # False gives a long reply no more weight than a short one.

    def log_probs(self, reading: Reading, noise: Noise) -> Array:
        """What stands in for the policy's, with the batch as its first axis. The old policy is scored by it too."""
        raise NotImplementedError

    def setup(self) -> None:
        super().setup()
        self._check_has_peers()
        key = "objective_args.advantage_args"
        self._advantage = self.context.build("advantage", self.advantage, self.advantage_args, key)

    def reply_batches(self, groups: Groups, step: TrainStep) -> Iterator[tuple[ReplyBatch, bool]]:
        text = groups.batch._replace(index=groups.batch.index // groups.counted.shape[1])
        weights = groups.counted.ravel() * (text.lengths.sum(1) if self.averages_tokens else 1)
        advantages = self._advantage(groups.rewards).ravel().astype(np.float32)
        for key in step.keys:
            old = self._old_log_probs(step.params(), text, key) if self._keeps_old else None
            yield ReplyBatch(text, weights.astype(np.float32), Credited(advantages, old)), bool(advantages.any())

    @property
    def _keeps_old(self) -> bool:
        return self.has_ratio and self.updates > 1

    @functools.cached_property
    def _old_log_probs(self) -> Callable[[Params, Batch, PRNGKeyArray], Array]:
        def old_log_probs(params: Params, text: Batch, key: PRNGKeyArray) -> Array:
            reading = Reading.of(self.context.model, params, text, self.reads_whole_reply)
            return self.log_probs(reading, self.noise(text, key))

        return jax.jit(old_log_probs)


def k3(log_probs: Array, reference_log_probs: Array) -> Array:
    """GRPO's estimate of the KL from one token: r − log r − 1, where r is p of the reference over p of the policy."""
    log_ratio = jnp.minimum(reference_log_probs - log_probs, 20)  # or one unlikely token would overflow
    return jnp.expm1(log_ratio) - log_ratio
