"""Converts SmolLM2 on two CPU cores. README.md beside this file has the commands and the results."""

from ml_collections import ConfigDict

from diffusiongemma_jax.configs import sft


def get_config() -> ConfigDict:
    config = sft.get_config()
    config.init = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.model.canvas_length = 28  # The longest reply has 27 tokens.
    config.data.task = "exact_match"
    config.noise.times_args.skew = 2.0  # The prompt decides the reply, so the step from pure noise matters most.
    config.optimizer.update(learning_rate=2e-4, warmup_fraction=0.02, schedule="linear", final_fraction=0.0)
    config.train.update(steps=900, batch_size=4, freeze=("embedding",), eval_examples=0, checkpoint_every=300)
    return config
