"""Four samplers at five step budgets, against wall-clock speed, for `--config.checkpoint`."""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import study


def get_config() -> ConfigDict:
    config = study.get_config()
    config.points = (
        {"name": "entropy bound, adaptive stop"},
        {"name": "entropy bound, fixed steps", "sampler.stop": "never"},
        {"name": "top-k by entropy", "sampler.accept": "fixed", "sampler.stop": "never"},
        {"name": "ancestral", "sampler.accept": "ancestral", "sampler.stop": "never"},
    )
    config.grid.sampler = {"max_steps": [1, 2, 4, 8, 16]}
    config.ar = True
    config.eval.update(limit=512, batch_size=32)
    config.report.speed = "tokens_per_second"
    return config
