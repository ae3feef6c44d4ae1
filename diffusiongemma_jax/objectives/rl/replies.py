"""The base of the published objectives that learn from finished replies, and not from the sampler's own states."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from diffusiongemma_jax.data.batches import Batch
from diffusiongemma_jax.data.prompts import Prompt
from diffusiongemma_jax.model import Params, Transformer
from diffusiongemma_jax.objectives.context import TrainStep
from diffusiongemma_jax.objectives.denoising import Metrics, Totals
from diffusiongemma_jax.objectives.rl.encoder_loss import Replies, encoder_losses
from diffusiongemma_jax.objectives.rl.groups import Groups
from diffusiongemma_jax.objectives.rl.noising import Noise, Reading
from diffusiongemma_jax.objectives.rl.objective import RolloutObjective
from diffusiongemma_jax.objectives.workload import Passes, Workload

Terms = dict[str, Float[Array, "batch"]]


class ReplyBatch(NamedTuple):
    """A row for each reply."""

    text: Batch
    weights: Float[Any, "batch"]  # in the mean over replies; 0 leaves one out
    given: Any  # the objective's own arrays, such as advantages
    replies: Replies | None = None  # None if the encoder has no loss


class ReplyObjective(RolloutObjective):
    """The loss is a weighted mean of `losses` over the replies, plus the encoder's loss, which keeps AR mode."""

    config_keys: ClassVar[tuple[str, ...]] = (*RolloutObjective.config_keys, "rollout.encoder_weight")

    def reply_batches(self, groups: Groups, step: TrainStep) -> Iterator[tuple[ReplyBatch, bool]]:
        """A batch for each update, and whether it has anything to teach."""
        raise NotImplementedError

    def losses(self, policy: Reading, reference: Reading | None, noise: Noise, given: Any) -> Terms:
        """Each term of the loss for each reply, with its weight."""
        raise NotImplementedError

    def decoder_passes(self) -> float:
        """In an update, for counting FLOPs. One with a gradient counts as three."""
        raise NotImplementedError

    @property
    def encoder_weight(self) -> float:
        return self.context.settings.rollout.encoder_weight

    @property
    def reads_whole_reply(self) -> bool:
        return bool(self.encoder_weight)

    @property
    def uses_reference(self) -> bool:
        return bool(self.encoder_weight)

    def writer(self, step: TrainStep) -> Params:
        """The weights that write the replies."""
        return self._teacher(step)

    def batches(self, items: Sequence[Prompt], step: TrainStep) -> Iterator[ReplyBatch]:
        groups = self.roll_out(items, step, self.writer(step))
        step.passes += self._passes(groups.batch, sum(output.forwards for output in groups.outputs))
        for batch, has_signal in self.reply_batches(groups, step):
            yield batch._replace(replies=Replies.of(groups, has_signal)) if self.encoder_weight else batch

    def totals(self, batch: ReplyBatch) -> Totals:
        totals = {"weight": float(max(batch.weights.sum(), 1))}
        return totals if batch.replies is None else totals | {"reply_tokens": batch.replies.total}

    def loss(
        self, params: Params, model: Transformer, batch: ReplyBatch, totals: Totals, key: PRNGKeyArray, reference: Any
    ) -> tuple[Array, Metrics]:
        policy = Reading.of(model, params, batch.text, self.reads_whole_reply)
        anchor = None if reference is None else Reading.of(model, reference, batch.text, self.reads_whole_reply)
        terms = self.losses(policy, anchor, self.noise(batch.text, key), batch.given)
        metrics = {name: batch.weights @ values / totals["weight"] for name, values in terms.items()}
        loss = jnp.stack(list(metrics.values())).sum()
        if batch.replies is not None and anchor is not None:
            losses = encoder_losses(model, params, policy.encoded, reference, anchor.encoded, batch.replies)
            metrics["encoder_loss"] = losses.sum() / totals["reply_tokens"]
            loss = loss + self.encoder_weight * metrics["encoder_loss"]
        return loss, metrics

    def noise(self, text: Batch, key: PRNGKeyArray) -> Noise:
        return Noise(self.context.corruption, self.data.tokenizer.stop_tokens, self.context.model.config, text, key)

    def workload(self, params: Params, batch: ReplyBatch) -> Workload:
        """With rollouts that take their whole budget."""
        rows, canvases, size = batch.text.canvases.shape
        forwards = rows * canvases * getattr(self.sampler, "max_steps", size)
        return super().workload(params, batch)._replace(passes=self._passes(batch.text, forwards))

    def _passes(self, text: Batch, forwards: int) -> list[Passes]:
        """Of a step whose rollouts take so many `forwards` in all."""
        rows, length = text.tokens.shape
        size = text.canvases.shape[2]
        pass_tokens = getattr(self.sampler, "pass_tokens", size if self.sampler.denoises else 1)
        encoded = length if self.reads_whole_reply else length - size
        decoded = round(self.decoder_passes() * self.updates * text.canvases.size)
        return [
            Passes(forwards * pass_tokens, length, 1, 2),
            Passes(rows * encoded * self.updates, length, 3 + self.uses_reference, 0),
            Passes(decoded, length, 1, 1),
            Passes(text.canvases.size * self.updates, 0, 0, 6 * self.reads_whole_reply),
        ]
