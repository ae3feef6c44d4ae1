"""A small vision encoder and a small transformer, both from scratch, on the pictures of `--config.data.path`."""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import sft


def get_config() -> ConfigDict:
    config = sft.get_config()
    config.data.update(task="exact_match", image_column="image")
    config.model.update(width=48, num_layers=2, mlp_width=96, head_dim=12, full_head_dim=12, canvas_length=8)
    config.vision.num_layers = 1
    config.optimizer.update(name="muon", learning_rate=0.02, schedule="linear", final_fraction=0.0)
    config.train.update(steps=600, batch_size=16, eval_every=0)
    return config
