"""Trains each method for the same processor time, and prints one table. Run again, it does only what is missing.

python experiments/stage_two/compare.py FOLDER [--tasks sudoku ...] [--seeds 0 1 2] [--arms sdrl ...]
"""

import argparse
import functools
import json
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from arms import ARMS, TRIALS, config_of

import diffusiongemma_jax as dg
from diffusiongemma_jax.cli.allocator import reuse_freed_memory
from diffusiongemma_jax.core.config import apply_overrides
from diffusiongemma_jax.studies.curves import aup

BUDGETS = (2, 4, 12)
SHOWN_BUDGET = 12
TEST_PROBLEMS = 512
VALIDATION_PROBLEMS = 256
PROBE_STEPS = 20
KEPT = ("accuracy", "tokens_per_forward", "tokens_per_second")
# These train nothing more.
UNTRAINED = {"sft": ("SFT, the starting point", {}), "loose": ("Control: entropy bound 1", {"entropy_bound": 1.0})}


@dataclass
class Clock:
    """A writer that times the steps in processor seconds, without those that compile a new shape."""

    times: dict[int, float] = field(default_factory=dict)

    def open(self, run: Any) -> None:
        pass

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        self.times[step] = time.process_time()

    def close(self, failed: bool) -> None:
        pass

    @property
    def step_seconds(self) -> float:
        *steps, _ = (step for step in sorted(self.times) if step > 2)  # The run's last is written early.
        durations = np.diff([self.times[step] for step in steps])
        return float(durations[durations < 10 * np.median(durations)].mean())


def remembered(path: Path, find: Callable[[], Any]) -> Any:
    if not path.exists():
        path.write_text(json.dumps(find()) + "\n")
    return json.loads(path.read_text())


@dataclass(frozen=True)
class Comparison:
    folder: Path
    task: str
    seconds: float

    def start(self, seed: int) -> Path:
        config = TRIALS[self.task].start()
        config.seed = seed
        dg.train(config, self.folder / f"sft-{seed}")
        return self.folder / f"sft-{seed}"

    def train(self, arm: str, seed: int, rate: float, steps: int) -> tuple[Path, float]:
        """The run, and the processor time of one of its steps. A run that was cut short must be deleted."""
        run = self.folder / f"{arm}-{seed}-{rate}-{steps}"

        def timed() -> float:
            config, keys = config_of(TRIALS[self.task], arm)
            # With its first seed, more SFT would see the same problems again.
            keys |= {"init": self.start(seed), "seed": seed + 100 * (arm == "more_sft"), "train.steps": steps}
            keys |= {"optimizer.learning_rate": rate, "train.eval_examples": 0, "train.log_every": 1}
            apply_overrides(config, [(key, str(value)) for key, value in keys.items()])
            clock = Clock()
            dg.train(config, run, log_to=[clock])
            return clock.step_seconds

        return run, remembered(run.with_name(f"{run.name}.seconds"), timed)

    def steps(self, arm: str) -> int:
        """As many as fit in the time, by a short run."""
        _, step_seconds = self.train(arm, 0, ARMS[arm].rates[0], PROBE_STEPS)
        return max(PROBE_STEPS, round(self.seconds / step_seconds))

    def rate(self, arm: str) -> float:
        """The best on validation problems, with seed 0."""

        def accuracy(rate: float) -> float:
            run, _ = self.train(arm, 0, rate, self.steps(arm))
            return remembered(run.with_name(f"{run.name}.validation"), lambda: self.validation(run))[0]

        rates = ARMS[arm].rates
        return max(rates, key=accuracy) if rates[1:] else rates[0]

    def score(self, run: Path, **options: Any) -> dict[str, Any]:
        data = TRIALS[self.task].start().data
        return dg.evaluate(run, task=data.task, task_args=data.task_args.to_dict(), batch_size=8, **options)

    def validation(self, run: Path, **options: Any) -> list[float]:
        """Accuracy and tokens per forward."""
        scores = self.score(run, split="validation", limit=VALIDATION_PROBLEMS, max_steps=SHOWN_BUDGET, **options)
        return [round(scores[key], 4) for key in KEPT[:2]]

    def measure(self, arm: str, seed: int) -> dict[str, Any]:
        row: dict[str, Any] = {"task": self.task, "arm": arm, "seed": seed}
        if arm in UNTRAINED:
            run, options = self.start(seed), UNTRAINED[arm][1]
        else:
            row |= {"rate": self.rate(arm), "steps": self.steps(arm)}
            run, step_seconds = self.train(arm, seed, row["rate"], row["steps"])
            row["seconds"] = round(step_seconds * row["steps"])
            options = {}
        row["validation"] = self.validation(run, **options)
        for budget in BUDGETS:
            scores = self.score(run, limit=TEST_PROBLEMS, max_steps=budget, **options)
            row |= {f"{key}@{budget}": round(scores[key], 4) for key in KEPT}
        return row


def table(results: list[dict[str, Any]]) -> str:
    """Means over the seeds, at `SHOWN_BUDGET`. AUP is of the mean curve, against the task's best accuracy."""
    labels = {arm: label for arm, (label, _) in UNTRAINED.items()} | {arm: one.label for arm, one in ARMS.items()}
    header = ["Task", "Method", "Accuracy", "Each seed", "Tokens per forward", "Tokens/s", "AUP"]
    header += ["Rate", "Steps", "Seconds"]
    lines = [header, ["---"] * len(header)]
    for task, trial in TRIALS.items():
        by_arm = {arm: [row for row in results if (row["task"], row["arm"]) == (task, arm)] for arm in labels}
        curves = {arm: _curve(rows) for arm, rows in by_arm.items() if rows}
        best = max((accuracy for curve in curves.values() for _, accuracy in curve.values()), default=0)
        for arm, curve in curves.items():
            rows = by_arm[arm]
            speed, accuracy = curve[SHOWN_BUDGET]
            each = ", ".join(f"{100 * row[f'accuracy@{SHOWN_BUDGET}']:.1f}" for row in rows)
            per_second = _mean(rows, f"tokens_per_second@{SHOWN_BUDGET}")
            scores = [f"{accuracy:.1%}", each, f"{speed:.1f}", f"{per_second:,.0f}", f"{aup(curve.values(), best):.0f}"]
            cost = ["", "", ""] if arm in UNTRAINED else _cost(rows)
            lines.append([trial.label, labels[arm], *scores, *cost])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cost(rows: list[dict[str, Any]]) -> list[str]:
    seconds = statistics.median(row["seconds"] for row in rows)
    return [f"{rows[0]['rate']:g}", str(rows[0]["steps"]), f"{seconds:.0f}"]


def _curve(rows: list[dict[str, Any]]) -> dict[int, tuple[float, float]]:
    return {one: (_mean(rows, f"tokens_per_forward@{one}"), _mean(rows, f"accuracy@{one}")) for one in BUDGETS}


def _mean(rows: list[dict[str, Any]], key: str) -> float:
    return statistics.fmean(row[key] for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tasks", nargs="*", choices=TRIALS, default=list(TRIALS))
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--arms", nargs="*", choices=[*UNTRAINED, *ARMS], default=[*UNTRAINED, *ARMS])
    parser.add_argument("--seconds", type=float, default=30, help="Of training, for each run.")
    options = parser.parse_args()
    reuse_freed_memory()
    for task in options.tasks:
        comparison = Comparison(options.folder / f"{task}-{options.seconds:g}s", task, options.seconds)
        comparison.folder.mkdir(parents=True, exist_ok=True)
        for arm in (arm for arm in (*UNTRAINED, *TRIALS[task].arms) if arm in options.arms):
            for seed in options.seeds:
                remembered(comparison.folder / f"{arm}-{seed}.json", functools.partial(comparison.measure, arm, seed))
    paths = sorted(options.folder.glob(f"*-{options.seconds:g}s/*.json"))
    print(table([json.loads(path.read_text()) for path in paths]))


if __name__ == "__main__":
    main()
