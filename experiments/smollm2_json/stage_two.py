"""Stage two by LoRA on the converted model, `--config.init`, with a reward that needs no answers."""

import json
import re
from typing import Any

from ml_collections import ConfigDict

import diffusiongemma_jax as dg
from diffusiongemma_jax.configs import sdrl

FIELDS = ("name", "age", "city", "job")


@dg.register("reward", "grounded")
def grounded(prompt: list[dict[str, str]], reply: str, record: dict[str, Any]) -> float:
    """The share of the fields that hold different words of the sentence. It is 0 if the reply is not JSON."""
    try:
        facts = dict(json.loads(reply))
    except (ValueError, TypeError):
        return 0.0
    words = set(re.findall(r"\w+", prompt[-1]["content"]))
    return len(words & {str(facts.get(field)) for field in FIELDS}) / len(FIELDS)


def get_config() -> ConfigDict:
    config = sdrl.get_config()
    config.lora.rank = 8
    config.reward.weights.grounded = 1.0
    config.sampler.max_steps = config.rollout.sampler.max_steps = 4
    config.reward.threshold = 0.0  # Hardly any reply has full marks, so any credit earns distillation.
    config.rollout.update(group_size=4, save_every=1, encoder_weight=0.0)  # AR mode is not kept.
    config.rl.update(sample_weight=0.1, canvas_weight=1.0, negative_weight=0.5)
    config.speed.update(start=0.7, end=1.0)
    config.optimizer.update(learning_rate=5e-4, schedule="linear", final_fraction=0.0)
    config.train.update(steps=40, batch_size=4, log_every=5, eval_examples=0, checkpoint_every=10)
    return config
