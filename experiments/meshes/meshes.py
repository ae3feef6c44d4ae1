"""Four ways to shard one run over four devices, by training throughput."""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import base, study, sudoku6


def get_config() -> ConfigDict:
    config = study.get_config(sudoku6.get_config())
    config.model.update(width=128, num_layers=2, mlp_width=512)
    config.optimizer = base.get_config().optimizer
    config.train.update(steps=20, log_every=2, eval_examples=0)
    config.mesh.data = 1
    config.points = (
        {"name": "data parallel (4)", "mesh.data": 4},
        {"name": "FSDP (4)", "mesh.fsdp": 4},
        {"name": "tensor parallel (4)", "mesh.tensor": 4},
        {"name": "FSDP (2) × tensor (2)", "mesh.fsdp": 2, "mesh.tensor": 2},
    )
    config.seeds = (0, 1, 2)
    config.eval.task = "none"
    config.report.measure = "train_tokens_per_second"
    return config
