"""Converts Gemma 4 26B A4B on `--config.data.path` or `data.sources`, with every weight trained and sharded.

Weights, gradients and AdamW take 16 bytes a parameter, 404 GB in all. The budget and the rate have not been tuned.
"""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import sft


def get_config() -> ConfigDict:
    config = sft.get_config()
    config.init = "google/gemma-4-26B-A4B-it"
    config.model.canvas_length = 256
    config.mesh.fsdp = -1
    config.optimizer.update(learning_rate=2e-5, weight_decay=1e-4)
    config.train.update(steps=20_000, batch_size=32, remat=True, eval_every=1000, checkpoint_every=1000)
    return config
