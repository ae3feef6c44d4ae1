"""The published samplers beside the default, at three step budgets, for `--config.checkpoint`."""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import study


def get_config() -> ConfigDict:
    config = study.get_config()
    config.points = (
        {"name": "entropy bound"},
        {"name": "ancestral", "sampler.accept": "ancestral"},
        {"name": "Ψ-sampler", "sampler.accept": "psi"},
        {"name": "remasking", "sampler.accept": "remasking"},
        {"name": "Gibbs corrector", "sampler.mode": "gibbs"},
        {"name": "guidance", "sampler.mode": "guided"},
        {"name": "best of 4", "sampler.mode": "best_of"},
    )
    config.grid.sampler = {"max_steps": [4, 12, 48]}
    config.eval.limit = 256
    return config
