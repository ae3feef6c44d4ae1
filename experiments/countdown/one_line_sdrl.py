"""The recipe of the config `sdrl` on Countdown with no working, from `--config.init`."""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import sdrl


def get_config() -> ConfigDict:
    config = sdrl.get_config()
    config.data.task = "countdown"
    config.reward.weights.countdown = 1.0
    config.rollout.sampler.update(max_steps=6, max_new_tokens=18)
    config.optimizer.update(name="muon", learning_rate=0.001, schedule="linear", final_fraction=0.0)
    config.optimizer.args.beta = 0.9
    config.train.update(steps=400, batch_size=16, eval_examples=0)
    return config
