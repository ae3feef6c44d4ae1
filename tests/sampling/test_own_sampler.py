"""A user's rules and samplers, and the scores of a reply's tokens, against plain loops over whole logits."""

import dataclasses
import functools
import re
from pathlib import Path
from typing import ClassVar

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

import diffusiongemma_jax as dg
from diffusiongemma_jax import sampling
from diffusiongemma_jax.core.registry import run_user_file
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.kernels.belief import stream_belief
from diffusiongemma_jax.sampling.generation import read_outputs
from diffusiongemma_jax.sampling.rollouts import roll_out
from tests import reference
from tests.support import DENSE, backend, random_lm, random_tokens

ROOT = Path(__file__).parents[2]
ONE_LAYER = dataclasses.replace(DENSE, num_layers=1, layer_types=("full",))
C, STEPS, BOUND = ONE_LAYER.canvas_length, 6, 3.0
PROMPTS = [random_tokens(length, seed=length) for length in (2, 5, 9, 14, 20)]
LIMITS = {"max_new_tokens": 2 * C, "batch_size": 2}  # Slots are refilled, and a reply has two canvases.
Renoise = run_user_file(str(ROOT / "examples/own_sampler.py")).Renoise
RENOISE = Renoise(accept=sampling.EntropyBound(BOUND), stop=sampling.Never(), max_steps=STEPS, count=2)


@pytest.fixture
def lm():
    return random_lm(ONE_LAYER)


def plain_renoise(lm, index):
    """The example's sampler, with the log-probability and the confidence of each token."""
    draws = reference.Draws(lm.config, 0, index)
    reply, scores = [], []
    for number in range(2):
        canvas, tempered = draws.noise(number, 0), None
        accepted, renoised, kept = np.zeros(C, bool), np.zeros(C, bool), np.zeros((C, 2))
        for n in range(1, STEPS + 1):
            tempered = np.asarray(lm.decoder_logits(PROMPTS[index] + reply, canvas, tempered))
            tempered = tempered / (0.8 - 0.4 * (n - 1) / STEPS)
            log_p = log_softmax(np.float64(tempered), -1)
            chosen = log_p.argmax(-1) if n == STEPS else draws.samples(number, n - 1, tempered)
            is_new = ~accepted | (chosen != canvas)
            kept[is_new] = np.c_[log_p[range(C), chosen], np.exp(log_p.max(-1))][is_new]
            candidates = np.flatnonzero(accepted & ~renoised & (n % 2 == 0))
            remasked = np.isin(range(C), sorted(candidates, key=lambda at: log_p[at, canvas[at]])[:2])
            renoised |= remasked
            accepted = reference.accepted(reference.entropy(tempered), BOUND) & ~remasked
            canvas = np.where(accepted, chosen, draws.noise(number, n))
        assert renoised.any()
        reply += chosen.tolist()
        scores += kept.tolist()
    return reply, np.array(scores)


def test_a_users_sampler_and_its_scores_equal_a_plain_loop(lm):
    outputs = lm.generate(PROMPTS, sampler=RENOISE, **LIMITS)
    for index, output in enumerate(outputs):
        tokens, scores = plain_renoise(lm, index)
        assert (output.tokens, output.steps, output.forwards) == (tokens, [STEPS] * 2, 2 * STEPS + 1)
        np.testing.assert_allclose(np.c_[output.log_probs, output.confidence], scores, atol=2e-3)
    named = {"mode": "renoise", "max_steps": STEPS, "entropy_bound": BOUND, **LIMITS}
    assert lm.generate(PROMPTS, stop="never", **named) == outputs
    assert lm.generate(PROMPTS, stop=sampling.Never(), mode_args={"count": 0}, **named) != outputs


def test_a_request_that_is_inserted_in_the_middle_of_a_canvas_gets_a_new_carry(lm):
    requests = functools.partial(sampling.Requests.of, max_new_tokens=2 * C, capacity=96)
    state = sampling.init(lm.model, jax.device_put(requests(PROMPTS[:2]), lm.model.backend.sharding()))
    state = sampling.prefill(lm.model, lm.params, RENOISE, state, 32)
    for _ in range(4):
        state = sampling.run(lm.model, lm.params, RENOISE, state, int(sampling.Until.PASS))
    before = np.array(state.carry)
    state = sampling.insert(lm.model, state, 1, requests(PROMPTS[2:3], indices=[2]))
    state = sampling.prefill(lm.model, lm.params, RENOISE, state, 32)
    assert before[1].any() and state.carry.tolist() == [before[0].tolist(), [False] * C]


@pytest.mark.extended
@pytest.mark.parametrize(("sampler", "kept"), [(RENOISE, 1), (sampling.Autoregressive(temperature=3.0), 0)])
def test_any_sampler_writes_rollouts(lm, sampler, kept):
    state = sampling.init(lm.model, sampling.Requests.of(PROMPTS, 2 * C))
    state = sampling.prefill(lm.model, lm.params, sampler, state, 20)
    rollouts = roll_out(lm.model, lm.params, sampler, state, group_size=2, slots=3, kept=kept)
    outputs = list(read_outputs(rollouts.state, None))
    assert outputs[::2] == lm.generate(PROMPTS, sampler=sampler, **LIMITS) != outputs[1::2]


@pytest.mark.extended
def test_a_users_sampler_drafts_for_hybrid_mode(lm):
    outputs = lm.generate(PROMPTS, sampler=sampling.Hybrid(RENOISE, sampling.Autoregressive(temperature=3.0)), **LIMITS)
    expected = lm.generate(PROMPTS, mode="ar", temperature=3.0, **LIMITS)
    assert [output.tokens for output in outputs] == [output.tokens for output in expected]


@flax.struct.dataclass
class WriteThenRemask:
    """Writes token 5 everywhere, and takes the first half back at the next step."""

    def __call__(self, belief, step, key):
        remask = step.accepted & (jnp.arange(C) < C // 2) & (step.number == 2)
        return sampling.Decision(jnp.ones(C, bool), jnp.zeros(C, bool), remask, jnp.full(C, 5))


def test_a_rule_remasks_under_masked_noise_and_the_canvas_waits_for_it(lm):
    masked = dataclasses.replace(lm, sampler_defaults=SamplerSettings(corruption="masked", corruption_args={}))
    # At step 2 every token is settled, so the stop rule alone would finish the canvas.
    sampler = sampling.Diffusion(accept=WriteThenRemask(), stop=sampling.Confident(0.0), max_steps=3)
    (output,) = masked.generate(PROMPTS[:1], sampler=sampler, max_new_tokens=C, fixed=[[9]])
    belief = None
    canvases = [9] + [0] * (C - 1), [9] + [5] * (C - 1), [9] + [0] * (C // 2 - 1) + [5] * (C - C // 2)
    beliefs = [belief := lm.belief(PROMPTS[0], one, belief, 0.8 - 0.4 * n / 3) for n, one in enumerate(canvases)]
    assert output.steps == [3]
    assert output.tokens == [9, *belief.argmax[1 : C // 2].tolist(), *[5] * (C - C // 2)]
    assert (output.log_probs[0], output.confidence[0]) == (0, 1)
    np.testing.assert_allclose(output.log_probs[1 : C // 2], belief.top_log_probs[1 : C // 2, 0], atol=1e-3)
    is_known = (beliefs[0].argmax == 5) | (beliefs[0].sample == 5)
    later = [place for place in range(C // 2, C) if not is_known[place]]
    np.testing.assert_allclose(
        np.array(output.log_probs)[later], np.array(beliefs[1].canvas_log_prob)[later], atol=1e-3
    )


@pytest.mark.parametrize("axes", [{}, {"tensor": 2}], ids=str)
def test_the_canvas_tokens_probability_is_found_in_any_tile_or_shard(axes):
    rng = np.random.default_rng(0)
    hidden, table = np.float32(rng.normal(size=(2, 300, 8))), np.float32(rng.normal(size=(3072, 8)))
    canvas, temperature = rng.integers(0, 3072, (2, 300)), np.float32([0.5, 2])
    stream = jax.jit(functools.partial(stream_belief, softcap=30.0, backend=backend(**axes)))
    belief = stream(hidden, table, temperature, jax.random.split(jax.random.key(0), 2), canvas=canvas)
    log_p = log_softmax(np.float64(reference.logits(hidden, table)) / temperature[:, None, None], -1)
    np.testing.assert_allclose(
        belief.canvas_log_prob, np.take_along_axis(log_p, canvas[..., None], -1)[..., 0], atol=1e-3
    )


def test_the_manuals_sampler_from_scratch_equals_a_plain_loop(lm):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/own-sampler.md").read_text(encoding="utf-8"), re.DOTALL)
    exec(next(block for block in blocks if "class NoRepeats" in block), {"__name__": __name__})
    for prompt, output in zip(PROMPTS, lm.generate(PROMPTS, mode="no_repeats", **LIMITS), strict=True):
        log_p = log_softmax(np.float64(lm.encoder_logits(prompt + output.tokens))[len(prompt) - 1 : -1], -1)
        np.testing.assert_allclose(output.log_probs, log_p[range(2 * C), output.tokens], atol=1e-3)
        log_p[range(1, 2 * C), output.tokens[:-1]] = -np.inf
        assert (output.tokens, output.steps, output.forwards) == (log_p.argmax(-1).tolist(), [], 2 * C)


def test_run_takes_any_pytree_with_a_step(lm):
    @flax.struct.dataclass
    class Sevens:
        held_back: ClassVar[int] = 0

        def step(self, model, params, state):
            return state.append(jnp.full((len(state.length), 1), 7), ~state.done, ())

    state = sampling.run(lm.model, lm.params, Sevens(), sampling.init(lm.model, sampling.Requests.of([[1]], 3)))
    (output,) = read_outputs(state, None)
    assert (output.tokens, output.forwards, output.log_probs) == ([7, 7, 7], 3, [])


class Counts(sampling.Diffusion):
    def init_canvas(self, length):
        return 0

    def decide(self, carry, belief, step, key):
        return self.accept(belief, step, key), carry + 0.5


class DropsCarry(sampling.Diffusion):
    def decide(self, carry, belief, step, key):
        return self.accept(belief, step, key)


class StopsByPosition(sampling.Diffusion):
    def is_finished(self, carry, belief, step):
        return belief.entropy < 0.1


class Named(sampling.Diffusion):
    order: str = "random"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "renoize"}, "Did you mean 'renoise'"),
        ({"mode": "renoise", "mode_args": {"cuont": 1}}, "Did you mean 'count'"),
        ({"mode": "renoise", "mode_args": {"count": 0.5}}, "mode_args.count must be a whole number"),
        ({"mode": "renoise", "mode_args": {"max_steps": 1}}, "max_steps is a sampler setting"),
        ({"mode": "renoise", "top_p": 0.5}, "top_p does not apply in renoise mode"),
        ({"mode": "hybrid", "mode_args": {"drafter": {}}}, "Unknown argument of hybrid mode"),
        ({"sampler": RENOISE, "max_steps": 2}, "max_steps does not apply beside sampler=Renoise"),
        ({"sampler": RENOISE, "mode": "ar"}, "mode does not apply beside"),
        ({"sampler": sampling.Autoregressive(), "fixed": [[1]]}, "fixed does not apply"),
        ({"sampler": "renoise"}, "A name goes in mode"),
        ({"sampler": Renoise}, "takes an instance"),
        ({"sampler": sampling.Speculative()}, "only to a shifted model"),
        ({"sampler": Named()}, "cannot trace order"),
        ({"sampler": Counts()}, "decide returned the carry float32"),
        ({"sampler": DropsCarry()}, "not the decision alone"),
        ({"sampler": StopsByPosition()}, "must return one Boolean"),
        ({"accept": sampling.Margin(), "entropy_bound": 1.0}, "entropy_bound does not apply to a rule that is given"),
        ({"accept": sampling.Margin(), "mode": "ar"}, "accept does not apply in ar mode"),
        ({"stop": lambda belief, step: True}, "must be a pytree"),
    ],
)
def test_a_mistake_is_named(lm, options, message):
    with pytest.raises(dg.UsageError, match=message):
        lm.generate([[1]], max_new_tokens=4, **options)


def test_a_positional_argument_is_not_taken_for_the_stop_tokens():
    with pytest.raises(dg.UsageError, match="by keyword"):
        Renoise(3)


def test_jit_cannot_mistake_one_sampler_for_another():
    assert jax.tree.structure(Counts()) != jax.tree.structure(sampling.Diffusion())
