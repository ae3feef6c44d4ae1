"""Many clients against `serve`, of which some leave midway and some send bad requests, and then `sample` alone.

    python benchmarks/serve_load.py SRC PROMPTS_FILE [--clients 32] [--seconds 300] [--mode ar]

The server is started here, on a free port of 127.0.0.1. The clients share its machine. Throughput counts only the
tokens of replies that were read to the end, and `sample`'s is over the same prompts, with its prefill.
"""

import argparse
import asyncio
import collections
import contextlib
import itertools
import json
import random
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import openai

import diffusiongemma_jax as dg
from diffusiongemma_jax.data.reader import Reader
from diffusiongemma_jax.serving.limits import Limits
from diffusiongemma_jax.text.messages import as_messages

# The share of requests of each kind.
KINDS = {"good": 0.8, "leaves": 0.1, "bad": 0.08, "oversized": 0.02}
BAD: list[dict[str, Any]] = [{"n": 0}, {"max_tokens": 10**6}, {"logit_bias": {"1": 1}}, {"extra_body": {"mode": "no"}}]
MEMORY_READINGS = 10


@dataclass
class Tally:
    outcomes: collections.Counter[str] = field(default_factory=collections.Counter)
    replies: dict[int, list[int]] = field(default_factory=dict)  # by the request's number
    first_token_seconds: list[float] = field(default_factory=list)


async def ask(client: openai.AsyncOpenAI, prompt: Any, number: int, tally: Tally) -> None:
    rng = random.Random(number)
    (kind,) = rng.choices(list(KINDS), list(KINDS.values()))
    keys: dict[str, Any] = {"model": "model", "messages": as_messages(prompt), "seed": 0, "stream": True}
    keys |= rng.choice(BAD) if kind == "bad" else {}
    keys |= {"user": "a" * Limits.max_request_bytes} if kind == "oversized" else {}
    began = time.perf_counter()
    try:
        async with await client.chat.completions.create(**keys) as stream:
            pieces: list[Any] = []
            async for piece in stream:
                pieces.append(piece)
                if len(pieces) == 1:
                    tally.first_token_seconds.append(time.perf_counter() - began)
                if kind == "leaves" and len(pieces) == 2:
                    break
            else:
                tally.replies[number] = pieces[-1].choices[0].token_ids
        outcome = "answered"
    except openai.APIError as error:
        outcome = str(getattr(error, "status_code", type(error).__name__))
    tally.outcomes[f"{kind}: {outcome}"] += 1


async def load(url: str, prompts: list[Any], clients: int, seconds: float, pid: int) -> tuple[Tally, float, list[int]]:
    """What happened, how long it took, and the server's resident memory in MB as it went."""
    client = openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0)
    numbers = itertools.count()
    tally = Tally()
    began = time.perf_counter()

    async def keep_asking() -> None:
        while time.perf_counter() - began < seconds:
            number = next(numbers)
            await ask(client, prompts[number % len(prompts)], number, tally)

    asking = asyncio.gather(*(keep_asking() for _ in range(clients)))
    memory = []
    for _ in range(MEMORY_READINGS):
        await asyncio.sleep(seconds / MEMORY_READINGS)
        memory.append(int(Path(f"/proc/{pid}/status").read_text().partition("VmRSS:")[2].split()[0]) // 1024)
    await asking
    await client.close()
    return tally, time.perf_counter() - began, memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("prompts")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--mode", default="diffusion")
    parser.add_argument("--max_new_tokens", type=int, default=128)
    parser.add_argument("--compared", type=int, default=160, help="how many of the replies `sample` makes again")
    args = parser.parse_args()
    prompts = [record.prompt for record in Reader("sample").all_records(args.prompts)]
    random.Random(0).shuffle(prompts)
    options = {"mode": args.mode, "max_new_tokens": args.max_new_tokens}

    flags = options | {"checkpoint": args.checkpoint, "name": "model", "port": 0}
    command = [sys.executable, "-m", "diffusiongemma_jax", "serve", "--json", *(f"--{k}={v}" for k, v in flags.items())]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server, contextlib.ExitStack() as stack:
        stack.callback(server.send_signal, signal.SIGINT)
        assert server.stdout is not None
        url = json.loads(server.stdout.readline())["url"]
        asyncio.run(load(url, prompts[::-1], args.clients, 1, server.pid))  # It compiles the small programs.
        alone, _, _ = asyncio.run(load(url, prompts[::-1][2 * args.clients :], 1, args.seconds / 15, server.pid))
        tally, seconds, memory = asyncio.run(load(url, prompts, args.clients, args.seconds, server.pid))

    compared = sorted(tally.replies)[: args.compared]
    lm = dg.load(args.checkpoint)
    outputs, timing = lm.generate_timed([prompts[number % len(prompts)] for number in compared], **options)
    result = {
        "outcomes": dict(sorted(tally.outcomes.items())),
        "memory_mb": memory,
        "tokens_per_second": sum(map(len, tally.replies.values())) / seconds,
        "sample_tokens_per_second": sum(len(o.tokens) for o in outputs)
        / (timing.prefill_seconds + timing.decode_seconds),
        "same_as_sample": sum(tally.replies[n] == output.tokens for n, output in zip(compared, outputs, strict=True)),
        "compared": len(compared),
        "first_token_seconds_p50_p99": np.percentile(tally.first_token_seconds, [50, 99]).tolist(),
        "alone_first_token_seconds_p50": np.median(alone.first_token_seconds),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
