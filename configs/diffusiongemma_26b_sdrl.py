"""SD·RL by LoRA on the released DiffusionGemma, for problems in `--config.data.path` whose answer is a number.

The model is its own teacher at 48 steps. No setting has been tuned at this size.
"""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import sdrl


def get_config() -> ConfigDict:
    config = sdrl.get_config()
    config.init = "google/diffusiongemma-26B-A4B-it"
    config.lora.rank = 16
    config.model.canvas_length = 256
    config.mesh.fsdp = -1
    config.reward.weights.final_number = 1.0
    config.sampler.max_new_tokens = 1024
    config.rollout.update(group_size=8, states=2)
    # A reply that takes the whole budget loses about 0.2 for its forwards and 0.1 for its length.
    config.rl.update(kl_weight=0.05, forward_penalty=1e-3, length_penalty=1e-4)
    config.rl.sample_weight = 0.1  # Past a reply's first canvas, the penalties act through this term alone.
    config.optimizer.update(learning_rate=5e-5, weight_decay=1e-4)
    config.train.update(steps=2000, batch_size=16, microbatches=8, remat=True, eval_examples=128)
    return config
