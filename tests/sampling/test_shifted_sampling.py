"""The two samplers of a shifted model, against plain loops and against AR mode."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

import diffusiongemma_jax as dg
from diffusiongemma_jax import sampling
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.lm import prepare
from diffusiongemma_jax.model import Transformer
from diffusiongemma_jax.sampling import Requests, Until
from diffusiongemma_jax.sampling.draft_tree import best_tree
from diffusiongemma_jax.sampling.streaming import chunks
from tests.support import DENSE, backend, exhaustive, random_lm, random_params, random_tokens

# With so few tokens, a random model's drafts are often right. The window is shorter than a pass.
SHIFTED = dataclasses.replace(DENSE, vocab_size=4, canvas_length=4, tie_embeddings=False, shifted=True, decoder_rank=3)
C, MASK, WIDTH, LIMIT = SHIFTED.canvas_length, SHIFTED.vocab_size, 7, 30
MASKED = SamplerSettings(
    corruption="masked", corruption_args={"mask_token": MASK}, pass_tokens=WIDTH, max_new_tokens=LIMIT
)
PROMPTS = [random_tokens(length, seed=length, vocab=MASK) for length in (1, 4, 13, 30)]


@functools.cache
def shifted_lm(**axes):
    """Of the seed's random weights, the replies use every token. Its stop token never comes."""
    model = Transformer(SHIFTED, backend(**axes))
    return dg.LanguageModel(model, random_params(model, seed=2), stop_tokens=(99,), sampler_defaults=MASKED)


def replies(outputs):
    return [(output.tokens, output.finish_reason) for output in outputs]


def chances(lm, context):
    """The distributions of the tokens after `context`: the encoder's, and then a whole canvas's."""
    return softmax(np.float64(lm.decoder_logits(context, [MASK] * (C + 1))), -1)


def slide(lm, prompt, confidence, least=1):
    """Diffusion mode as a plain loop, with no cache. It gives what each pass accepted."""
    passes, reply = [], []
    while len(reply) < LIMIT:
        probabilities = chances(lm, prompt + reply)
        tokens = probabilities.argmax(-1).tolist()
        encoded = len(passes[-1]) if passes else 1
        most = min(1 + min(C, WIDTH - encoded), WIDTH - least + 1)
        count = least
        while count < most and probabilities[count].max() >= confidence:
            count += 1
        passes.append(tokens[:count])
        reply += tokens[:count]
    return passes


@pytest.mark.parametrize(("confidence", "max_steps"), [(0.0, 48), (0.5, 48), (1.0, 48), (0.5, 2), (1.0, 1)])
def test_diffusion_equals_a_plain_loop(confidence, max_steps):
    lm = shifted_lm()
    for prompt, output in zip(PROMPTS, lm.generate(PROMPTS, confidence=confidence, max_steps=max_steps), strict=True):
        passes = slide(lm, prompt, confidence, -(-C // max_steps))
        assert output.tokens == [token for tokens in passes for token in tokens][:LIMIT]
        assert output.forwards == len(passes)
        firsts = np.cumsum([0, *map(len, passes[:-1])])
        assert output.steps == np.bincount(firsts // C, minlength=-(-LIMIT // C)).tolist()
        assert max(output.steps) <= max_steps
        rows = [
            chances(lm, prompt + output.tokens[:first])[: len(one)] for first, one in zip(firsts, passes, strict=True)
        ]
        likeliest = np.concatenate(rows)[:LIMIT].max(-1)
        np.testing.assert_allclose([np.exp(output.log_probs), output.confidence], [likeliest] * 2, atol=1e-3)


def test_confidence_trades_forwards_for_agreement_with_ar():
    generate = functools.partial(shifted_lm().generate, PROMPTS, temperature=1.0, top_k=3)
    careful, middling, hasty = (generate(confidence=confidence) for confidence in (1.0, 0.5, 0.0))
    assert replies(careful) == replies(generate(mode="ar")) != replies(hasty)
    forwards = [sum(output.forwards for output in outputs) for outputs in (careful, middling, hasty)]
    assert len(PROMPTS) * LIMIT == forwards[0] > forwards[1] > forwards[2]
    assert replies(generate(confidence=0.0, seed=1)) != replies(hasty)


@pytest.mark.parametrize("drawing", [{}, {"temperature": 1.0}, {"temperature": 2.0, "top_k": 3, "top_p": 0.8}], ids=str)
@pytest.mark.parametrize("limit", [1, 2, C + 1, LIMIT])
def test_hybrid_equals_ar_token_for_token(drawing, limit):
    generate = functools.partial(shifted_lm().generate, PROMPTS, max_new_tokens=limit, seed=5, **drawing)
    outputs = generate(mode="hybrid")
    expected = generate(mode="ar")
    assert replies(outputs) == replies(expected)
    for output, ar in zip(outputs, expected, strict=True):
        np.testing.assert_allclose([output.log_probs, output.confidence], [ar.log_probs, ar.confidence], atol=1e-3)
    assert all(output.forwards == output.verifications == sum(output.steps) <= limit for output in outputs)
    if limit == LIMIT:
        assert sum(output.forwards for output in outputs) < 0.9 * len(PROMPTS) * LIMIT  # Drafts were accepted.


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_each_hybrid_draft_is_the_canvas_at_the_node_where_verification_ended(temperature):
    lm = shifted_lm()
    generator, encoded = prepare(lm, PROMPTS, 0, {"mode": "hybrid", "temperature": temperature})
    ends = set()
    for index, prompt in enumerate(PROMPTS):
        moments = list(generator.follow(encoded[index], index, Until.PASS, len(PROMPTS)))
        for before, after in itertools.pairwise(moments[:-1]):
            probabilities = chances(lm, prompt + after.so_far.tokens[:-1])[1 : 1 + len(after.argmax)]
            np.testing.assert_allclose(after.confidence, probabilities[range(len(after.argmax)), after.argmax], 1e-3)
            assert temperature or after.argmax == probabilities.argmax(-1).tolist()
            *accepted, _ = after.so_far.tokens[len(before.so_far.tokens) :]
            if after.argmax:
                ends.add(len(accepted) if accepted == before.argmax[: len(accepted)] else "sibling")
    assert ends >= ({0, 1, "sibling"} if temperature else {0, 1, 2, "sibling"})


def test_slots_go_where_a_search_of_every_use_puts_them():
    def worth(confidence, others, rate, chain, canvases):
        survives = np.cumprod([1, *confidence[:chain]])
        siblings = others[: len(canvases) - 1 - chain]
        ends = np.r_[survives - np.r_[survives[1:], 0], siblings]
        ends[0] -= siblings.sum()
        later = [sum(rate**slot for slot in range(1, size + 1)) for size in canvases]
        return survives.sum() + siblings.sum() + ends @ later

    rng, slots, shapes = np.random.default_rng(0), 6, set()
    uses = [
        (chain, canvases)
        for chain, siblings in itertools.product(range(4), range(3))
        for canvases in itertools.product(range(4), repeat=1 + chain + siblings)
        if chain + siblings + sum(canvases) <= slots
    ]
    for drafted in [0, 1, 2, 3, 3] * 4:
        confidence = rng.uniform(0.3, 0.98, 3) * (np.arange(3) < drafted)
        others = (1 - confidence[0]) * np.array([0.4, 0.2]) * (drafted > 0)
        rate = rng.uniform(0.1, 0.8)
        tree = jax.jit(best_tree, static_argnums=3)(*map(jnp.float32, (confidence, others, rate)), slots)
        use = int(tree.chain), tuple(tree.canvases.tolist()[: 1 + tree.chain + tree.siblings])
        assert use in uses and tree.chain <= drafted
        best = max(worth(confidence, others, rate, *other) for other in uses)
        assert worth(confidence, others, rate, *use) == pytest.approx(best, abs=1e-5)
        shapes.add((int(tree.chain), int(tree.siblings)))
    assert len(shapes) > 4


@pytest.mark.parametrize("noise", [MASKED, exhaustive(SamplerSettings(pass_tokens=WIDTH))], ids=["masked", "uniform"])
@pytest.mark.parametrize("options", [{"confidence": 0.3}, {"mode": "hybrid"}], ids=str)
def test_a_reply_in_a_refilled_slot_is_the_streamed_one_up_to_its_stop_token(options, noise):
    endless = dataclasses.replace(shifted_lm(), sampler_defaults=noise)
    prompts = [random_tokens(3 + seed, seed, MASK) for seed in range(11)]
    options = {"temperature": 1.0, "max_new_tokens": 9, **options}
    outputs = dataclasses.replace(endless, stop_tokens=(2,)).generate(prompts, batch_size=4, **options)
    generator, encoded = prepare(endless, prompts, 0, options)
    for index, output in enumerate(outputs):
        pieces = list(chunks(generator.follow(encoded[index], index, Until.TOKENS, rows=4)))
        whole = [token for piece in pieces for token in piece.tokens]
        assert len(pieces) == pieces[-1].output.forwards
        assert output.tokens == (whole[: whole.index(2) + 1] if 2 in whole else whole)
        assert output.finish_reason == ("stop" if 2 in whole else "length")
    assert len({len(output.tokens) for output in outputs}) > 2


@pytest.mark.parametrize("options", [{"confidence": 0.5}, {"mode": "hybrid"}], ids=str)
def test_run_encodes_a_prompt_that_was_not_prefilled(options):
    lm = shifted_lm()
    generator, _ = prepare(lm, PROMPTS, 0, options)
    state = sampling.init(
        lm.model, jax.device_put(Requests.of(PROMPTS, LIMIT, capacity=96), lm.model.backend.sharding())
    )
    state = sampling.run(lm.model, lm.params, generator.sampler, state, 0)
    for row, output in enumerate(lm.generate(PROMPTS, **options)):
        assert state.requests.tokens[row, len(PROMPTS[row]) : state.length[row]].tolist() == output.tokens
        assert state.steps[row].sum() == output.forwards


@pytest.mark.parametrize("axes", [exhaustive({"data": 2, "tensor": 2})], ids=str)
def test_a_mesh_changes_no_reply(axes):
    for options in ({"confidence": 0.5}, {"mode": "hybrid", "temperature": 1.0}):
        assert shifted_lm(**axes).generate(PROMPTS, **options) == shifted_lm().generate(PROMPTS, **options)


def test_row_i_of_decoder_logits_scores_token_i_from_those_before_it():
    lm, context = shifted_lm(), PROMPTS[1]
    logits = lm.decoder_logits(context, [0, 1, 2, 3, 0])
    np.testing.assert_allclose(logits[0], lm.encoder_logits(context)[-1], atol=1e-5)
    moved = np.abs(logits - lm.decoder_logits(context, [0, 1, MASK, 3, 0])).max(-1) > 1e-4
    assert moved.tolist() == [False, False, False, True, True]
    assert lm.belief(context, [0, 1, 2, 3, 0]).argmax.tolist() == logits.argmax(-1).tolist()
    with pytest.raises(dg.UsageError, match="no self-conditioning"):
        lm.decoder_logits(context, [0, 1, 2, 3, 0], logits)
    with pytest.raises(dg.UsageError, match="context"):
        lm.decoder_logits([], [0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"entropy_bound": 1.0}, "entropy_bound does not apply to a shifted model"),
        ({"mode": "hybrid", "stop": "never"}, "stop does not apply to a shifted model"),
        ({"mode": "hybrid", "confidence": 0.5}, "confidence does not apply to a shifted model in hybrid mode"),
        ({"mode": "ar", "pass_tokens": 4}, "pass_tokens does not apply to a shifted model in ar mode"),
        ({"top_k": 2}, "temperature 0"),
        ({"pass_tokens": 1}, "pass_tokens"),
        ({"fixed": [[None, 1]]}, "fixed does not apply to a shifted model"),
    ],
)
def test_an_option_that_does_not_apply_is_refused(options, message):
    with pytest.raises(dg.UsageError, match=message):
        shifted_lm().generate([[1]], **options)


def test_other_models_refuse_a_shifted_models_options():
    with pytest.raises(dg.UsageError, match="confidence does not apply in diffusion mode"):
        random_lm(DENSE).generate([[1]], confidence=0.5)


@pytest.mark.parametrize("mode", ["diffusion", "hybrid"])
def test_non_finite_decoder_weights_fail(mode):
    lm = shifted_lm()
    params = lm.params | {"decoder": jax.tree.map(lambda weight: weight * np.nan, lm.params["decoder"])}
    with pytest.raises(dg.NonFiniteError):
        dataclasses.replace(lm, params=params).generate(PROMPTS, mode=mode)
