"""The published objectives on finished replies, each against a plain loop over whole logits."""

import dataclasses
import functools
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy.special import log_softmax, rel_entr, softmax
from scipy.stats import entropy

from diffusiongemma_jax.core import registry
from diffusiongemma_jax.data.batches import Example, Layout, collate
from diffusiongemma_jax.diffusion import Masked, Uniform
from diffusiongemma_jax.diffusion.keys import Purpose
from diffusiongemma_jax.model import Block
from diffusiongemma_jax.objectives import Elbo, Sft
from diffusiongemma_jax.objectives.rl.noising import Noise, Reading
from diffusiongemma_jax.objectives.rl.policy_gradient import Credited
from diffusiongemma_jax.sampling.ancestral import posterior_step
from tests.support import DENSE, assert_trees_close, random_lm, random_params

SIZE, VOCAB, EOS = 3, 5, 1
CONFIG = dataclasses.replace(DENSE, num_layers=1, layer_types=("full",), vocab_size=VOCAB, canvas_length=SIZE)
# The first ends inside a canvas, the second is cut off inside one, and the third has only one.
EXAMPLES = [
    Example([2, 3], [4, 2, 3, EOS]),
    Example([3], [2, 2, 4, 3, 3]),
    Example([4, 4, 2], [3, EOS]),
    Example([2], [4] * 6),
]
WRITTEN = np.arange(6) < np.array([[6], [5], [3], [6]])
BATCH = collate([[example] for example in EXAMPLES], Layout(3, 2, SIZE, EOS))
CLEAN = BATCH.canvases.reshape(4, -1)
ADVANTAGES = np.array([1.0, -0.5, 0.3, -1.0], np.float32)
KEY = jax.random.key(3)
noises = pytest.mark.parametrize("corruption", [Uniform(), Masked()], ids=str)


@functools.cache
def weights(config=CONFIG):
    """The policy's and the reference's. With a whole embedding, a random model is all but sure of its own input."""
    lm = random_lm(config)
    reference = lm.params | {"embedding": lm.params["embedding"].at[0].set(0) / 6}
    return jax.tree.map(lambda weight, way: weight * (1 + 0.3 * way), reference, random_params(lm.model, 1)), reference


def noise_of(corruption, config=CONFIG, batch=BATCH):
    return Noise(corruption, (EOS,), config, batch, KEY)


def losses(name, corruption, given=None, config=CONFIG, **arguments):
    objective, model = registry.build("objective", name, arguments, ""), random_lm(config).model
    objective.context = SimpleNamespace(model=model)
    objective._sampler_settings = SimpleNamespace(temperature=0.7)

    @jax.jit
    def terms(params, reference, batch):
        readings = (Reading.of(model, one, batch, True) for one in (params, reference))
        return objective.losses(*readings, noise_of(corruption, config, batch), given)

    return jax.device_get(terms(*weights(config), BATCH))


@jax.jit
def canvas_logits(params, tokens, start, canvas, z):
    model = random_lm(CONFIG).model
    cache = model.forward(params, Block.encoder(tokens[None])).kv
    return model.logits(params, model.forward(params, Block.decoder(canvas[None], start, z[None]), cache).hidden[0])


def logits(params, noisy, z=None):
    """Of each canvas, in a pass of its own."""
    z = np.zeros((4, 6, CONFIG.width), np.float32) if z is None else np.float32(z)
    found = np.zeros((4, 6, VOCAB))
    for row, first in np.ndindex(4, 2):
        span = row, slice(SIZE * first, SIZE * first + SIZE)
        start = len(EXAMPLES[row].prompt) + SIZE * first
        found[span] = canvas_logits(params, BATCH.tokens[row], start, np.asarray(noisy)[span], z[span])
    return found


def of_clean(logits):
    return np.take_along_axis(log_softmax(logits, -1), CLEAN[..., None], -1)[..., 0]


def embedded(params, logits):
    return softmax(logits, -1) @ params["embedding"] * CONFIG.width**0.5


def conditioning(params, noise, noisy):
    is_chosen = np.asarray(Sft().conditioned_canvases(BATCH, noise.keys()))[:, 0]
    assert 0 < is_chosen.sum() < 4
    return embedded(params, logits(params, noisy)) * is_chosen[:, None, None]


def scored(corruption, noisy):
    return WRITTEN & (np.asarray(noisy) == 0) if corruption == Masked() else WRITTEN


def mean(values, where):
    return np.array([row[chosen].mean() if chosen.any() else 0 for row, chosen in zip(values, where, strict=True)])


def ppo(log_ratio, advantage, clip):
    ratio = np.minimum(np.exp(log_ratio), 3)
    return advantage - np.minimum(ratio * advantage, np.clip(ratio, 1 - clip, 1 + clip) * advantage)


def assert_terms(found, **expected):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        assert np.abs(values).max() > 1e-3
        np.testing.assert_allclose(found[name], values, rtol=2e-3, atol=2e-5, err_msg=name)


@noises
def test_one_draw_is_one_trajectory_of_the_forward_process(corruption):
    batch = collate([[EXAMPLES[3]]] * 4000, Layout(3, 2, SIZE, EOS))
    noise = noise_of(corruption, batch=batch)
    early, late, rest = (np.asarray(noised.noisy) for noised in (noise.at(0.3), noise.at(0.8), noise.at(0.3, 0, True)))
    lands_elsewhere = 1 if corruption == Masked() else 1 - 1 / VOCAB
    for noisy, time in ((early, 0.3), (late, 0.8), (rest, 0.7)):
        assert (noisy != 4).mean() == pytest.approx(time * lands_elsewhere, abs=0.01)
    assert (late == early)[early != 4].all() and not ((early != 4) & (rest != 4)).any()
    shared = noise_of(corruption, batch=batch._replace(index=batch.index // 2)).at(0.5).noisy
    assert (shared[::2] == shared[1::2]).all() and (shared[0] != shared).any()


@noises
def test_diffu_grpo(corruption):
    new, reference = (of_clean(logits(params, noise_of(corruption).tokens(0))) for params in weights())
    old = new + np.random.default_rng(0).normal(0, 0.6, new.shape)
    assert_terms(
        losses("diffu_grpo", corruption, Credited(ADVANTAGES, old)),
        rl_loss=mean(ppo(new - old, ADVANTAGES[:, None], 0.5), WRITTEN),
        kl_loss=0.04 * mean(np.exp(reference - new) - (reference - new) - 1, WRITTEN),
    )


def test_with_every_reply_enumerated_diffu_grpos_gradient_is_that_of_the_one_step_samplers_expected_reward():
    model, (params, _) = random_lm(CONFIG).model, weights()
    replies = np.array(list(np.ndindex(*[VOCAB] * SIZE)))
    rewards = np.random.default_rng(0).random(len(replies))
    batch = collate([[Example([2, 3], reply)] for reply in replies], Layout(2, 1, SIZE, EOS))
    noise = noise_of(Uniform(), batch=batch._replace(index=0 * batch.index))
    objective = registry.build("objective", "diffu_grpo", {"kl_weight": 0}, "")

    def chances(params):
        p = jax.nn.softmax(canvas_logits(params, np.array([2, 3]), 2, noise.tokens(0)[0], np.zeros((SIZE, 20))))
        return p[np.arange(SIZE), replies].prod(1)

    def loss(params, chances):
        terms = objective.losses(Reading.of(model, params, noise.batch, False), None, noise, Credited(rewards - 0.4))
        return -SIZE * chances @ terms["rl_loss"]

    expected = jax.jit(jax.grad(lambda params: chances(params) @ rewards))(params)["layer_0"]
    assert max(np.abs(leaf).max() for leaf in jax.tree.leaves(expected)) > 1e-3
    assert_trees_close(jax.jit(jax.grad(loss))(params, chances(params))["layer_0"], expected, 2e-5)


@noises
def test_espo(corruption):
    """The ELBO has its own tests, against the exact likelihood."""
    elbo = Elbo(corruption, (EOS,), draws=2)
    new, reference = (np.asarray(elbo(params, random_lm(CONFIG).model, BATCH, KEY)) for params in weights())
    old, length = new - np.array([2, 0.3, -0.2, -3]), WRITTEN.sum(1)
    assert_terms(
        losses("espo", corruption, Credited(ADVANTAGES, old), kl_weight=2.0),
        rl_loss=ppo((new - old) / length, ADVANTAGES, 0.2),
        kl_loss=(new - reference) ** 2 / length,
    )


@noises
def test_spg(corruption):
    noise = noise_of(corruption)
    draws = [noise.at(noise.times(draw), draw).noisy for draw in range(2)]
    log_probs = [of_clean(logits(weights()[0], noisy)) for noisy in draws]
    masks = [scored(corruption, noisy) for noisy in draws]
    lower = (mean(log_probs[0], masks[0]) + mean(log_probs[1], masks[1])) / 2
    powers = 0
    for log_p, mask in zip(log_probs, masks, strict=True):
        share = np.maximum(mask.sum(1), 1) / WRITTEN.sum(1)
        powers += mask * np.exp(log_p) ** 1.5 / share[:, None] / 2
    upper = mean(np.log(np.where(powers, powers, 1)) / 1.5, powers > 0)
    expected = -ADVANTAGES * np.where(ADVANTAGES > 0, lower, 0.3 * upper + 0.7 * lower)
    assert_terms(losses("spg", corruption, Credited(ADVANTAGES), upper_share=0.3), rl_loss=expected)


@noises
def test_ar_grpo(corruption):
    lm, noise = random_lm(CONFIG), noise_of(corruption)
    new, reference = np.zeros((2, 4, 6))
    for found, params in zip((new, reference), weights(), strict=True):
        for row, (prompt, reply, _) in enumerate(EXAMPLES):
            each = dataclasses.replace(lm, params=params).encoder_logits([*prompt, *reply])[len(prompt) - 1 : -1]
            found[row, : len(reply)] = log_softmax(each / 0.7, -1)[range(len(reply)), reply]
    old, in_reply = new + np.random.default_rng(0).normal(0, 0.3, new.shape), new < 0
    noisy = noise.at(0.2 + 0.6 * noise.times()).noisy
    assert_terms(
        losses("ar_grpo", corruption, Credited(ADVANTAGES, old), kl_weight=0.5),
        rl_loss=mean(ppo(new - old, ADVANTAGES[:, None], 0.2), in_reply),
        kl_loss=0.5 * mean(np.exp(reference - new) - (reference - new) - 1, in_reply),
        denoising_loss=-0.1 * mean(of_clean(logits(weights()[0], noisy)), scored(corruption, noisy)),
    )


@noises
def test_dparallel(corruption):
    noise, (params, _) = noise_of(corruption), weights()
    denoising = certainty = 0
    for complement in (False, True):
        noisy = noise.at(0.5, complement=complement).noisy
        found, mask = logits(params, noisy, conditioning(params, noise, noisy)), scored(corruption, noisy)
        denoising += mean(-of_clean(found), mask) / 2
        certainty += mean(entropy(softmax(found / 0.5, -1), axis=-1), mask & (found.argmax(-1) == CLEAN)) / 2
    assert_terms(losses("dparallel", corruption), denoising_loss=denoising, entropy_loss=2 * certainty)


def test_dparallel_reads_a_shifted_models_canvases_as_its_sampler_would_up_to_the_first_mistake():
    config = dataclasses.replace(CONFIG, shifted=True, decoder_rank=2)
    lm = dataclasses.replace(random_lm(config), params=weights(config)[0])
    noised = jax.device_get(noise_of(Uniform(), config).sliding(range(SIZE)))
    denoising, certainty = [], []
    for row, (prompt, reply, _) in enumerate(EXAMPLES):
        text, surprises, entropies = [*prompt, *reply], [], []
        assert sorted(noised.starts[row] - len(prompt)) == list(range(6))
        for canvas, start in zip(noised.noisy[row].reshape(-1, SIZE), noised.starts[row], strict=True):
            if start + 1 < len(text):
                found = lm.decoder_logits(text[:start], [*canvas, 0])[1:]
                for slot, token in zip(found, text[start + 1 :], strict=False):
                    surprises.append(-log_softmax(slot)[token])
                    if slot.argmax() != token:
                        break
                    entropies.append(entropy(softmax(slot / 0.5)))
        denoising.append(np.mean(surprises))
        certainty.append(2 * np.mean(entropies or 0))
    assert any(certainty)
    terms = losses("dparallel", Uniform(), config=config, cuts=SIZE)
    assert_terms(terms, denoising_loss=np.array(denoising), entropy_loss=np.array(certainty))


def divergence(kl, student, teacher):
    pair = softmax(student, -1), softmax(teacher, -1)
    return rel_entr(*(pair if kl == "reverse" else pair[::-1])).sum(-1)


@pytest.mark.parametrize(("corruption", "kl"), [(Uniform(), "reverse"), (Masked(), "forward")], ids=str)
def test_sdtt(corruption, kl):
    noise, (student, teacher), model = noise_of(corruption), weights(), random_lm(CONFIG).model
    time = np.minimum(noise.times() + 0.4, 1)
    noisy = np.asarray(noise.at(time).noisy)
    z = conditioning(teacher, noise, noisy)
    first = logits(teacher, noisy, z)
    head = dataclasses.replace(CONFIG, softcap=0.0)  # With an identity for a table, it draws from the logits.
    sample = (
        model.clone(config=head)
        .belief({"embedding": np.eye(VOCAB, dtype="f")}, np.float32(first), np.ones(4), noise.keys(Purpose.SAMPLE))
        .sample
    )
    later, target = np.array(noise.tokens(1)), first.copy()
    is_taken = np.zeros((4, 6), bool)
    for row, key in enumerate(noise.keys(Purpose.CORRECTOR)):
        step = posterior_step(corruption, VOCAB, noisy[row], sample[row], 1 - time[row], 1.4 - time[row], key)
        is_unmasked = (noisy[row] != 0) & (corruption == Masked())
        is_taken[row] = step.accept & ~is_unmasked
        later[row] = np.where(is_taken[row], sample[row], np.where(step.keep | is_unmasked, noisy[row], later[row]))
    target[~is_taken] = logits(teacher, later, embedded(teacher, first))[~is_taken]
    assert (is_taken & WRITTEN).any() and (~is_taken & scored(corruption, noisy)).any()
    expected = mean(divergence(kl, logits(student, noisy, z), target), scored(corruption, noisy))
    assert_terms(losses("sdtt", corruption, np.full((4, 1), 0.4), kl=kl), distillation_loss=expected)


@noises
def test_dcd(corruption):
    noise, (student, teacher) = noise_of(corruption), weights()
    time = np.minimum(noise.times() + 0.4, 1)
    noisy, cleaner = (np.asarray(noise.at(when).noisy) for when in (time, time - 0.4))
    z = conditioning(teacher, noise, noisy)
    own = logits(student, noisy, z)
    each = divergence("reverse", own, logits(teacher, cleaner, z))
    if corruption == Masked():
        each = np.where(cleaner == 0, each, -of_clean(own))
    assert_terms(
        losses("dcd", corruption, np.full((4, 1), 0.4)), distillation_loss=mean(each, scored(corruption, noisy))
    )
