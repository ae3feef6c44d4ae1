"""Scores one model in both modes, and its next-token loss on text that has nothing to do with the task.

    python experiments/smollm2_json/measure.py SRC DATA_FOLDER [--limit N] [--splits test ...]

The unrelated text is the Apache licence at the top of this repository, and the opening of Python's own language
reference, which comes with the interpreter.
"""

import argparse
import dataclasses
import json
from pathlib import Path
from pydoc_data.topics import topics

import jax
import numpy as np

import diffusiongemma_jax as dg
from diffusiongemma_jax.data.reader import Reader
from diffusiongemma_jax.evaluation.scores import evaluate
from diffusiongemma_jax.tasks import ExactMatch

CANVAS, WINDOW, WINDOWS = 28, 256, 8
TEXTS = {
    "licence": (Path(__file__).parents[2] / "LICENSE").read_text(encoding="utf-8"),
    "python_reference": topics["execmodel"] + topics["objects"],
}


def next_token_loss(lm: dg.LanguageModel, text: str) -> float:
    """In nats a token, over the first windows of `text`, with its white space made plain."""
    assert lm.tokenizer is not None
    windows = lm.tokenizer.document(" ".join(text.split()))[: WINDOWS * WINDOW].reshape(WINDOWS, WINDOW)
    scores = (np.asarray(jax.nn.log_softmax(lm.encoder_logits(window))) for window in windows)
    return -float(np.mean([s[np.arange(WINDOW - 1), w[1:]] for s, w in zip(scores, windows, strict=True)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("src")
    parser.add_argument("data", type=Path)
    parser.add_argument("--splits", nargs="*", default=["test", "test_new_words"])
    parser.add_argument("--modes", nargs="+", default=["diffusion", "ar"])
    parser.add_argument("--limit", type=int, help="the most problems to score in a split")
    arguments = parser.parse_args()

    lm = dg.load(arguments.src, dtype="float32")
    # A model that has not been converted has no canvas of its own.
    lm = dataclasses.replace(lm, model=lm.model.clone(config=dataclasses.replace(lm.config, canvas_length=CANVAS)))
    for split in arguments.splits:
        records = Reader("eval", task=ExactMatch()).all_records(str(arguments.data / f"{split}.jsonl"))
        problems = [record.problem for record in records[: arguments.limit]]
        for mode in arguments.modes:
            scores = evaluate(lm, ExactMatch(), problems, mode=mode, max_new_tokens=CANVAS)
            (example,) = lm.generate([problem.prompt for problem in problems[:8]], mode=mode, max_new_tokens=CANVAS)[:1]
            print(json.dumps({"split": split, "mode": mode, **scores, "first_reply": example.text}), flush=True)
    print(json.dumps({f"{name}_loss": next_token_loss(lm, text) for name, text in TEXTS.items()}))


if __name__ == "__main__":
    main()
