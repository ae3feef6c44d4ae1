"""Converts Gemma 4 26B A4B on `--config.data.path` or `data.sources`, with every weight trained and sharded.

Weights, gradients and AdamW take 16 bytes a parameter, 404 GB in all. On eight devices, each has one example of
up to 2,048 tokens. The budget and the rate have not been tuned.
"""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import sft


def get_config() -> ConfigDict:
    config = sft.get_config()
    config.init = "google/gemma-4-26B-A4B-it"
    config.model.canvas_length = 256
    config.data.update(max_prompt_tokens=512, max_canvases=6)
    config.mesh.fsdp = -1
    config.optimizer.update(learning_rate=2e-5, weight_decay=1e-4)
    config.train.update(steps=80_000, batch_size=8, remat=True, eval_every=1000, checkpoint_every=1000)
    return config
