"""Slots that grow and a prefix cache, beside `generate`, which has neither."""

import dataclasses
import io
import queue

import jax
import numpy as np
import pytest

import diffusiongemma_jax as dg
from diffusiongemma_jax.sampling import Until
from diffusiongemma_jax.sampling.model_info import encode_requests
from diffusiongemma_jax.serving.engine import Engine
from diffusiongemma_jax.serving.jobs import Job
from diffusiongemma_jax.serving.limits import Limits
from diffusiongemma_jax.serving.prefix_cache import PrefixCache
from tests.sampling.test_constraints import PLAIN, SHIFTED, untrained
from tests.support import DENSE, MOE, exhaustive, random_lm, random_tokens

LIMITS = Limits(batch_size=2, min_context=32)
AR = {"mode": "ar", "temperature": 1.0}


def job_for(lm, prompt, most, seed=0, **options):
    _, sampler, (encoded,) = encode_requests(lm._info, [prompt], options | {"max_new_tokens": most})
    return Job(encoded, sampler, most, lm.tokenizer, seed)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        pytest.param(random_lm, {"max_steps": 2}, marks=pytest.mark.extended),
        exhaustive(random_lm, AR | {"repetition_penalty": 2.0}),
        exhaustive(random_lm, AR | {"mode": "hybrid"}),
        exhaustive(lambda: random_lm(MOE, data=2, tensor=2), {"max_steps": 2}),
        exhaustive(lambda: untrained(PLAIN), {"max_steps": 2}),
        exhaustive(lambda: untrained(SHIFTED), {"confidence": 0.0, "temperature": 1.0}),
        exhaustive(lambda: untrained(SHIFTED), AR | {"mode": "hybrid"}),
    ],
)
def test_a_conversation_is_encoded_once_and_a_batch_grows_under_a_reply(model, options):
    lm = model()
    first = random_tokens(4)
    with Engine(lm, LIMITS) as engine:
        short = job_for(lm, first, 20, **options)
        short.reports = Until.PASS
        long = job_for(lm, random_tokens(30, seed=1), 20, seed=5, **options)
        ends = queue.SimpleQueue()
        long.listener = ends.put
        updates = queue.SimpleQueue()

        def interrupt(snapshot):
            """On the engine's thread, so that the second job surely arrives in the middle of the first."""
            engine.submit(long)
            short.listener = updates.put

        short.listener = interrupt
        engine.submit(short)
        while not (snapshot := updates.get()).is_done:
            pass
        replies = [snapshot.so_far, ends.get().so_far]
        later = job_for(lm, first + replies[0].tokens + [3, 4], 20, **options)
        replies.append(list(engine.follow(later))[-1].so_far)
    assert later.cached_tokens >= len(first) + len(replies[0].tokens) - lm.config.canvas_length - 1 > 0
    for job, reply in zip((short, long, later), replies, strict=True):
        (output,) = lm.generate([job.prompt.tokens], max_new_tokens=20, seed=job.seed, **options)
        assert reply == output and reply.log_probs == pytest.approx(output.log_probs, abs=1e-3)


def test_the_prefix_cache_keeps_to_its_budget_and_never_reuses_what_a_ring_has_lost():
    cache = PrefixCache(DENSE, budget=20)
    assert DENSE.window == 5
    cache.add(np.arange(4), "short", 10)
    cache.add(np.arange(10, 18), "wrapped", 10)
    assert cache.find(np.array([0, 1, 9])) == (2, "short")
    assert cache.find(np.arange(10, 17)) == (0, None)
    assert cache.find(np.arange(10, 30)) == (8, "wrapped")
    cache.add(np.array([7]), "new", 10)
    assert cache.find(np.arange(4)) == (0, None)


@pytest.mark.extended
def test_chat_continues_its_conversation_as_generate_would(cli, tiny_run, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("12\n\nwrong\n/undo\n3\\\n4\n/clear\n12\n/exit\nunread\n"))
    first, _, second, again = cli.json("chat", f"--checkpoint={tiny_run}", "--max_new_tokens=9", "--watch")
    turns = [("user", "12"), ("assistant", first["text"]), ("user", "3\n4")]
    messages = [{"role": role, "content": text} for role, text in turns]
    assert second["tokens"] == dg.load(tiny_run).generate([messages], max_new_tokens=9)[0].tokens
    assert again["tokens"] == first["tokens"]


@pytest.mark.exhaustive
def test_a_model_that_gives_nan_fails_its_job_and_not_the_engine():
    lm = random_lm()
    broken = dataclasses.replace(lm, params=jax.tree.map(lambda weight: weight * np.nan, lm.params))
    with Engine(broken, LIMITS) as engine:
        for _ in range(2):
            with pytest.raises(dg.NonFiniteError):
                list(engine.follow(job_for(lm, [1, 2], 4, max_steps=2)))
