"""The tasks and the methods that `compare.py` compares."""

import hashlib
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

import diffusiongemma_jax as dg
from diffusiongemma_jax import rewards
from diffusiongemma_jax.configs import base, sudoku4, sudoku6_hard


class Arm(NamedTuple):
    label: str
    keys: dict[str, Any]
    rates: tuple[float, ...]  # of which validation chooses one


class Trial(NamedTuple):
    label: str
    start: Callable[[], ConfigDict]
    reward: str
    arms: tuple[str, ...]


def sudoku_sft() -> ConfigDict:
    """4×4, as in the papers of diffu-GRPO, ESPO and SPG, with 9 to 11 blanks."""
    config = sudoku4.get_config()
    config.data.task_args.min_blanks = 9
    config.train.update(steps=350, eval_every=0, eval_examples=0)
    return config


def countdown_sft() -> ConfigDict:
    """Four numbers up to 100, answered in one line."""
    config = sudoku6_hard.get_config()
    config.data.update(task="countdown", max_prompt_tokens=22, max_canvases=2)
    config.data.task_args = ConfigDict({"numbers": 4, "wrong_tries": 0})
    config.model.update(canvas_length=12, num_layers=4)
    config.noise.times_args.skew = 1.0
    config.train.update(steps=3000, eval_examples=0)
    return config


# Every arm writes 32 replies a step.
_ONE = {"rollout.group_size": 1, "train.batch_size": 32}
_PAIRS = {"rollout.group_size": 2, "train.batch_size": 16}
_GROUPS = {"rollout.group_size": 4, "train.batch_size": 8}
# A policy gradient needs groups with both right and wrong replies, and warm rollouts make more of those.
_WARM = _GROUPS | {"rollout.sampler.temperature_start": 1.0, "rollout.sampler.temperature_end": 0.8}
_STATES = {"rollout.states": 2, "rollout.measure_kl": False}
_RAMP = {"speed.start": 0.3, "speed.end": 0.6, "rollout.sampler.temperature_end": 0.8}
_DISTILL = _PAIRS | _STATES | _RAMP | {"objective": "distill"}
_SDRL = _DISTILL | {"objective": "sdrl", "rl.sample_weight": 0, "rl.canvas_weight": 0.5}
_ENTROPY = {"speed.entropy_weight": 2}
_ON_CANVASES = {"objective": "rl", "rl.sample_weight": 0, "rl.canvas_weight": 2, "rl.negative_weight": 0}
_NO_REWARD = {"objective": "distill", "rollout.teacher": "frozen", "rollout.sampler.max_steps": 48}
_LOW = (0.0001, 0.0005)
_MIDDLE = (0.0003, 0.001)
_HIGH = (0.001, 0.003)

ARMS = {
    "sdrl": Arm("SD·RL", _SDRL, _HIGH),
    "sdrl_entropy": Arm("SD·RL, with L_entropy", _SDRL | _ENTROPY, _HIGH),
    "sdrl_samples": Arm("SD·RL on accepted samples", _GROUPS | _STATES | {"objective": "sdrl"}, _MIDDLE),
    "distill": Arm("Distillation alone, with L_entropy", _DISTILL | _ENTROPY, _HIGH),
    "rl": Arm("RL alone, on good canvases", _WARM | _STATES | _ON_CANVASES, _HIGH),
    "rl_samples": Arm("RL alone, on accepted samples", _WARM | _STATES | {"objective": "rl"}, _LOW),
    "diffu_grpo": Arm("diffu-GRPO", _WARM | {"objective": "diffu_grpo"}, _LOW),
    "espo": Arm("ESPO", _WARM | {"objective": "espo"}, _LOW),
    "spg": Arm("SPG", _WARM | {"objective": "spg"}, _LOW),
    "ar_grpo": Arm("GRPO in AR mode", _GROUPS | {"objective": "ar_grpo"}, _LOW),
    "orl": Arm("ORL", _ONE | _STATES | {"objective": "orl"}, _HIGH),
    "dparallel": Arm("dParallel", _ONE | {"objective": "dparallel"}, _MIDDLE),
    "sdtt": Arm("SDTT", _ONE | {"objective": "sdtt"}, _MIDDLE),
    "dcd": Arm("DCD", _ONE | {"objective": "dcd"}, _MIDDLE),
    "no_reward": Arm("Control: no reward, frozen teacher", _ONE | _STATES | _RAMP | _NO_REWARD, (0.001,)),
    "shuffled": Arm("Control: shuffled rewards, with L_entropy", _SDRL | _ENTROPY, (0.001,)),
    "more_sft": Arm("Control: more SFT, on true solutions", {}, (0.01,)),
}

TRIALS = {
    "sudoku": Trial("Sudoku", sudoku_sft, "sudoku", tuple(ARMS)),
    "countdown": Trial("Countdown", countdown_sft, "countdown", tuple(ARMS)),
    "graded": Trial("Graded Sudoku", sudoku_sft, "graded_sudoku", ("sdrl",)),
}


def config_of(trial: Trial, arm: str) -> tuple[ConfigDict, dict[str, Any]]:
    """A config, and the arm's changes to it."""
    start = trial.start()
    if arm == "more_sft":
        return start, {}
    config = base.get_config()
    config.data.update(task=start.data.task, task_args=start.data.task_args, max_prompt_tokens=0)
    config.optimizer = start.optimizer
    keys = {"rollout.slots": 8, "rollout.sampler.max_steps": 6}
    if arm != "no_reward":
        keys[f"reward.weights.{'shuffled_' * (arm == 'shuffled')}{trial.reward}"] = 1
    if arm == "ar_grpo":
        del keys["rollout.sampler.max_steps"]
    else:
        keys["rollout.encoder_weight"] = 0  # The arms compare what each teaches the decoder.
    return config, keys | ARMS[arm].keys


@dg.register("reward", "graded_sudoku")
def graded_sudoku(prompt: str, reply: str, record: Any) -> float:
    """The share of a 4×4 grid's clues that are kept, times the share of its rows, columns and boxes that are right."""
    if len(reply) != len(prompt):
        return 0.0
    grid = np.array(list(reply)).reshape(4, 4)
    boxes = grid.reshape(2, 2, 2, 2).swapaxes(1, 2).reshape(4, 4)
    right = [set(unit) == set("1234") for unit in (*grid, *grid.T, *boxes)]
    kept = [clue == digit for clue, digit in zip(prompt, reply, strict=True) if clue != "0"]
    return float(np.mean(kept) * np.mean(right))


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
