"""Scores a converted model in each mode on a test file, and its AR loss on text that has nothing to do with the task.

    python experiments/conversion/measure.py RUN TEST_FILE [--limit N] [--modes ar hybrid]

The unrelated text is the Apache licence at the top of this repository, and the opening of Python's own language
reference, which comes with the interpreter.
"""

import argparse
import json
from pathlib import Path
from pydoc_data.topics import topics

import jax
import numpy as np

import diffusiongemma_jax as dg
from diffusiongemma_jax.data.reader import Reader
from diffusiongemma_jax.evaluation.scores import quality
from diffusiongemma_jax.tasks import ExactMatch

PARENT = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW, WINDOWS = 256, 8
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
    parser.add_argument("run")
    parser.add_argument("test_file")
    parser.add_argument("--modes", nargs="+", default=["ar", "diffusion", "hybrid"])
    parser.add_argument("--limit", type=int, help="scores this many problems, drawn at random")
    parser.add_argument("--max_new_tokens", type=int, default=128)
    parser.add_argument("--confidence", type=float, help="of diffusion mode, instead of the one that the run chose")
    parser.add_argument("--chat", action="store_true", help="AR mode is then the parent's, and nothing is forgotten")
    arguments = parser.parse_args()

    lm, parent = (dg.load(src, dtype="float32") for src in (arguments.run, PARENT))
    records = Reader("eval").all_records(arguments.test_file)
    problems = [records[index].problem for index in np.random.default_rng(0).permutation(len(records))]
    problems = problems[: arguments.limit]
    prompts = [problem.prompt for problem in problems]
    replies = {}
    for mode in arguments.modes:
        model = parent if arguments.chat and mode == "ar" else lm
        confidence = arguments.confidence if mode == "diffusion" else None
        outputs = model.generate(
            prompts, mode=mode, confidence=confidence, max_new_tokens=arguments.max_new_tokens, batch_size=16
        )
        replies[mode] = [output.tokens for output in outputs]
        row = {"mode": mode, "n": len(outputs)}
        if not arguments.chat:
            verdicts = [
                ExactMatch().is_correct(*pair) for pair in zip(problems, (o.text for o in outputs), strict=True)
            ]
            row |= quality(np.array([verdicts]))
        row["tokens_per_forward"] = sum(map(len, replies[mode])) / sum(output.forwards for output in outputs)
        if "ar" in replies:
            row["same_as_ar"] = sum(ours == ar for ours, ar in zip(replies[mode], replies["ar"], strict=True))
        print(json.dumps(row), flush=True)
    for name, text in {} if arguments.chat else TEXTS.items():
        print(json.dumps({"text": name, "before": next_token_loss(parent, text), "after": next_token_loss(lm, text)}))


if __name__ == "__main__":
    main()
