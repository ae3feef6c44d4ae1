"""The quickstart: 6×6 Sudoku with 8 to 18 blanks, from scratch."""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.data.task = "sudoku"
    config.data.task_args.update(size=6, min_blanks=8, max_blanks=18)
    # For the same compute, deep and narrow solves more than shallow and wide.
    config.model.update(width=48, num_layers=5, mlp_width=96, head_dim=12, full_head_dim=12, full_kv_heads=4)
    # Fast rotations in every layer: a cell's row, column and box are all within a few dozen positions.
    config.model.update(rope_theta=100.0, full_rope_theta=100.0, full_rope_fraction=1.0)
    config.model.update(canvas_length=37, max_context=512)  # 36 cells and EOS
    config.noise.times = "stratified"
    config.noise.times_args.skew = 4.0  # Lightly corrupted grids are too easy to teach much in so short a run.
    config.optimizer.update(name="muon", learning_rate=0.02, schedule="linear", final_fraction=0.0, weight_decay=0.1)
    config.optimizer.args.beta = 0.9
    config.train.update(steps=1300, batch_size=16, eval_every=650, eval_examples=256, checkpoint_every=200)
    return config
