"""SFT from scratch on `--config.data.path`, in which some records have a thought."""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import sft


def get_config() -> ConfigDict:
    config = sft.get_config()
    config.data.update(task="exact_match", thought_column="thought")
    config.model.update(width=48, num_layers=3, mlp_width=96, head_dim=12, full_head_dim=12, canvas_length=10)
    config.model.update(rope_theta=100.0, full_rope_theta=100.0, full_rope_fraction=1.0)
    config.optimizer.update(name="muon", learning_rate=0.02, schedule="linear", final_fraction=0.0)
    config.sampler.think = True  # So that the held-out score, and the rollouts, have it on.
    config.train.update(steps=1500, batch_size=32, eval_every=500, checkpoint_every=500)
    return config
