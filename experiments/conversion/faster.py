"""dParallel on a model that `convert` made, from `--config.init`, on the prompts of `--config.data.path`.

The file's replies only score the model's own.
"""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import sdrl


def get_config() -> ConfigDict:
    config = sdrl.get_config()
    config.objective = "dparallel"
    config.reward.weights.exact_match = 1.0
    # Only the decoder's own adapters train. So AR mode cannot change, and the encoder needs no gradient.
    config.lora.update(rank=1, targets=[])
    config.rollout.update(group_size=1, encoder_weight=0.0)
    config.rollout.sampler.update(mode="ar", max_new_tokens=49)
    config.data.max_prompt_tokens = 56  # One shape, which compiles once.
    config.sampler.confidence = 0.98
    config.optimizer.update(learning_rate=1e-3, schedule="linear", final_fraction=0.0, warmup_floor=10)
    config.train.update(steps=120, batch_size=4, eval_examples=0, checkpoint_every=25)
    config.mesh.data = 1
    return config
