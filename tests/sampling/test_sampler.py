import dataclasses
import functools
import math
import re

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax

import diffusiongemma_jax as dg
from diffusiongemma_jax import sampling
from diffusiongemma_jax.core import registry
from diffusiongemma_jax.data.batches import Example, Layout, collate
from diffusiongemma_jax.model import Backend, Transformer, abstract_params
from diffusiongemma_jax.objectives import Sft
from diffusiongemma_jax.sampling import Autoregressive, Belief, Diffusion, Requests, Step, Until
from tests import reference
from tests.support import MOE, built_in, exhaustive, random_lm, random_tokens

C = MOE.canvas_length
PROMPTS = [random_tokens(length, seed=length) for length in (1, 4, 13, 30)]


@pytest.fixture
def lm():
    return random_lm()


def belief_with(entropy, argmax=None):
    return Belief(jnp.asarray(entropy, jnp.float32), argmax, None, None, None, None)


def plain(lm, index, seed=0, **options):
    defaults = {"max_steps": 48, "entropy_bound": 0.1, "stop_entropy": 0.005, "stop_tokens": lm.stop_tokens}
    draws = reference.Draws(lm.config, seed, index)
    return reference.generate(lm.decoder_logits, draws, PROMPTS[index], **defaults | options)


@pytest.mark.parametrize(
    "options",
    [
        {"max_steps": 1},  # A canvas that runs out of steps is its argmax, not its re-noised tokens.
        {"max_steps": 5, "entropy_bound": 0.0},
        {"max_steps": 9, "entropy_bound": 1.0, "stop_entropy": 0.3},
    ],
    ids=str,
)
def test_the_loop_equals_a_plain_one(lm, options):
    for index, output in enumerate(lm.generate(PROMPTS, seed=3, max_new_tokens=2 * C + 3, **options)):
        assert (output.tokens, output.steps) == plain(lm, index, 3, max_new_tokens=2 * C + 3, **options)
        assert output.forwards == sum(output.steps) + 2


def test_rows_stop_on_their_own_and_then_stay_as_they_are(lm):
    options = {"max_new_tokens": 3 * C, "max_steps": 12, "entropy_bound": 50.0, "stop_entropy": 0.3}
    outputs = lm.generate(PROMPTS, **options)
    assert len({output.steps[0] for output in outputs}) > 1 and min(min(output.steps) for output in outputs) >= 2
    assert [(output.tokens, output.steps) for output in outputs] == [plain(lm, i, **options) for i in range(4)]


@pytest.mark.extended
@pytest.mark.parametrize("options", [{"max_steps": 4}, {"mode": "ar", "temperature": 3.0}], ids=str)
def test_a_row_does_not_depend_on_padding_neighbours_or_batch_size(lm, options):
    generate = functools.partial(lm.generate, max_new_tokens=2 * C, **options)
    together = generate(PROMPTS)
    assert generate(PROMPTS, batch_size=1) == together
    assert generate([PROMPTS[0], random_tokens(70), PROMPTS[2], [0, 0, 0]])[::2] == together[::2]
    assert generate(PROMPTS, seed=1) != together
    assert len({tuple(output.tokens) for output in generate([PROMPTS[1]] * 4)}) == 4


@pytest.mark.parametrize("mode", ["diffusion", "ar"])
def test_the_limit_is_met_exactly(lm, mode):
    longest = lm.generate(PROMPTS, mode=mode, max_new_tokens=3 * C)
    for limit in (1, C - 1, C, C + 1, 2 * C + 1):
        for output, whole in zip(lm.generate(PROMPTS, mode=mode, max_new_tokens=limit), longest, strict=True):
            assert (output.tokens, output.finish_reason) == (whole.tokens[:limit], "length")
            assert len(output.steps) == (math.ceil(limit / C) if mode == "diffusion" else 0)


@pytest.mark.parametrize("options", [{"max_steps": 3}, {"mode": "ar", "temperature": 5.0}], ids=str)
def test_a_reply_ends_at_its_first_stop_token(lm, options):
    endless = lm.generate(PROMPTS, max_new_tokens=3 * C, **options)
    stop = next(token for token in endless[0].tokens[C + 1 :] if token not in endless[0].tokens[: C + 1])
    stopping = dataclasses.replace(lm, stop_tokens=(99, stop))
    for output, whole in zip(stopping.generate(PROMPTS, max_new_tokens=3 * C, **options), endless, strict=True):
        end = whole.tokens.index(stop) + 1 if stop in whole.tokens else None
        assert (output.tokens, output.finish_reason) == (whole.tokens[:end], "stop" if end else "length")
    just_short = endless[0].tokens.index(stop)
    assert stopping.generate(PROMPTS, max_new_tokens=just_short, **options)[0].finish_reason == "length"


@pytest.mark.extended
def test_prefill_in_chunks_and_inserting_a_row_change_nothing(lm):
    model, params, sampler = lm.model, lm.params, Diffusion(max_steps=3)
    expected = [output.tokens for output in lm.generate(PROMPTS, max_steps=3, max_new_tokens=2 * C)]
    requests = functools.partial(Requests.of, max_new_tokens=2 * C, capacity=50)
    state = sampling.prefill(
        model, params, sampler, sampling.init(model, requests([PROMPTS[3], PROMPTS[0]], indices=[3, 0])), 9
    )
    state = sampling.run(model, params, sampler, state, Until.TOKENS)
    assert state.reply_length.tolist() == [C, C]
    state = sampling.run(model, params, sampler, state, Until.PASS)
    # The new row encodes its prompt while its neighbour denoises.
    state = sampling.insert(model, state, 1, requests([PROMPTS[2]], indices=[2]))
    state = sampling.run(model, params, sampler, state, Until.ROW)
    assert state.done.tolist() == [True, False]
    state = sampling.run(model, params, sampler, state, Until.DONE)
    assert [state.requests.tokens[row, start : start + 2 * C].tolist() for row, start in enumerate([30, 13])] == [
        expected[3],
        expected[2],
    ]


def test_new_lengths_and_numbers_do_not_compile_again(compilations):
    lm = random_lm(dataclasses.replace(MOE, num_layers=1, layer_types=(), num_experts=0))
    lm.generate([[1, 2]], max_new_tokens=1)
    lm.generate([[1, 2]], max_new_tokens=1, mode="ar")
    assert sum("run" in name for name in compilations) == 2
    compilations.clear()
    lm.generate([random_tokens(31)], max_new_tokens=5 * C, max_steps=2, entropy_bound=3, stop_entropy=1, seed=9)
    lm.generate([random_tokens(9)], max_new_tokens=20, mode="ar", temperature=1, top_k=3, top_p=0.5)
    assert compilations == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("axes", [{"tensor": 2, "expert": 2}, {"data": 2, "fsdp": 2}], ids=str)
def test_a_mesh_gives_the_same_samples(axes):
    config = dataclasses.replace(MOE, vocab_size=2048)  # Large enough for the head to shard it.
    options = {"max_new_tokens": 2 * C, "max_steps": 3, "entropy_bound": 3.0}
    assert random_lm(config, **axes).generate(PROMPTS, **options) == random_lm(config).generate(PROMPTS, **options)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("job", ["sample", "train"])
def test_no_program_holds_the_logits_of_a_large_batch(job, platform):
    model = Transformer(
        dataclasses.replace(MOE, vocab_size=262_144, canvas_length=256, max_context=999), Backend(platform)
    )
    params = abstract_params(model)
    if job == "sample":
        state = jax.eval_shape(functools.partial(sampling.init, model), Requests.of([[1]] * 8, 256))
        program = sampling.run.lower(model, params, Diffusion(), state).as_text()
        assert "stablehlo.while" in program and "callback" not in program
    else:
        batch = collate([[Example([1], [2])]] * 8, Layout(1, 1, 256, 1))
        gradient = jax.grad(lambda params: Sft().loss(params, model, batch, Sft().totals(batch), jax.random.key(0))[0])
        program = jax.jit(gradient).lower(params).as_text()
    sizes = [
        np.prod([int(n) for n in shape.split("x")]) for shape in set(re.findall(r"tensor<([\dx]+)x[a-z]", program))
    ]
    assert 262_144 * MOE.width <= max(sizes) <= 256 * 262_144 // 2


def test_the_entropy_bound_equals_its_definition():
    rng = np.random.default_rng(0)
    rule = jax.jit(lambda bound, entropy: sampling.EntropyBound(bound)(belief_with(entropy), None, None))
    for _ in range(200):
        entropy, bound = rng.integers(0, 6, 12) / 16, rng.integers(0, 20) / 16  # Exact in binary, with many ties.
        decision = rule(bound, entropy)
        np.testing.assert_array_equal(decision.accept, reference.accepted(entropy, bound))
        assert decision.accept.any() and not decision.keep.any()


@pytest.mark.parametrize(
    ("holder", "field", "kind"), [(Diffusion, "stop", "stop"), (Sft, "schedule", "schedule"), (Sft, "times", "times")]
)
def test_jit_cannot_mistake_one_part_for_another(holder, field, kind):
    parts = [registry.build(kind, name, {}, "") for name in built_in(kind)]
    structures = [jax.tree.structure(holder().replace(**{field: part})) for part in parts]
    assert [[one == other for other in structures] for one in structures] == np.eye(len(parts), dtype=bool).tolist()


@pytest.mark.extended
def test_stop_rules(lm):
    def steps(**options):
        return [output.steps[0] for output in lm.generate(PROMPTS, max_new_tokens=C, max_steps=5, **options)]

    assert steps(stop="never") == [5] * 4
    assert steps(stop="confident", stop_entropy=99) == [1] * 4
    assert steps(stop="stable", entropy_bound=50) == steps(stop_entropy=99, entropy_bound=50) != [5] * 4
    sure, same = belief_with([0.0, 0.01], jnp.array([3, 4])), jnp.array([3, 4])
    assert sampling.ConfidentAndStable()(sure, Step(2, 48, same))
    assert not sampling.ConfidentAndStable()(sure, Step(1, 48, jnp.array([-1, -1])))
    assert not sampling.ConfidentAndStable(0.004)(sure, Step(2, 48, same))


def test_the_stop_rule_reads_the_tempered_entropy(lm):
    first = lm.decoder_logits(PROMPTS[0], reference.Draws(MOE, 0, 0).noise(0, 0))
    for temperature in (0.5, 2.0):
        entropy = reference.entropy(first / temperature).mean()
        options = {"stop": "confident", "temperature_start": temperature, "max_new_tokens": C, "max_steps": 2}
        for margin, steps in ((1.01, [1]), (0.99, [2])):
            assert lm.generate(PROMPTS, stop_entropy=margin * entropy, **options)[0].steps == steps


def test_the_last_temperature_has_an_effect(lm):
    generate = functools.partial(lm.generate, PROMPTS, max_new_tokens=C, max_steps=6, entropy_bound=50)
    assert generate(temperature_end=0.0) != generate(temperature_end=9.0)


def test_a_users_rule_can_keep_tokens(lm):
    @dg.register("accept", "keep_everything")
    @flax.struct.dataclass
    class KeepEverything:
        def __call__(self, belief, step, key):
            return sampling.Decision(accept=jnp.zeros(C, bool), keep=jnp.ones(C, bool))

    (output,) = lm.generate(PROMPTS[:1], accept="keep_everything", max_new_tokens=C, max_steps=2)
    canvas = reference.Draws(MOE, 0, 0).noise(0, 0)
    assert output.tokens == lm.belief(PROMPTS[0], canvas, lm.belief(PROMPTS[0], canvas), 0.6).argmax.tolist()


@pytest.mark.parametrize("temperature", [0.5, 2.0])
@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (3, 1.0), (0, 0.8), (4, 0.7), (99, 1.0)])
def test_ar_draws_follow_the_truncated_distribution(temperature, top_k, top_p):
    logits, count = np.array([0.3, 1.0, -0.5, 0.8, 0.0, -1.0], np.float32), 4000
    p = softmax(logits.astype(np.float64) / temperature)
    ranked = list(np.argsort(-p))[: top_k or None]
    kept = [token for place, token in enumerate(ranked) if p[ranked[:place]].sum() / p[ranked].sum() < top_p]
    sample = jax.jit(Autoregressive.sample)
    tokens = sample(
        Autoregressive((), temperature, top_k, top_p),
        np.tile(logits, (count, 1)),
        jax.random.split(jax.random.key(0), count),
    )
    observed = np.bincount(tokens, minlength=6)
    assert observed[kept].sum() == count
    assert stats.chisquare(observed[kept], p[kept] / p[kept].sum() * count).pvalue > 0.001


def test_ar_options_reach_the_loop(lm):
    generate = functools.partial(lm.generate, PROMPTS, mode="ar", max_new_tokens=12)
    greedy = generate()
    for prompt, output in zip(PROMPTS, greedy, strict=True):
        assert output.tokens == lm.encoder_logits(prompt + output.tokens)[len(prompt) - 1 : -1].argmax(-1).tolist()
    for temperature in (2.0, 6.0):
        assert generate(temperature=temperature, top_k=1) == generate(temperature=temperature, top_p=1e-6) == greedy
        assert generate(temperature=temperature) != greedy


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[1]], {"temperature": 1.0}, "temperature does not apply in diffusion mode"),
        ([[1]], {"mode": "ar", "max_steps": 4}, "max_steps does not apply in ar mode"),
        ([[1]], {"mode": "ar", "top_k": 4}, "temperature 0"),
        ([[1]], {"stop": "never", "stop_entropy": 0.1}, "does not apply to the stop rule"),
        ([[1]], {"max_step": 4}, "Did you mean 'max_steps'"),
        ([[1]], {"max_steps": 0}, "at least 1"),
        ([[1]], {"entropy_bound": float("nan")}, "finite"),
        ([[1]], {"seed": 2**40}, "32 bits"),
        ([[1]], {"batch_size": 0}, "at least 1"),
        ([[1], [1] * 197], {}, "Prompt 2 is too long"),
        ([[MOE.vocab_size]], {}, "outside the vocabulary"),
        ([[]], {}, "empty"),
        ([1, 2], {}, "must be text, messages or a list of token ids"),
        ("text", {}, r"pass \[prompt\]"),
    ],
)
def test_a_bad_request_is_refused(lm, prompts, options, message):
    with pytest.raises(dg.UsageError, match=message):
        lm.generate(prompts, max_new_tokens=4, **options)


@pytest.mark.parametrize("mode", ["diffusion", "ar"])
def test_non_finite_weights_fail_and_do_not_give_token_0(lm, mode):
    broken = dataclasses.replace(lm, params=lm.params | {"final_norm": lm.params["final_norm"] * np.nan})
    with pytest.raises(dg.NonFiniteError):
        broken.generate(PROMPTS, mode=mode, max_new_tokens=C)


@pytest.mark.parametrize("options", [{"max_steps": 3}, exhaustive({"mode": "hybrid", "temperature": 3.0})], ids=str)
def test_a_finished_rows_slot_goes_to_the_next_prompt(lm, options):
    """The reference is list scheduling: each reply in turn takes the slot that is free first."""
    lm, prompts = dataclasses.replace(lm, stop_tokens=(3, 11, 20)), [random_tokens(5, seed) for seed in range(23)]
    outputs, timing = lm.generate_timed(prompts, max_new_tokens=3 * C, batch_size=4, **options)
    assert outputs == lm.generate(prompts, max_new_tokens=3 * C, batch_size=1, **options)
    forwards, busy_until = [output.forwards for output in outputs], np.zeros(4, int)
    for count in forwards:
        busy_until[busy_until.argmin()] += count
    assert (timing.live_rows, timing.computed_rows) == (sum(forwards), 4 * busy_until.max())
    assert busy_until.max() < sum(max(forwards[first : first + 4]) for first in range(0, 23, 4))
