"""The quickstart: 6×6 Sudoku with 8 to 18 blanks, from scratch."""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.data.task = "sudoku"
    config.data.task_args.update(size=6, min_blanks=8, max_blanks=18)
    config.model.update(width=64, num_layers=3, mlp_width=128, head_dim=16, full_head_dim=16, full_kv_heads=4)
    # Fast rotations in every layer: a cell's row, column and box are all within a few dozen positions.
    config.model.update(rope_theta=100.0, full_rope_theta=100.0, full_rope_fraction=1.0)
    config.model.update(canvas_length=37, max_context=512)  # 36 cells and EOS
    config.noise.times = "stratified"
    config.noise.times_args.low = 0.3  # Nearly clean canvases are too easy to teach much in so short a run.
    config.optimizer.update(name="muon", learning_rate=0.02, schedule="linear", final_fraction=0.0)
    config.train.update(steps=2000, batch_size=16, eval_every=1000, eval_examples=256, checkpoint_every=250)
    return config
