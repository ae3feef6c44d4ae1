import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from scipy.stats import entropy

from diffusiongemma_jax import diffusion
from diffusiongemma_jax.core import registry
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.data.batches import Example
from diffusiongemma_jax.diffusion import bound
from diffusiongemma_jax.evaluation.likelihood import likelihoods
from diffusiongemma_jax.kernels.mixture import stream_mixture
from diffusiongemma_jax.model import Transformer
from diffusiongemma_jax.objectives import Bound, CrossEntropy, LeaveOneOut, Prediction
from tests.support import DENSE, backend, built_in, random_lm, random_tokens

SOURCE = np.array([0.7, 0.2, 0.1])
PAIR_TABLE = np.array(
    [[0.4, 0.03, 0.02], [0.05, 0.25, 0.05], [0.1, 0.02, 0.08]]
)  # two tokens that depend on each other
PAIRS = np.array(list(np.ndindex(3, 3)))
PAIR_SOURCE = PAIR_TABLE.ravel()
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


def scored_with(monkeypatch, posterior, replies, draws, **sampler):
    """The bounds of `replies`, when the decoder gives `posterior(noisy canvases)`."""

    def denoise(model, params, batch, noisy, encoded, present):
        return jnp.log(posterior(noisy)) @ params["embedding"]

    monkeypatch.setattr("diffusiongemma_jax.objectives.elbo._denoise", denoise)
    # With a canvas length of its own, each caller compiles its own program.
    lm = random_lm(dataclasses.replace(THREE_TOKENS, softcap=0.0, canvas_length=len(replies[0])))
    params = lm.params | {"embedding": jnp.eye(3, lm.config.width)}
    lm = dataclasses.replace(lm, params=params, sampler_defaults=SamplerSettings(**sampler))
    return likelihoods(lm, [Example([0], list(reply)) for reply in replies], draws).bound


def test_a_denoiser_that_is_not_told_the_time_gets_the_exact_likelihood_of_one_token(monkeypatch):
    """What cross-entropy trains is the posterior with α integrated out."""
    joint = sum(width * SOURCE * noised(alpha, np.arange(3)) for alpha, width in zip(*nodes(0, 1), strict=True))
    posterior = jnp.asarray(joint / joint.sum(1, keepdims=True))
    bounds = scored_with(monkeypatch, lambda noisy: posterior[noisy], [[0], [1], [2]], 256)
    np.testing.assert_allclose(bounds, -np.log(SOURCE), rtol=2e-3)


def test_under_masked_noise_the_exact_posterior_gives_the_exact_likelihood_of_a_canvas(monkeypatch):
    def posterior(noisy):
        agrees = ((noisy[:, None] == PAIRS) | (noisy[:, None] == 3)).all(-1)
        weights = jnp.einsum("bp,p,piv->biv", agrees.astype(float), PAIR_SOURCE, np.eye(3)[PAIRS])
        return weights / weights.sum(-1, keepdims=True) + 1e-30

    masked = {"corruption": "masked", "corruption_args": {"mask_token": 3}}
    bounds = scored_with(monkeypatch, posterior, PAIRS.tolist(), 4096, **masked)
    np.testing.assert_allclose(bounds, -np.log(PAIR_SOURCE), atol=0.08)
    assert PAIR_SOURCE @ bounds == pytest.approx(entropy(PAIR_SOURCE), rel=0.015)


def test_under_uniform_noise_the_exact_leave_one_out_denoiser_gives_the_entropy_of_a_canvas():
    top = 1 - bound.LEAST_NOISE
    steps = [(alpha, width, False) for alpha, width in zip(*nodes(0, top, 30), strict=True)] + [(top, 1, True)]
    weights, arguments = [], []
    for (alpha, width, is_last), table in itertools.product(steps, (PAIR_TABLE, PAIR_TABLE.T)):
        joint = table @ noised(alpha, np.arange(3))  # of one clean token, and the other position's noisy one
        for clean, other in PAIRS:
            weights.append(width * joint[clean, other])
            arguments.append((np.log(joint[:, other]), clean, alpha, is_last))
    terms = jax.jit(jax.vmap(bound.uniform_term))(*map(np.array, zip(*arguments, strict=True)))
    # The last step draws the two tokens independently, which costs a little.
    assert 0 < np.array(weights) @ terms - entropy(PAIR_SOURCE) < 1e-3


@pytest.mark.extended
@pytest.mark.parametrize(("corruption", "shifted"), [("uniform", False), ("masked", False), ("uniform", True)])
def test_the_estimate_agrees_with_the_published_rate_by_quadrature(corruption, shifted):
    """The reply is shorter than its canvas, whose other positions must not count."""
    lm = random_lm(dataclasses.replace(THREE_TOKENS, shifted=shifted))
    params = lm.params | {"embedding": 0.3 * lm.params["embedding"]}  # Flatter beliefs need fewer draws.
    lm = dataclasses.replace(lm, params=params, sampler_defaults=SamplerSettings(corruption=corruption))
    context, clean, top = [2, 1, 1], (1, 2), 1 - bound.LEAST_NOISE
    logits = np.array([lm.decoder_logits(context, pair.tolist()) for pair in PAIRS], float).reshape(3, 3, 2, 3)
    expected = 0
    for own, other in ((0, 1), (1, 0)):
        readings = np.moveaxis(logits[:, :, own], own, 0)  # by this position's input, and then by the other's
        if corruption == "masked":
            losses = -log_softmax(readings[0], -1)[:, clean[own]]
            masked_share = 1 - top**2 / 2 - top * bound.LEAST_NOISE  # of time, for the other position
            expected += masked_share * losses[0] + (1 - masked_share) * losses[clean[other]]
            continue
        for stand_in, neighbour, noisy in np.ndindex(3, 3, 3):
            unseen = readings[stand_in, neighbour] - (not shifted) * np.log(4) * np.eye(3)[stand_in]
            for alpha, width in zip(*nodes(0, top, 40), strict=True):
                chance = noised(alpha, clean[own])[noisy] * noised(alpha, clean[other])[neighbour] / 3
                expected += width * chance * plain_rate(unseen, clean[own], noisy, alpha, corrected=False)
            chance = noised(top, clean[own])[noisy] * noised(top, clean[other])[neighbour] / 3
            expected -= chance * log_softmax(unseen + np.log(noised(top, noisy)))[clean[own]]
    estimates = likelihoods(lm, [Example(context, list(clean))] * 64, 256, batch_size=64).bound
    error = estimates.std() / 8
    assert abs(estimates.mean() - expected) < 4 * error < 0.05 * expected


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
    for name in built_in("schedule"):
        read = prediction(registry.build("schedule", name, {}, ""), time)
        each, alpha = jax.jit(lambda read=read: (Bound()(read), read.alpha))()
        # Below the least noise, a canvas stands for the last step, whose own noise is a little higher.
        totals.append((each * noised(np.asarray(alpha), 1)).sum(1).mean())
    assert np.ptp(totals) < 0.005 * totals[0]


def test_the_leave_one_out_loss_is_cross_entropy_after_a_boost():
    time = np.array([0, 0.01, 0.3, 0.9, 1])
    read = prediction(diffusion.Linear(), time)
    alpha = np.minimum(1 - time, 1 - 1e-6)[:, None, None]
    boosted = np.asarray(read.hidden) + np.log1p(3 * alpha / (1 - alpha)) * np.eye(3)
    np.testing.assert_allclose(LeaveOneOut()(read), -log_softmax(boosted, -1)[..., 1], rtol=2e-3, atol=1e-5)


def test_the_leave_one_out_loss_is_least_at_the_source_whatever_the_time():
    time = np.array([0.1, 0.5, 0.9])
    read = prediction(diffusion.Linear(), time)

    def expected_loss(hidden):
        losses = [LeaveOneOut()(read._replace(hidden=hidden, clean=jnp.full((3, 3), clean))) for clean in range(3)]
        return sum(SOURCE[clean] * (noised(1 - time[:, None], clean) * losses[clean]).sum() for clean in range(3))

    gradient = jax.jit(jax.grad(expected_loss))
    np.testing.assert_allclose(gradient(jnp.broadcast_to(jnp.log(SOURCE), (3, 3, 3))), 0, atol=1e-6)
    assert np.abs(gradient(read.hidden)).max() > 0.01


@pytest.mark.parametrize(("late", "early", "at_one_quarter"), [(0, 0, 1), (1, 0, 0.5), (0, 2, 27 / 16), (1, 1, 9 / 8)])
def test_a_weight_in_time_has_a_mean_of_one(late, early, at_one_quarter):
    read = prediction(diffusion.Linear(), np.array([0.25]))
    np.testing.assert_allclose(CrossEntropy(late, early)(read), at_one_quarter * read.cross_entropy(), rtol=1e-5)
