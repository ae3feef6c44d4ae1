"""The tasks and the methods that `compare.py` compares."""

import hashlib
import random
from collections.abc import Callable
from typing import Any, NamedTuple

from ml_collections import ConfigDict

import diffusiongemma_jax as dg
from diffusiongemma_jax import rewards
from diffusiongemma_jax.configs import sdrl, sudoku6_hard


class Arm(NamedTuple):
    label: str
    keys: dict[str, Any]
    rates: tuple[float, ...]  # of which validation chooses one


def countdown_sft() -> ConfigDict:
    """Four numbers up to 100, answered in one line."""
    config = sudoku6_hard.get_config()
    config.data.update(task="countdown", max_prompt_tokens=22, max_canvases=2)
    config.data.task_args = ConfigDict({"numbers": 4, "wrong_tries": 0})
    config.model.update(canvas_length=12, num_layers=4)
    config.noise.times_args.skew = 1.0
    config.train.steps = 3000
    return config


STARTS: dict[str, Callable[[], ConfigDict]] = {"sudoku": sudoku6_hard.get_config, "countdown": countdown_sft}

# A policy gradient needs groups with both right and wrong replies, and warm rollouts make more of those.
_GROUPS = {"rollout.group_size": 4, "train.batch_size": 16}
_WARM = _GROUPS | {"rollout.sampler.temperature_start": 1.0, "rollout.sampler.temperature_end": 0.8}
_ONE = {"rollout.group_size": 1, "train.batch_size": 32}
_STATES = {"rollout.states": 2, "rollout.measure_kl": False}
_SPEED = {"speed.start": 0.3, "speed.end": 0.6, "speed.entropy_weight": 2, "rollout.sampler.temperature_end": 0.8}
_DISTILL = _ONE | _STATES | _SPEED | {"objective": "distill"}
_SDRL = _DISTILL | {"objective": "sdrl", "rollout.group_size": 2, "rl.sample_weight": 0, "rl.canvas_weight": 0.5}
_ON_CANVASES = {"objective": "rl", "rl.sample_weight": 0, "rl.canvas_weight": 2, "rl.negative_weight": 0}
_ON_SAMPLES = {"objective": "rl", "rl.sample_weight": 1, "rl.canvas_weight": 0}
_NO_REWARD = {"objective": "distill", "rollout.teacher": "frozen", "rollout.sampler.max_steps": 48}
_LOW = (0.0001, 0.0005)
_HIGH = (0.001, 0.004)

ARMS = {
    "sdrl": Arm("SD·RL", _SDRL, _HIGH),
    "distill": Arm("Its distillation alone", _DISTILL, _HIGH),
    "rl": Arm("Its RL alone, on good canvases", _WARM | _STATES | _ON_CANVASES, _HIGH),
    "rl_samples": Arm("RL on accepted samples", _WARM | _STATES | _ON_SAMPLES, _LOW),
    "diffu_grpo": Arm("diffu-GRPO", _WARM | {"objective": "diffu_grpo"}, _LOW),
    "espo": Arm("ESPO", _WARM | {"objective": "espo"}, _LOW),
    "spg": Arm("SPG", _WARM | {"objective": "spg"}, _LOW),
    "ar_grpo": Arm("GRPO in AR mode", _GROUPS | {"objective": "ar_grpo"}, _LOW),
    "orl": Arm("ORL", _ONE | _STATES | {"objective": "orl"}, _HIGH),
    "dparallel": Arm("dParallel", _ONE | {"objective": "dparallel"}, (0.0002, 0.001)),
    "sdtt": Arm("SDTT", _ONE | {"objective": "sdtt"}, (0.0002, 0.001)),
    "dcd": Arm("DCD", _ONE | {"objective": "dcd"}, (0.0002, 0.001)),
    "no_reward": Arm("Control: no reward, frozen teacher", _ONE | _STATES | _NO_REWARD, (0.001,)),
    "shuffled": Arm("Control: SD·RL with shuffled rewards", _SDRL, (0.004,)),
    "more_sft": Arm("Control: more SFT, on true solutions", {}, (0.02,)),
}


def config_of(task: str, arm: str) -> tuple[ConfigDict, dict[str, Any]]:
    """A config, and the arm's changes to it."""
    start = STARTS[task]()
    if arm == "more_sft":
        return start, {}
    config = sdrl.get_config()
    config.data.update(task=start.data.task, task_args=start.data.task_args)
    config.optimizer = start.optimizer
    keys = {"rollout.slots": 8, "rollout.sampler.max_steps": 6}
    if arm != "no_reward":
        keys[f"reward.weights.{'shuffled_' * (arm == 'shuffled')}{task}"] = 1
    if arm == "ar_grpo":
        del keys["rollout.sampler.max_steps"]
    else:
        keys["rollout.encoder_weight"] = 0  # The arms compare what each teaches the decoder.
    return config, keys | ARMS[arm].keys


def _shuffled(reward: Callable[..., float], prompts: list[str], replies: list[str], records: list[Any]) -> list[float]:
    """A step's true scores, dealt to its replies at random."""
    scores = list(map(reward, prompts, replies, records))
    random.Random(hashlib.sha256("".join(prompts).encode()).digest()).shuffle(scores)
    return scores


@dg.register("reward", "shuffled_sudoku")
@rewards.batched
def shuffled_sudoku(prompts: list[str], replies: list[str], records: list[Any]) -> list[float]:
    return _shuffled(rewards.sudoku, prompts, replies, records)


@dg.register("reward", "shuffled_countdown")
@rewards.batched
def shuffled_countdown(prompts: list[str], replies: list[str], records: list[Any]) -> list[float]:
    return _shuffled(rewards.countdown, prompts, replies, records)
