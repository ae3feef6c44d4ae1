"""Trains and scores each arm of the comparison. Run again, it does only what is missing.

python experiments/stage_two/compare.py FOLDER [--seeds 0 1 2] [--arms sdrl ...]
"""

import argparse
import hashlib
import json
import random
import statistics
import time
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

import diffusiongemma_jax as dg
from diffusiongemma_jax import rewards
from diffusiongemma_jax.cli.allocator import reuse_freed_memory
from diffusiongemma_jax.core.config import apply_overrides
from diffusiongemma_jax.core.settings import SpeedSettings
from diffusiongemma_jax.tasks import Sudoku

STEPS, BUDGETS, PUZZLES = 120, (4, 12, 48), 512
NO_REWARD: dict[str, float] = {"reward.weights.sudoku": 0, "distill.unrewarded_weight": 0, "speed.entropy_weight": 0}
ON_SAMPLES = {"rl.sample_weight": 1, "rl.canvas_weight": 0, "rl.negative_weight": 1, "rl.kl_weight": 1}
SHUFFLED = {"reward.weights.sudoku": 0, "reward.weights.shuffled": 1}
NO_REWARD |= {"speed.start": SpeedSettings.start, "speed.end": SpeedSettings.end}
FROZEN_TEACHER = {"rollout.teacher": "frozen", "rollout.sampler.max_steps": 48, "distill.lookahead": 4}

# Each arm's label, its config, and its changes to that.
ARMS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "sft": ("SFT, the starting point", "sudoku6_hard", {}),
    "rl": ("RL alone", "sudoku6_rl", {}),
    "distill": ("Distillation alone", "sudoku6_distill", {}),
    "sdrl": ("Both (SD·RL)", "sudoku6_sdrl", {}),
    "eager": ("Both, pressing for speed from step 1", "sudoku6_sdrl", {"speed.start": 0, "speed.end": 0}),
    "rl_samples": ("RL alone, on accepted samples", "sudoku6_rl", ON_SAMPLES | {"optimizer.learning_rate": 0.0003}),
    "no_reward": (
        "Distillation with no reward, frozen teacher",
        "sudoku6_distill",
        NO_REWARD | FROZEN_TEACHER | {"rollout.group_size": 1, "optimizer.learning_rate": 0.001},
    ),
    "more_sft": ("Control: more SFT, on true solutions", "sudoku6_hard", {"train.steps": 750}),
    "loose": ("Control: SFT with entropy bound 1.0", "", {}),
    "shuffled": ("Control: both, shuffled rewards", "sudoku6_sdrl", SHUFFLED),
}


@dg.register("reward", "shuffled")
@rewards.batched
def shuffled(prompts: list[str], replies: list[str], records: list[dict[str, Any]]) -> list[float]:
    """A step's true scores, dealt to its replies at random."""
    scores = list(map(rewards.sudoku, prompts, replies, records))
    random.Random(hashlib.sha256("".join(prompts).encode()).digest()).shuffle(scores)
    return scores


def config_of(arm: str, seed: int, start: Path) -> ConfigDict:
    _, name, changes = ARMS[arm]
    # With its first seed, more SFT would see the same puzzles again.
    keys: dict[str, Any] = {"seed": seed + 100 * (arm == "more_sft")}
    keys |= {} if arm == "sft" else {"init": start, "train.steps": STEPS, "train.eval_examples": 0}
    if name not in ("sudoku6_hard", ""):
        keys["rollout.encoder_weight"] = 0  # The arms compare the decoder's terms.
    config = dg.load_config(name)
    apply_overrides(config, [(key, str(value)) for key, value in (keys | changes).items()])
    return config


def measure(arm: str, seed: int, folder: Path) -> dict[str, Any]:
    run = start = folder / f"sft-{seed}"
    began = time.process_time()
    if arm != "loose":
        dg.train(config_of(arm, seed, start), run := folder / f"{arm}-{seed}")
    seconds = time.process_time() - began
    lm = dg.load(run)
    options: dict[str, Any] = {"task": Sudoku(6, 18, 25), "limit": PUZZLES, "batch_size": 2}
    options |= {"entropy_bound": 1.0} if arm == "loose" else {}
    scores = {cap: dg.evaluate(lm, max_steps=cap, **options) for cap in BUDGETS}
    kept = ("accuracy", "effective_steps", "loop_rate")
    by_budget = {f"{key}@{cap}": round(one[key], 4) for cap, one in scores.items() for key in kept}
    return {"arm": arm, "seed": seed, "cpu_seconds": round(seconds), **by_budget}


def table(results: list[dict[str, Any]]) -> str:
    """Means over the seeds, with each seed's accuracy at the middle budget."""
    lines = [["Arm", *(f"Budget {cap}" for cap in BUDGETS), "Each seed at 12", "Loops at 48"], ["---"] * 6]
    for arm, (label, _, _) in ARMS.items():
        if rows := [row for row in results if row["arm"] == arm]:
            mean = {key: statistics.fmean(row[key] for row in rows) for key in rows[0] if "@" in key}
            cells = [f"{mean[f'accuracy@{cap}']:.1%} in {mean[f'effective_steps@{cap}']:.1f}" for cap in BUDGETS]
            each = ", ".join(f"{100 * row['accuracy@12']:.1f}" for row in rows)
            lines.append([label, *cells, each, f"{mean['loop_rate@48']:.1%}"])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--arms", nargs="*", choices=ARMS, default=list(ARMS), help="Every arm needs sft first.")
    options = parser.parse_args()
    reuse_freed_memory()
    for arm in options.arms:
        for seed in options.seeds:
            if not (path := options.folder / f"{arm}-{seed}.json").exists():
                path.write_text(json.dumps(measure(arm, seed, options.folder)) + "\n")
    print(table([json.loads(path.read_text()) for path in sorted(options.folder.glob("*-*.json"))]))


if __name__ == "__main__":
    main()
