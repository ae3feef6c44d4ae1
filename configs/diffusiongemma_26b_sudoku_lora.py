"""9×9 Sudoku by LoRA on the released DiffusionGemma, with the report's settings (arXiv 2608.00146), on one device."""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.init = "google/diffusiongemma-26B-A4B-it"
    config.lora.rank = 8
    config.model.canvas_length = 256
    config.data.update(task="sudoku", max_prompt_tokens=256, max_canvases=1)
    config.data.task_args.update(size=9, min_blanks=30, max_blanks=51)
    config.mesh.data = 1
    config.optimizer.update(learning_rate=3e-4, warmup_fraction=0.05, final_fraction=0.1, weight_decay=1e-4)
    config.train.update(steps=8000, batch_size=2, remat=True, eval_every=1000, eval_examples=32, checkpoint_every=500)
    return config
