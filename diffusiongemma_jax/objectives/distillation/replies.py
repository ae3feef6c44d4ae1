"""The bases of distillation on finished replies: which replies are learnt from, and a teacher that is renewed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from diffusiongemma_jax.core.schema import bounded
from diffusiongemma_jax.model import Params
from diffusiongemma_jax.objectives.context import TrainStep
from diffusiongemma_jax.objectives.rl.collapse import none_is_distilled
from diffusiongemma_jax.objectives.rl.groups import Groups
from diffusiongemma_jax.objectives.rl.noising import Noised, Reading
from diffusiongemma_jax.objectives.rl.replies import ReplyBatch, ReplyObjective


class ReplyDistillation(ReplyObjective):
    """With a reward, it learns from the replies that pass. With none, from all that are not repetition loops."""

    needs_reward: ClassVar[bool] = False

    def given(self, step: TrainStep, rows: int) -> Any:
        """What `losses` gets."""
        return None

    def setup(self) -> None:
        super().setup()
        self.monitor.if_none_pass = none_is_distilled(self.context.settings.reward.threshold)
        if not self.rewards.weights:
            self.context.refuse_idle("without a reward", "reward.")

    def reply_batches(self, groups: Groups, step: TrainStep) -> Iterator[tuple[ReplyBatch, bool]]:
        is_learnt = (~groups.loops if groups.rewards is None else groups.passed).ravel()
        batch = ReplyBatch(groups.batch, is_learnt.astype(np.float32), self.given(step, len(is_learnt)))
        for _ in range(self.updates):
            yield batch, bool(is_learnt.any())


@dataclass
class DistillationInRounds(ReplyDistillation):
    """The teacher is the reference, and writes the replies. After each round, the student takes its place."""

    rounds: int = bounded(5, at_least=1, at_most=30)
    first_steps: int = bounded(32, at_least=2)  # The teacher's step in time is 1 over this, and doubles each round.
    kl: Literal["reverse", "forward"] = "reverse"  # The reverse is KL(student ‖ teacher), as in both papers' code.

    @property
    def uses_reference(self) -> bool:
        return True

    @property
    def reference_every(self) -> int:
        """A run that is made longer gains rounds. To stretch them would give a teacher an earlier round's step."""
        return -(-self.state.get("planned_steps", self.context.settings.train.steps) // self.rounds)

    def writer(self, step: TrainStep) -> Params:
        return step.params("reference")

    def given(self, step: TrainStep, rows: int) -> Float[np.ndarray, "batch 1"]:
        """The teacher's step in time, which is at most a half."""
        self.state.setdefault("planned_steps", step.total)
        finished = (step.number - 1) // self.reference_every
        step.metrics["round"] = finished + 1
        return np.full((rows, 1), min(2**finished / self.first_steps, 0.5), np.float32)

    def divergence(self, student: Reading, own: Array, teacher: Reading, target: Array, noised: Noised) -> Array:
        """Between the distributions of two hidden states, at each position. It is exact over the whole vocabulary."""
        model = student.model
        if self.kl == "forward":
            return model.next_token(student.params, own, noised.clean, (teacher.params, target)).kl
        tokens = noised.clean[..., None]
        return model.policy(
            student.params, own, jnp.ones(noised.clean.shape), tokens, tokens, (teacher.params, target)
        ).kl
