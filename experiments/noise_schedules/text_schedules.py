"""Noise schedule × learning rate, for a byte-level model from scratch on `train.txt`.

The points are scored on `validation.txt`, and the winner on `test.txt`.
"""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import sft, study

CANVAS = 16
WINDOW = 32


def get_config() -> ConfigDict:
    config = study.get_config(sft.get_config())
    config.model.update(width=48, num_layers=2, mlp_width=128, head_dim=12, full_head_dim=12, canvas_length=CANVAS)
    config.model.update(rope_theta=100.0, full_rope_theta=100.0, full_rope_fraction=1.0)
    config.data.update(path="train.txt", heldout_fraction=0.01, text_prompt_tokens=8, text_canvases=WINDOW // CANVAS)
    config.optimizer.update(name="muon", schedule="linear", final_fraction=0.0)
    config.train.update(steps=600, batch_size=16, eval_every=200, checkpoint_every=0, keep_best=False)
    config.grid.noise = {"schedule": ["linear", "cosine", "cosine_squared", "geometric"]}
    config.grid.optimizer = {"learning_rate": [0.005, 0.015, 0.045, 0.135]}
    config.seeds = (0, 1, 2)
    config.eval.update(task="text", data="validation.txt", limit=256, batch_size=32)
    config.eval.task_args.update(context_tokens=8, window_tokens=WINDOW, draws=8, continuations=1)
    config.update(choose=True, test_data="test.txt")
    return config
