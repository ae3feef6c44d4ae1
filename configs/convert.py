"""Teaches the AR model `--config.init` to denoise on a small budget, from the file `--config.data.path`.

With replies in the file, both modes learn them. With prompts alone, it learns from the parent's own replies, and AR
mode stays exactly as it was.
"""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.objective = "convert"
    config.model = {"shifted": True, "decoder_rank": 32, "canvas_length": 7}
    config.noise.corruption = "masked"
    config.lora.rank = 16
    config.data.update(max_prompt_tokens=0, max_canvases=0)
    config.optimizer.update(learning_rate=3e-3, schedule="linear", final_fraction=0.0)
    config.optimizer.warmup_floor = 20  # With only a few steps of warm-up, the canvas can fail to learn at all.
    config.train.update(steps=400, batch_size=2, eval_every=200, checkpoint_every=100, keep_best=False)
    config.mesh.data = 1  # Two rows would not divide among more devices.
    return config
