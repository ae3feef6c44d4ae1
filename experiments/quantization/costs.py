"""What quantising costs a Sudoku run, and a language model on a text: `costs.py RUN MODEL TEXT`."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import log_softmax

import diffusiongemma_jax as dg
from diffusiongemma_jax.model.weights import bytes_per_device

WINDOWS, WINDOW = 16, 256


def compare(src: str, logits: Callable[[dg.LanguageModel], Any], scores: Callable[[str, Any], dict[str, Any]]) -> None:
    exact = None
    for scheme in ("none", "int8", "int4"):
        lm = dg.load(src, "float32", quantize=scheme)
        found = np.concatenate(logits(lm))
        exact = found if exact is None else exact
        ours, theirs = log_softmax(found, -1), log_softmax(exact, -1)
        costs = {
            "weight_bytes": bytes_per_device(lm.params),
            "mean_logit_error": float(np.abs(found - exact).mean()),
            "kl_nats": float((np.exp(theirs) * (theirs - ours)).sum(-1).mean()),
            "same_argmax": float((found.argmax(-1) == exact.argmax(-1)).mean()),
        }
        print(json.dumps({"model": src, "quantize": scheme, **costs, **scores(scheme, ours)}), flush=True)


def sudoku(run: str) -> None:
    """Logits are those of a first step, from noise."""
    puzzles = [reply["prompt"] for reply in dg.evaluate(run, limit=64)["replies"]]
    noise = np.random.default_rng(0).integers(0, 260, (len(puzzles), 37))

    def logits(lm: dg.LanguageModel) -> Any:
        chats = ([{"role": "user", "content": puzzle}] for puzzle in puzzles)
        return [lm.decoder_logits(chat, canvas) for chat, canvas in zip(chats, noise, strict=True)]

    def scores(scheme: str, log_probs: Any) -> dict[str, Any]:
        found = dg.evaluate(run, quantize=scheme, limit=2048)
        return {key: found[key] for key in ("accuracy", "accuracy_ci95", "effective_steps")}

    compare(run, logits, scores)


def language(model: str, text: str) -> None:
    tokenizer = dg.load(model).tokenizer
    assert tokenizer is not None
    windows = tokenizer.document(Path(text).read_text())[: WINDOWS * WINDOW].reshape(WINDOWS, WINDOW)
    targets = windows[:, 1:].ravel()

    def scores(scheme: str, log_probs: Any) -> dict[str, Any]:
        perplexity = np.exp(-log_probs[np.arange(len(targets)), targets].mean())
        return {"accuracy": float((log_probs.argmax(-1) == targets).mean()), "perplexity": float(perplexity)}

    compare(model, lambda lm: [lm.encoder_logits(window)[:-1] for window in windows], scores)


if __name__ == "__main__":
    sudoku(sys.argv[1])
    language(*sys.argv[2:])
