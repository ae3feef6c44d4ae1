"""Step budgets against entropy bounds, with adaptive stopping on and off, for `--config.checkpoint`."""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import study


def get_config() -> ConfigDict:
    config = study.get_config()
    config.grid.sampler = {
        "entropy_bound": [0.1, 1.0, 4.0],
        "stop": ["confident_and_stable", "never"],
        "max_steps": [1, 2, 3, 4, 6, 8, 12, 24, 48],
    }
    config.ar = True
    config.eval.limit = 256
    return config
