"""`objective=sft`: supervised fine-tuning, or training from scratch, on examples."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
from jaxtyping import Array, PRNGKeyArray

from diffusiongemma_jax.core.registry import is_built_in, register
from diffusiongemma_jax.data.batches import Batch
from diffusiongemma_jax.data.packing import Repacked, repack
from diffusiongemma_jax.diffusion.pytrees import build_traced
from diffusiongemma_jax.kernels.vocabulary import MOST_KEPT_LOGITS
from diffusiongemma_jax.model import Params, Transformer
from diffusiongemma_jax.objectives.context import TrainStep
from diffusiongemma_jax.objectives.denoising import Metrics, Sft, Totals
from diffusiongemma_jax.objectives.losses import Prediction, check_noise_suits
from diffusiongemma_jax.objectives.objective import Objective
from diffusiongemma_jax.objectives.workload import Passes, Workload

_LEAST_PACKED_WIDTH = 256


@register("objective", "sft")
@dataclass
class SftObjective(Objective):
    """The `Sft` loss, as the keys under `noise` and `sft` set it."""

    config_keys = ("noise.", "sft.")

    def setup(self) -> None:
        context = self.context
        noise = context.settings.noise
        options = context.settings.sft
        self.sft = Sft(
            schedule=context.build("schedule", noise.schedule, noise.schedule_args, "noise.schedule_args"),
            times=context.build("times", noise.times, noise.times_args, "noise.times_args"),
            encoder_weight=options.encoder_weight,
            self_conditioning_rate=options.self_conditioning_rate,
            corruption=context.corruption,
            denoising_loss=build_traced("loss", options.loss, options.loss_args, "sft.loss_args"),
        )
        context.components.append(("loss", options.loss))
        check_noise_suits(self.sft.denoising_loss, self.sft.corruption)

    def batches(self, items: Batch, step: TrainStep) -> list[Batch | Repacked]:
        step.metrics["tokens"] = int(items.lengths.sum())
        batch = repack(items) if self._repacks else items
        computed = batch.packed if isinstance(batch, Repacked) else batch
        step.passes += self._passes(computed, layers=3, head=3, first_pass=self.sft.self_conditioning_rate)
        return [batch]

    def totals(self, batch: Batch | Repacked) -> Totals:
        return self.sft.totals(batch.whole if isinstance(batch, Repacked) else batch)

    def loss(
        self, params: Params, model: Transformer, batch: Any, totals: Totals, key: PRNGKeyArray, reference: Any
    ) -> tuple[Array, Metrics]:
        return self.sft.loss(params, model, batch, totals, key)

    def workload(self, params: Params, batch: Batch) -> Workload:
        model = self.context.model
        train = self.context.settings.train
        rows, length = batch.tokens.shape
        reply = batch.canvases.size // rows
        logits = rows * reply * model.config.vocab_size // model.backend.shards("batch")
        keeps_logits = not train.remat and logits <= MOST_KEPT_LOGITS * train.microbatches
        return Workload(
            f"SFT on {rows} × ({length - reply:,} + {reply:,} tokens)",
            passes=self._passes(
                batch, 3 + train.remat, 3 if keeps_logits else 4, bool(self.sft.self_conditioning_rate)
            ),
            advice=["Lower data.max_prompt_tokens or data.max_canvases."],
        )

    def _passes(self, batch: Batch, layers: int, head: int, first_pass: float) -> list[Passes]:
        """`first_pass` is the share of the canvases that are also read for self-conditioning."""
        rows, length = batch.tokens.shape
        noisy = batch.canvases.size
        context = length + noisy // rows
        return [
            Passes(rows * length, length, layers, 0),
            Passes(noisy, context, layers, head * (1 + bool(self.sft.encoder_weight))),
            Passes(round(first_pass * noisy), context, 1, 2),
        ]

    @property
    def _traced_loss(self) -> Sft | None:
        """The whole loss as a pytree, if all of it is ours, and so is known to take traced numbers."""
        parts = (self, self.sft.schedule, self.sft.times, self.sft.corruption, self.sft.denoising_loss)
        return self.sft if all(map(is_built_in, parts)) else None

    @functools.cached_property
    def _repacks(self) -> bool:
        """Sequence packing costs one more compiled shape, which pays for a slow, whole step on one CPU."""
        context = self.context
        config = context.model.config
        return (
            not context.planning
            and jax.default_backend() == "cpu"
            and jax.device_count() == context.settings.train.microbatches == 1
            and config.width >= _LEAST_PACKED_WIDTH
            and not (self.data.vision or config.rope_grid.shape)  # Both read absolute positions.
            and type(self.sft.denoising_loss).__module__ == Prediction.__module__  # A user's loss may mix rows.
        )
