"""Trains short conversions that each change one ingredient, and scores them on the end of the training file.

    python experiments/conversion/ablate.py TRAIN_FILE FOLDER [--arms defaults kl ...] [--steps N]

Each arm prints one line of JSON. Arms that have finished are only scored again.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import diffusiongemma_jax as dg
from diffusiongemma_jax.configs import convert

PARENT = "HuggingFaceTB/SmolLM2-135M-Instruct"
VALIDATION = 64  # lines

ARMS: dict[str, dict[str, Any]] = {
    "defaults": {},
    "uniform_noise": {"noise.corruption": "uniform"},
    "kl": {"convert.loss": "kl"},
    "no_growth": {"convert.first_canvas": 7},
    "no_decay": {"convert.decay": 1.0},
    "no_decoder_adapters": {"model.decoder_rank": 0},
    "another_seed": {"seed": 1},
    "another_seed_long_warmup": {"seed": 1, "optimizer.warmup_floor": 20},
}


def train(changes: dict, data: Path, workdir: Path, steps: int) -> None:
    config = convert.get_config()
    config.init = PARENT
    config.data.update(path=str(data), heldout_fraction=0.0)
    config.convert.kl_weight = 0.0  # So short a run forgets little, and the term is a tenth of a step.
    config.convert.update(row_tokens=96, canvas_tokens=96)
    config.optimizer.warmup_floor = 0  # One arm shows why the config has one.
    config.train.update(steps=steps, eval_examples=0)
    config.update_from_flattened_dict(changes)
    dg.train(config, workdir)


def score(workdir: Path, records: list[dict]) -> dict:
    """In hybrid mode, whose accuracy is AR mode's, and whose tokens per forward measure the canvas."""
    prompts = [record["prompt"] for record in records]
    outputs = dg.load(workdir).generate(prompts, mode="hybrid", pass_tokens=8, max_new_tokens=64)
    right = sum(output.text.strip() == one["response"].strip() for one, output in zip(records, outputs, strict=True))
    tokens_per_forward = sum(len(output.tokens) for output in outputs) / sum(output.forwards for output in outputs)
    return {"exact": right / len(records), "tokens_per_forward": tokens_per_forward}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train_file", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--arms", nargs="+", default=list(ARMS), choices=ARMS)
    parser.add_argument("--steps", type=int, default=50)
    arguments = parser.parse_args()

    lines = arguments.train_file.read_text(encoding="utf-8").splitlines(keepends=True)
    validation = [json.loads(line) for line in lines[-VALIDATION:]]
    for arm in arguments.arms:
        folder = arguments.folder / arm
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "train.jsonl").write_text("".join(lines[:-VALIDATION]), encoding="utf-8")
        train(ARMS[arm], folder / "train.jsonl", folder / "run", arguments.steps)
        print(json.dumps({"arm": arm, **score(folder / "run", validation)}), flush=True)


if __name__ == "__main__":
    main()
