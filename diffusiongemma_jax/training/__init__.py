"""The one training loop, and what it is made of. These names are for tracking a run."""

from diffusiongemma_jax.training.trackers import MLflow, RunInfo, WeightsAndBiases, Writer

__all__ = ["MLflow", "RunInfo", "WeightsAndBiases", "Writer"]
