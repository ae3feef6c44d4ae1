"""RL and distillation from `--config.init`, with a reward for the answer alone and a penalty on every token."""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import sdrl


def get_config() -> ConfigDict:
    config = sdrl.get_config()
    config.data.task = "exact_match"
    config.reward.weights.exact_match = 1.0
    config.rollout.sampler.update(max_steps=12, temperature_start=1.0, temperature_end=0.8)
    config.rollout.encoder_weight = 0.0  # AR mode is not kept.
    config.rl.update(kl_weight=0.1, sample_weight=0.1, canvas_weight=0.0, length_penalty=0.01)
    config.speed.update(start=0.5, end=0.8)
    config.optimizer.update(name="muon", learning_rate=0.002, schedule="linear", final_fraction=0.0)
    config.train.update(steps=150, batch_size=16, eval_every=0)
    return config
