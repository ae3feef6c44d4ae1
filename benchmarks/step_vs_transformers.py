"""Times one denoising step of the eighth-width model here and in `transformers`, on the same weights, on the CPU.

    pip install ".[oracle]"
    python benchmarks/step_vs_transformers.py

The model is the released config at an eighth of the width, with its first six layers. It keeps 128 experts (top 8),
the 262,144-token vocabulary and the 256-token canvas. Weights are random, so both samplers run a fixed number of
steps. Batch 1, a 256-token prompt, float32. Prefill, compilation and each side's first step are not counted.
"""

import argparse
import itertools
import json
import os
import statistics
import tempfile
import time
from typing import Any

import jax
import numpy as np
import torch
import transformers

import diffusiongemma_jax as dg
from diffusiongemma_jax import sampling

EIGHTH_WIDTH = {
    "hidden_size": 352,
    "intermediate_size": 264,
    "moe_intermediate_size": 88,
    "num_hidden_layers": 6,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "num_global_key_value_heads": 1,
    "global_head_dim": 128,
    "num_experts": 128,
    "top_k_experts": 8,
    "vocab_size": 262_144,
    "sliding_window": 1024,
}
# Their model insists on a vision tower, which no step runs.
UNUSED_VISION = {"model_type": "gemma4_vision", "num_hidden_layers": 1, "position_embedding_size": 4}
CANVAS = PROMPT_TOKENS = 256


class StepClock:
    """A streamer, which `transformers` calls after each denoising step."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put_draft(self, value: Any) -> None:
        self.times.append(time.perf_counter())

    def put(self, value: Any) -> None:
        pass

    def end(self) -> None:
        pass


def their_step_seconds(model: Any, prompt: list[int], steps: int) -> list[float]:
    clock = StepClock()
    model.generate(
        torch.tensor([prompt]),
        streamer=clock,
        max_new_tokens=CANVAS,
        max_denoising_steps=steps + 1,
        confidence_threshold=1e-30,
    )
    return [after - before for before, after in itertools.pairwise(clock.times)]


def our_step_seconds(lm: dg.LanguageModel, prompt: list[int], steps: int) -> tuple[list[float], int]:
    """The program that `generate` runs, asked to return after each step, and the bytes of its temporaries."""
    sampler = sampling.Diffusion(lm.stop_tokens, max_steps=steps + 1, stop=sampling.ConfidentAndStable(1e-30))
    state = sampling.init(lm.model, sampling.Requests.of([prompt], CANVAS))
    state = sampling.prefill(lm.model, lm.params, sampler, state, PROMPT_TOKENS)
    program = sampling.run.lower(lm.model, lm.params, sampler, state, int(sampling.Until.PASS)).compile()
    times = []
    while not state.done.all():
        state = jax.block_until_ready(program(lm.params, sampler, state, int(sampling.Until.PASS)))
        times.append(time.perf_counter())
    memory: Any = program.memory_analysis()
    return [after - before for before, after in itertools.pairwise(times)], memory.temp_size_in_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=3, help="timed steps in each round")
    parser.add_argument("--rounds", type=int, default=2, help="the two sides take turns, so that drift meets both")
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")

    torch.manual_seed(0)
    config = transformers.DiffusionGemmaConfig(
        text_config=EIGHTH_WIDTH, vision_config=UNUSED_VISION, canvas_length=CANVAS
    )
    model = transformers.DiffusionGemmaForBlockDiffusion(config).eval()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        lm = dg.load(folder, dtype="float32")
    prompt, canvas = np.random.default_rng(0).integers(0, 250_000, (2, PROMPT_TOKENS)).tolist()
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([prompt]), decoder_input_ids=torch.tensor([canvas])).logits[0].numpy()
    difference = float(np.abs(lm.decoder_logits(prompt, canvas) - logits).max())

    theirs, ours = [], []
    for _ in range(arguments.rounds):
        theirs += their_step_seconds(model, prompt, arguments.steps)
        seconds, temporary_bytes = our_step_seconds(lm, prompt, arguments.steps)
        ours += seconds
    result = {
        "speedup": round(statistics.median(theirs) / statistics.median(ours), 2),
        "our_step_seconds": np.round(ours, 3).tolist(),
        "transformers_step_seconds": np.round(theirs, 3).tolist(),
        "our_temporary_bytes": temporary_bytes,
        "canvas_by_vocabulary_bytes": logits.nbytes,
        "largest_logit_difference": difference,
        "cores": os.cpu_count(),
        "versions": {module.__name__: module.__version__ for module in (jax, torch, transformers)},
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
