"""Accuracy and calibration of `classify` on a file that `prepare.py` wrote.

python experiments/classification/calibration.py RUN FILE [--ar_limit N]

"""

import argparse
import json
import time
from pathlib import Path

import numpy as np

import diffusiongemma_jax as dg
from diffusiongemma_jax.evaluation.intervals import wilson_interval

BINS = 15
TIMED = 32


def scores(probabilities: np.ndarray, truth: np.ndarray) -> dict[str, object]:
    """The expected calibration error (ECE) is over bins of equal width, as in Guo et al. (arXiv 1706.04599)."""
    confidence = probabilities.max(1)
    is_right = probabilities.argmax(1) == truth
    bins = np.minimum(confidence * BINS, BINS - 1).astype(int)
    return {
        "n": len(truth),
        "accuracy": is_right.mean(),
        "accuracy_ci95": wilson_interval(is_right.sum(), len(truth)),
        "mean_confidence": confidence.mean(),
        "ece": np.abs(np.bincount(bins, confidence - is_right)).sum() / len(truth),
        "log_loss": -np.log(probabilities[np.arange(len(truth)), truth]).mean(),
        "brier": ((probabilities - np.eye(probabilities.shape[1])[truth]) ** 2).sum(1).mean(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("file", type=Path)
    parser.add_argument("--ar_limit", type=int, default=500, help="AR mode is slower, and scores only the first")
    args = parser.parse_args()

    def read(path: Path) -> list[dict[str, str]]:
        return list(map(json.loads, path.read_text(encoding="utf-8").splitlines()))

    labels = sorted({record["response"] for record in read(args.file.with_name("train.jsonl"))})
    records = read(args.file)
    prompts = [record["prompt"] for record in records]
    truth = np.array([labels.index(record["response"]) for record in records])
    lm = dg.load(args.run, dtype="float32")
    for mode, limits in {"diffusion": [len(prompts), args.ar_limit], "ar": [args.ar_limit]}.items():
        probabilities = lm.classify(prompts[: limits[0]], labels, mode=mode)
        began = time.process_time()
        lm.classify(prompts[:TIMED], labels, mode=mode)  # Everything is compiled by now.
        speed = {"cpu_seconds_a_prompt": (time.process_time() - began) / TIMED}
        for limit in limits:
            print(json.dumps({"mode": mode, **scores(probabilities[:limit], truth[:limit]), **speed}), flush=True)


if __name__ == "__main__":
    main()
