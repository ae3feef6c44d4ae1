"""RL and distillation on Countdown, from `--config.init`, with penalties on forwards and on length."""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import sdrl


def get_config() -> ConfigDict:
    config = sdrl.get_config()
    config.data.task = "countdown"
    config.reward.weights.countdown = 1.0
    config.rollout.sampler.update(max_steps=8, temperature_start=1.2, temperature_end=1.0)
    config.rollout.update(group_size=4, updates=2)
    # With no KL term, the model soon writes the commonest pattern of signs for every problem, and stops exploring.
    config.rl.update(kl_weight=0.2, sample_weight=0.1, canvas_weight=0.0, forward_penalty=0.01, length_penalty=0.01)
    config.speed.update(start=0.7, end=0.9)
    config.optimizer.update(name="muon", learning_rate=0.003, schedule="linear", final_fraction=0.0)
    config.optimizer.args.beta = 0.9
    config.train.update(steps=400, batch_size=16, eval_examples=256)
    return config
