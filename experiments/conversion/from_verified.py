"""Trains a model that `convert` made, from `--config.init`, on its own replies that `verified.py` kept."""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import convert


def get_config() -> ConfigDict:
    config = convert.get_config()
    # AR mode already gives these replies, so more of the time goes on canvases, and they grow further.
    config.model.canvas_length = 11
    config.convert.update(canvas_tokens=256, first_canvas=7, decay=0.85, kl_weight=0.0)
    config.sampler.update(pass_tokens=19, confidence=0.95)  # chosen on validation
    config.data.heldout_fraction = 0.0
    config.optimizer.learning_rate = 1.5e-3
    config.train.update(steps=250, eval_examples=0, checkpoint_every=50)
    return config
