import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax

import diffusiongemma_jax as dg
from diffusiongemma_jax import sampling
from diffusiongemma_jax.sampling import Requests, Until, hybrid
from diffusiongemma_jax.sampling.state import Draft
from tests.support import DENSE, MOE, exhaustive, random_lm, random_tokens

C = MOE.canvas_length
PROMPTS = [random_tokens(length, seed=length) for length in (1, 4, 13, 30)]


def replies(outputs):
    return [(output.tokens, output.finish_reason) for output in outputs]


@pytest.mark.parametrize("drawing", [{}, {"temperature": 4.0}, {"temperature": 6.0, "top_k": 9, "top_p": 0.9}], ids=str)
@pytest.mark.parametrize("limit", [1, C, C + 1, 4 * C + 2])
def test_it_equals_ar_token_for_token_with_a_useless_draft(drawing, limit):
    generate = functools.partial(random_lm().generate, PROMPTS, max_new_tokens=limit, seed=5, **drawing)
    outputs = generate(mode="hybrid", max_steps=3)
    assert replies(outputs) == replies(generate(mode="ar"))
    assert all(output.forwards == sum(output.steps) == output.verifications <= limit for output in outputs)
    if drawing and limit > 4 * C:
        assert len(set(outputs[0].tokens)) > 3 and outputs[0].verifications > limit // 2


@pytest.mark.parametrize("mode", ["ar", "hybrid"])
def test_scores_are_those_of_the_untempered_logits(mode):
    lm = random_lm()
    outputs = lm.generate(PROMPTS, mode=mode, temperature=4.0, top_k=9, max_new_tokens=2 * C)
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        p = softmax(np.float64(lm.encoder_logits(prompt + output.tokens))[len(prompt) - 1 : -1], -1)
        np.testing.assert_allclose(output.log_probs, np.log(p[range(2 * C), output.tokens]), atol=1e-3)
        np.testing.assert_allclose(output.confidence, p.max(-1), atol=1e-3)


def test_it_stops_where_ar_does():
    options = {"max_new_tokens": 3 * C, "temperature": 4.0}
    stop = random_lm().generate(PROMPTS, mode="ar", **options)[0].tokens[C + 2]
    generate = functools.partial(dataclasses.replace(random_lm(), stop_tokens=(99, stop)).generate, PROMPTS, **options)
    outputs = generate(mode="hybrid")
    assert replies(outputs) == replies(generate(mode="ar")) and outputs[0].finish_reason == "stop"


@pytest.mark.parametrize("wrong", [(), (3,), (C - 1,), (2, C + 4)], ids=str)
def test_a_pass_accepts_a_draft_up_to_its_first_mistake(monkeypatch, wrong):
    """The drafts are AR's own reply, with mistakes. The prompt is longer than a canvas, and is not prefilled."""
    monkeypatch.setattr(hybrid, "_POSITIONS_AT_ONCE", 3)
    lm, prompt, length = random_lm(), PROMPTS[2], 2 * C + 1
    expected = lm.generate([prompt] * 4, mode="ar", temperature=4.0, max_new_tokens=length)[0].tokens
    drafts = np.array(expected[:-1])
    drafts[list(wrong)] = (drafts[list(wrong)] + 1) % MOE.vocab_size
    sampler = sampling.Hybrid(sampling.Diffusion(max_steps=1), sampling.Autoregressive(temperature=4.0))
    state, lengths = sampling.init(lm.model, Requests.of([prompt], length)), []
    while not state.done[0]:
        canvas = drafts.reshape(2, C)[int(state.reply_length[0]) // C % 2]
        state = state.replace(draft=state.draft.replace(argmax=jnp.asarray(canvas[None], jnp.int32)))
        state = sampling.run(lm.model, lm.params, sampler, state, Until.PASS)
        lengths.append(int(state.reply_length[0]))
    assert state.requests.tokens[0, len(prompt) :].tolist() == expected
    after_each_pass = sorted({1, C + 1, length, *(place + 1 for place in wrong)})
    assert lengths == [0, *after_each_pass]  # The first pass is all prompt.
    assert state.steps.sum() == len(after_each_pass)


@pytest.mark.parametrize("finished", [False, True])
def test_the_pass_that_verifies_a_draft_also_makes_the_next(finished):
    """A right draft that is `finished` has the next canvas drafted beside it. A wrong one is denoised again."""
    lm, prompt = random_lm(), PROMPTS[0]
    reply = lm.generate([prompt] * 4, mode="ar", temperature=4.0, max_new_tokens=2 * C + 1)[0].tokens
    sampler = sampling.Hybrid(sampling.Diffusion(max_steps=1), sampling.Autoregressive(temperature=4.0))
    start = sampling.init(lm.model, Requests.of([prompt], 2 * C + 13))
    state = sampling.run(lm.model, lm.params, sampler, start, Until.PASS)
    context, previous = prompt, None
    canvas = sampler.drafter.canvas(lm.model, sampling.init(lm.model, Requests.of([prompt], C)))[0]
    first = lm.belief(context, canvas)
    assert state.reply_length[0] == 1 and state.draft.argmax[0].tolist() == first.argmax.tolist()

    draft = jnp.array([reply[:C]]) if finished else (jnp.array([reply[:C]]) + 1) % MOE.vocab_size
    state = state.replace(
        draft=state.draft.replace(argmax=draft), carry=state.carry._replace(ready=jnp.array([finished]))
    )
    if finished:
        context, pinned = prompt + reply[:C], 0
        canvas = sampler.drafter.canvas(
            lm.model, state.replace(length=state.length + C - 1, draft=Draft.blank(lm.model, 1))
        )[0]
    else:
        previous, pinned = first, 1
        canvas = sampler.drafter.canvas(lm.model, state)[0]
    expected = lm.belief(context, canvas, previous)
    state = sampling.run(lm.model, lm.params, sampler, state, Until.PASS)
    assert state.reply_length[0] == (C + 1 if finished else 2)
    assert state.draft.argmax[0, pinned:].tolist() == expected.argmax[pinned:].tolist()
    np.testing.assert_allclose(state.draft.conditioning[0], expected.embedding, atol=1e-3)


@pytest.mark.extended
def test_at_temperature_1_replies_follow_the_ar_distribution():
    config = dataclasses.replace(DENSE, vocab_size=3, canvas_length=3, softcap=1.0)
    lm, prompt, count = random_lm(config), [2, 0], 4096
    outputs = lm.generate(
        [prompt] * count, mode="hybrid", temperature=1.0, max_new_tokens=4, max_steps=2, batch_size=512
    )
    every = list(itertools.product(range(3), repeat=4))
    chances = [softmax(np.float64(lm.encoder_logits([*prompt, *one])[1:-1]), -1)[range(4), one].prod() for one in every]
    observed = np.bincount([every.index(tuple(output.tokens)) for output in outputs], minlength=len(every))
    expected, common = np.array(chances) * count, np.array(chances) * count >= 5
    pooled = ([*counts[common], counts[~common].sum()] for counts in (observed, expected))
    assert common.sum() > 20 and stats.chisquare(*pooled).pvalue > 0.001


@pytest.mark.parametrize("axes", [exhaustive({"data": 2, "tensor": 2})], ids=str)
def test_a_mesh_changes_neither_hybrid_replies_nor_fills(axes):
    config = dataclasses.replace(MOE, vocab_size=2048)
    lms = [random_lm(config, tuple(range(500, 2000)), **one) for one in (axes, {})]
    for options in ({"mode": "hybrid", "temperature": 2.0}, {"fixed": [[None] * C + [7]] * 4}):
        sharded, whole = (lm.generate(PROMPTS, max_new_tokens=2 * C, max_steps=2, **options) for lm in lms)
        assert sharded == whole


def test_non_finite_weights_fail():
    lm = random_lm()
    with pytest.raises(dg.NonFiniteError):
        broken = dataclasses.replace(lm, params=jax.tree.map(lambda weight: weight * np.nan, lm.params))
        broken.generate(PROMPTS, mode="hybrid", max_new_tokens=C)
