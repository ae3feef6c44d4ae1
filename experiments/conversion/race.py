"""Times a converted model's three modes at batch 1, beside `transformers`' `generate` on the same weights.

    python experiments/conversion/race.py EXPORT TEST_FILE [--limit N] [--llama_server PORT]

All answer each prompt in turn, greedily and in float32, so a busy moment meets them all. A time is the whole
call's, with its prefill, after a first call that compiles. It needs the `oracle` extra.
"""

import argparse
import collections
import functools
import json
import time
import urllib.request
from typing import Any

import numpy as np
import torch
import transformers

import diffusiongemma_jax as dg
from diffusiongemma_jax.data.reader import Reader


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("export")
    parser.add_argument("test_file")
    parser.add_argument("--limit", type=int, default=16)
    parser.add_argument("--max_new_tokens", type=int, default=128)
    parser.add_argument("--confidence", type=float, help="of diffusion mode, instead of the one that the run chose")
    parser.add_argument("--llama_server", type=int, help="also times the llama.cpp server on this port of 127.0.0.1")
    arguments = parser.parse_args()

    lm = dg.load(arguments.export, dtype="float32")
    assert lm.tokenizer is not None
    rival: Any = transformers.AutoModelForCausalLM.from_pretrained(arguments.export, dtype=torch.float32)
    records = Reader("eval").all_records(arguments.test_file)
    drawn = np.random.default_rng(0).permutation(len(records))[: arguments.limit]
    prompts = [lm.tokenizer.prompt(records[index].prompt) for index in drawn]

    def ours(mode: str, prompt: list[int]) -> list[int]:
        confidence = arguments.confidence if mode == "diffusion" else None
        (output,) = lm.generate([prompt], mode=mode, confidence=confidence, max_new_tokens=arguments.max_new_tokens)
        return output.tokens

    def theirs(prompt: list[int]) -> list[int]:
        ids = torch.tensor([prompt])
        options = {"do_sample": False, "max_new_tokens": arguments.max_new_tokens}
        return rival.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()

    def llama_cpp(prompt: list[int]) -> list[int]:
        body = {"prompt": prompt, "n_predict": arguments.max_new_tokens, "temperature": 0}
        body |= {"cache_prompt": False, "return_tokens": True}
        url = f"http://127.0.0.1:{arguments.llama_server}/completion"
        with urllib.request.urlopen(url, json.dumps(body).encode()) as response:
            return json.load(response)["tokens"]

    racers = {mode: functools.partial(ours, mode) for mode in ("ar", "diffusion", "hybrid")} | {"transformers": theirs}
    if arguments.llama_server:
        racers["llama.cpp"] = llama_cpp
    # Prompts are padded to a power of two, and each such length compiles once.
    for prompt in {(len(prompt) - 1).bit_length(): prompt for prompt in prompts}.values():
        for racer in racers.values():
            racer(prompt)
    seconds = dict.fromkeys(racers, 0.0)
    replies = collections.defaultdict(list)
    for prompt in prompts:
        for name, racer in racers.items():
            began = time.perf_counter()
            replies[name].append(racer(prompt))
            seconds[name] += time.perf_counter() - began
    for name, its_replies in replies.items():
        same = sum(one == ar for one, ar in zip(its_replies, replies["ar"], strict=True))
        rate = sum(map(len, its_replies)) / seconds[name]
        print(json.dumps({"name": name, "n": len(prompts), "tokens_per_second": rate, "same_as_ar": same}))


if __name__ == "__main__":
    main()
