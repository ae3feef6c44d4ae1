"""Countdown with no working, from scratch. A reply is one canvas."""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import sudoku6


def get_config() -> ConfigDict:
    config = sudoku6.get_config()
    config.data.update(task="countdown", max_prompt_tokens=17, max_canvases=1)
    config.data.task_args = ConfigDict({"wrong_tries": 0})
    config.model.update(canvas_length=18, num_layers=4)
    config.train.update(steps=6000, batch_size=32, eval_every=2000, checkpoint_every=1000)
    return config
