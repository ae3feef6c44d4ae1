"""Countdown with written working, from scratch. Replies take one to four canvases."""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import sudoku6


def get_config() -> ConfigDict:
    config = sudoku6.get_config()
    config.data.update(task="countdown", max_prompt_tokens=17, max_canvases=4)
    config.data.task_args = ConfigDict()
    config.model.update(canvas_length=12, num_layers=4)
    config.noise.times_args.skew = 1.0
    config.train.update(steps=3000, eval_every=1000, checkpoint_every=1000)
    return config
