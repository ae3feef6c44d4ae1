"""Short runs that choose the position encoding, the size and the optimiser of `sudoku9_grid`, on validation puzzles."""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import study, sudoku9_grid


def get_config() -> ConfigDict:
    config = study.get_config(sudoku9_grid.get_config())
    config.train.update(steps=400, eval_every=0, eval_examples=0)
    config.points = (
        {"name": "grid RoPE, Muon"},
        {"name": "twice as wide", "model.width": 96, "model.mlp_width": 192},
        {"name": "plain RoPE", "model.rope_grid": {"shape": (), "start": 0, "gap": 0}},
        {"name": "AdamW", "optimizer.name": "adamw", "optimizer.learning_rate": 5e-3},
    )
    config.sampler.max_steps = 10
    config.eval.update(split="validation", limit=128)
    config.eval.task_args.update(min_blanks=41, max_blanks=41)
    return config
