"""9×9 Sudoku with 30 to 51 blanks, from scratch, by a small model whose RoPE knows the grid."""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import sudoku6


def get_config() -> ConfigDict:
    config = sudoku6.get_config()
    config.data.task_args.update(size=9, min_blanks=30, max_blanks=51)
    config.model.update(num_heads=3, kv_heads=3, full_kv_heads=3, head_dim=16, full_head_dim=16)
    config.model.update(canvas_length=82, window=256)
    # Band, row in the band, stack, column in the stack. One mark comes before the puzzle, and one before the reply.
    config.model.rope_grid = {"shape": (3, 3, 3, 3), "start": 1, "gap": 1}
    config.train.update(steps=3000, eval_every=1000, eval_examples=128)
    return config
