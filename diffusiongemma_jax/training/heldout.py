"""Held-out loss by noise level, and a task's score, during training."""

import functools

import jax
import numpy as np
from jaxtyping import Array

from diffusiongemma_jax.data.batches import Batch, Row, collate
from diffusiongemma_jax.diffusion import UniformTimes
from diffusiongemma_jax.evaluation.scores import evaluate
from diffusiongemma_jax.lm import LanguageModel
from diffusiongemma_jax.model import Transformer
from diffusiongemma_jax.model.transformer import Params
from diffusiongemma_jax.objectives import Sft
from diffusiongemma_jax.objectives.objective import Metrics, Totals
from diffusiongemma_jax.training.experiment import Experiment

# Chances of corruption, not times, so that runs with different schedules can be compared.
NOISE_LEVELS = (0.1, 0.3, 0.5, 0.7, 0.9)


@functools.partial(jax.jit, static_argnames="model")
def _losses(model: Transformer, weights: Params, batch: Batch, totals: Totals, level: Array) -> Metrics:
    objective = Sft(times=UniformTimes(level, level), self_conditioning_rate=0.0)  # type: ignore[arg-type]
    return objective.loss(weights, model, batch, totals, jax.random.key(0))[1]


def heldout_metrics(experiment: Experiment, weights: Params) -> dict[str, float]:
    """The same examples and the same noise every time, in batches no larger than training's."""
    dataset, model, record = experiment.dataset, experiment.trainer.model, experiment.record
    rows = record.settings.train.batch_size // record.settings.train.microbatches
    padding = list[Row]([()] * (-len(dataset.heldout) % rows))  # No reply, so no weight.
    whole = collate([*dataset.heldout, *padding], dataset.layout)
    totals = experiment.objective.totals(whole)
    parts = [Batch(*(array[first : first + rows] for array in whole)) for first in range(0, len(whole.index), rows)]
    shares = jax.device_get(
        [[_losses(model, weights, part, totals, level) for part in parts] for level in NOISE_LEVELS]
    )
    by_level = [sum(share["denoising_loss"] for share in level) for level in shares]
    metrics = {
        "loss": np.mean(by_level),
        **{f"loss_at_noise_{level}": loss for level, loss in zip(NOISE_LEVELS, by_level, strict=True)},
        "encoder_loss": sum(share["encoder_loss"] for share in shares[0]),
    }
    if dataset.task is not None and dataset.problems:
        lm = LanguageModel(model, weights, record.tokenizer, record.stop_tokens, experiment.sampler)
        scores = evaluate(lm, dataset.task, dataset.problems, batch_size=rows)
        metrics |= {key: scores[key] for key in ("accuracy", "effective_steps", "tokens_per_forward", "loop_rate")}
    return {f"heldout/{key}": float(value) for key, value in metrics.items()}


def rank(metrics: dict[str, float]) -> tuple[float, ...]:
    """Higher is better: accuracy if there is one, and then a low loss."""
    return metrics.get("heldout/accuracy", 0.0), -metrics["heldout/loss"]
