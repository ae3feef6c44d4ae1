import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax, softmax

from diffusiongemma_jax import diffusion
from diffusiongemma_jax.core import registry
from diffusiongemma_jax.core.settings import SamplerSettings
from diffusiongemma_jax.data.batches import Example
from diffusiongemma_jax.diffusion import bound
from diffusiongemma_jax.evaluation.likelihood import likelihoods
from diffusiongemma_jax.kernels.mixture import stream_mixture
from diffusiongemma_jax.model import Transformer
from diffusiongemma_jax.objectives import Bound, CrossEntropy, Prediction
from tests.support import DENSE, backend, random_lm, random_tokens

SOURCE = np.array([0.7, 0.2, 0.1])
THREE_TOKENS = dataclasses.replace(DENSE, vocab_size=3, num_layers=1, layer_types=("full",))


def nodes(low, high, count=200):
    points, weights = np.polynomial.legendre.leggauss(count)
    return low + (high - low) * (points + 1) / 2, weights * (high - low) / 2


def noised(alpha, clean, vocab=3):
    return alpha * np.eye(vocab)[clean] + (1 - alpha) / vocab


def plain_rate(logits, clean, noisy, alpha, corrected=True):
    vocab = len(logits)
    p = softmax(logits - corrected * np.eye(vocab)[noisy] * np.log1p(vocab * alpha / (1 - alpha)))
    q, m = noised(alpha, clean, vocab), alpha * p + (1 - alpha) / vocab
    ratio = q[noisy] / m[noisy]
    return (q @ np.log(q / m) + ratio - np.log(ratio) - 1) / (vocab * alpha * q[noisy])


def streamed_rate(hidden, table, clean, noisy, alpha, **axes):
    def rate(hidden, table, clean, noisy, alpha):
        terms = stream_mixture(hidden, table, clean, noisy, bound.odds(alpha, len(table)), 0.0, backend(**axes))
        return bound.uniform_rate(alpha, len(table), clean == noisy, *terms)

    return np.asarray(jax.jit(rate)(hidden[None], table, clean[None], noisy[None], alpha[None]))[0]


def test_with_the_exact_posterior_the_bound_is_the_entropy():
    alphas, widths = nodes(0, 1)
    node, clean, noisy = (index.ravel() for index in np.indices((len(alphas), 3, 3)))
    alpha = alphas[node]
    joint = SOURCE * (
        alpha[:, None] * np.eye(3)[noisy] + (1 - alpha[:, None]) / 3
    )  # of each clean token, with this noisy
    weight = widths[node] * joint[np.arange(len(node)), clean]
    assert weight @ streamed_rate(np.log(joint), np.eye(3), clean, noisy, alpha) == pytest.approx(0.802, abs=1e-3)
    uncorrected = [plain_rate(*each, corrected=False) for each in zip(np.log(joint), clean, noisy, alpha, strict=True)]
    assert weight @ uncorrected == pytest.approx(1.257, abs=2e-3)


@pytest.mark.parametrize(("vocab", "axes"), [(9000, {}), (1024, {"tensor": 2})])
def test_the_streamed_rate_equals_the_formula(vocab, axes):
    rng = np.random.default_rng(0)
    hidden, table, alpha = rng.normal(size=(12, 5)), rng.normal(size=(vocab, 5)), rng.uniform(0.01, 0.98, 12)
    clean = rng.integers(0, vocab, 12)
    noisy = np.where(np.arange(12) % 2, clean, rng.integers(0, vocab, 12))
    expected = [plain_rate(*each) for each in zip(hidden @ table.T, clean, noisy, alpha, strict=True)]
    np.testing.assert_allclose(
        streamed_rate(hidden, table, clean, noisy, alpha, **axes), expected, rtol=2e-3, atol=1e-5
    )


@pytest.mark.extended
def test_the_ar_likelihood_is_exact_at_any_batch_size():
    lm = random_lm(DENSE)
    examples = [Example(random_tokens(size, size), random_tokens(17 - size, size + 1)) for size in (1, 9, 4, 16)]
    examples.append(Example([3], lm.generate([[3]], mode="ar", max_new_tokens=9)[0].tokens))
    expected = []
    for prompt, reply, _ in examples:
        log_probs = log_softmax(lm.encoder_logits(prompt + reply), -1)[len(prompt) - 1 : -1]
        expected.append(-log_probs[np.arange(len(reply)), reply].sum())
    one, five = (likelihoods(lm, examples, 2, batch_size=size) for size in (1, 5))
    np.testing.assert_allclose(five.exact, expected, rtol=1e-4)
    np.testing.assert_allclose(one, five, rtol=1e-3)
    assert five.is_greedy.tolist() == [False] * 4 + [True]


@pytest.mark.extended
@pytest.mark.parametrize("corruption", ["uniform", "masked"])
def test_the_estimate_agrees_with_quadrature(corruption):
    lm = dataclasses.replace(random_lm(THREE_TOKENS), sampler_defaults=SamplerSettings(corruption=corruption))
    context, clean, top = [2, 1, 1], 1, 1 - bound.LEAST_NOISE
    logits = np.array([lm.decoder_logits(context, [noisy])[0] for noisy in range(3)], float)
    losses = -log_softmax(logits, -1)[:, clean]
    if corruption == "masked":
        expected = losses[0]  # One token is read once, from its mask.
    else:
        expected = noised(top, clean) @ losses + sum(
            width * noised(alpha, clean)[noisy] * plain_rate(logits[noisy], clean, noisy, alpha)
            for alpha, width in zip(*nodes(0, top), strict=True)
            for noisy in range(3)
        )
    estimates = likelihoods(lm, [Example(context, [clean])] * 64, 1024, batch_size=64).bound
    error = estimates.std() / 8
    assert abs(estimates.mean() - expected) < 4 * error < 0.1 * expected


def prediction(schedule, time):
    """Every noisy token at each time, from a head whose logits are the hidden state."""
    model = Transformer(dataclasses.replace(THREE_TOKENS, softcap=0.0))
    noisy = jnp.broadcast_to(jnp.arange(3), (len(time), 3))
    hidden = jnp.log(SOURCE) + 2 * jax.nn.one_hot(noisy, 3)
    times = jnp.broadcast_to(time[:, None], noisy.shape)
    return Prediction(
        model, {"embedding": jnp.eye(3)}, diffusion.Uniform(), schedule, hidden, noisy * 0 + 1, noisy, times
    )


def test_every_schedule_trains_on_the_same_bound():
    time, totals = (np.arange(4000) + 0.5) / 4000, []
    for name in registry.names("schedule"):
        read = prediction(registry.build("schedule", name, {}, ""), time)
        each, alpha = jax.jit(lambda read=read: (Bound()(read), read.alpha))()
        # Below the least noise, a canvas stands for the last step, whose own noise is a little higher.
        totals.append((each * noised(np.asarray(alpha), 1)).sum(1).mean())
    assert np.ptp(totals) < 0.005 * totals[0]


@pytest.mark.parametrize(("late", "early", "at_one_quarter"), [(0, 0, 1), (1, 0, 0.5), (0, 2, 27 / 16), (1, 1, 9 / 8)])
def test_a_weight_in_time_has_a_mean_of_one(late, early, at_one_quarter):
    read = prediction(diffusion.Linear(), np.array([0.25]))
    np.testing.assert_allclose(CrossEntropy(late, early)(read), at_one_quarter * read.cross_entropy(), rtol=1e-5)
