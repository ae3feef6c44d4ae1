"""The Gibbs corrector, classifier-free guidance and best-of-n, against exact toy posteriors and plain loops."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.special import log_softmax

from diffusiongemma_jax import UsageError
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.model import Block, Transformer
from diffusiongemma_jax.sampling import BestOf, Diffusion, Gibbs, Guided, Never, Requests, init, prefill, run
from diffusiongemma_jax.sampling.generation import read_outputs
from tests.support import DENSE, backend, random_lm, random_tokens

ONE_LAYER = dataclasses.replace(DENSE, num_layers=1, layer_types=("full",))
PAIRS = np.array([[0.4, 0.03, 0.02], [0.05, 0.25, 0.05], [0.1, 0.02, 0.08]])  # two tokens that depend on each other
# Its logits are its hidden state.
HEAD = Transformer(dataclasses.replace(ONE_LAYER, vocab_size=3, width=3, softcap=0.0, canvas_length=2), backend())
IDENTITY = {"embedding": jnp.eye(3)}


def corrected(sampler, alpha, canvases, leave_one_out=False):
    """One corrector step of the exact denoiser, as the second of the sampler's steps."""
    likelihoods = alpha * np.eye(3)[canvases] + (1 - alpha) / 3
    from_other = np.stack([likelihoods[:, 1] @ PAIRS.T, likelihoods[:, 0] @ PAIRS], 1)
    hidden = jnp.log(from_other if leave_one_out else from_other * likelihoods)
    state = init(HEAD, Requests.of([[1]] * len(canvases), 2))
    state = state.replace(draft=state.draft.replace(steps=state.draft.steps + 1))
    after = jax.jit(sampler.denoise, static_argnums=0)(HEAD, IDENTITY, state, canvases, hidden, state.length > 0)[0]
    assert after.draft.held.all()
    return np.asarray(after.draft.tokens)


@pytest.mark.parametrize("leave_one_out", [False, True])
def test_a_gibbs_step_at_a_random_position_is_the_exact_kernel_and_keeps_the_noisy_distribution(leave_one_out):
    sampler = Gibbs(max_steps=3, temperature_start=1.0, temperature_end=1.0, count=1, selection_temperature=1e6)
    forward = 0.5 * np.eye(3) + 0.5 / 3
    noisy = forward @ PAIRS @ forward
    before = np.random.default_rng(0).choice(9, 20_000, p=noisy.ravel())
    canvases = np.stack(np.divmod(before, 3), 1)
    after = corrected(sampler.replace(leave_one_out=leave_one_out), 0.5, canvases, leave_one_out) @ [3, 1]
    assert stats.chisquare(np.bincount(after, minlength=9), 20_000 * noisy.ravel()).pvalue > 1e-3

    kernel = np.zeros((3, 3))  # from the canvas (0, 1)
    kernel[:, 1] += 0.5 * noisy[:, 1] / noisy[:, 1].sum()
    kernel[0] += 0.5 * noisy[0] / noisy[0].sum()
    seen = np.bincount(after[before == 1], minlength=9)
    possible = kernel.ravel() > 0
    assert stats.chisquare(seen[possible], seen.sum() * kernel.ravel()[possible]).pvalue > 1e-3


def test_the_corrector_takes_the_position_of_lowest_margin():
    sampler = Gibbs(max_steps=3, temperature_start=1.0, temperature_end=1.0, count=1, selection_temperature=0.0)
    forward = 0.5 * np.eye(3) + 0.5 / 3
    noisy = forward @ PAIRS @ forward
    canvases = np.repeat(list(np.ndindex(3, 3)), 60, axis=0)
    changed = (corrected(sampler, 0.5, canvases) != canvases).reshape(9, 60, 2).any(1)
    for (first, second), found in zip(np.ndindex(3, 3), changed, strict=True):
        rivals = [np.delete(noisy[:, second], first).max(), np.delete(noisy[first], second).max()]
        assert np.flatnonzero(found).tolist() == [np.argmax(rivals)]


@pytest.mark.parametrize(
    ("max_steps", "correctors", "expected"),
    [(1, 1, "P"), (2, 3, "PP"), (3, 1, "PcP"), (4, 1, "PccP"), (7, 2, "PccPccP"), (3, 0, "PPP")],
)
def test_correctors_come_between_ancestral_steps(max_steps, correctors, expected):
    sampler = Gibbs(max_steps=max_steps, correctors=correctors)
    predicted = np.asarray(sampler._predicted(jnp.arange(max_steps + 1)))
    assert "".join("cP"[step] for step in np.diff(predicted)) == expected and predicted[-1] == sampler._predictors


def test_without_correctors_gibbs_is_ancestral_sampling_and_masked_noise_is_refused():
    lm = random_lm(ONE_LAYER)
    options = {"max_steps": 5, "max_new_tokens": 10, "stop": "never"}
    (plain,) = lm.generate([[5, 6]], accept="ancestral", **options)
    without, with_some = (lm.generate([[5, 6]], mode="gibbs", mode_args={"correctors": n}, **options) for n in (0, 1))
    assert without[0].tokens == plain.tokens != with_some[0].tokens and with_some[0].steps == [5, 5]
    with pytest.raises(UsageError, match="accept=remasking"):
        dataclasses.replace(lm, sampler_defaults=SamplerSettings(corruption="masked")).generate([[5]], mode="gibbs")


def test_guidance_is_the_weighted_difference_of_two_passes_over_every_canvas():
    """The window is shorter than the prompt, so both caches wrap around."""
    lm = random_lm(dataclasses.replace(DENSE, softcap=0.0))
    model, params, prompt = lm.model, lm.params, random_tokens(6)
    sampler = Guided(scale=0.7, stop=Never(), max_steps=2)

    @jax.jit
    def log_probs(tokens, positions, canvas, conditioning, start):
        block = dataclasses.replace(
            Block.encoder(tokens[None]), positions=positions[None], block_starts=positions[None]
        )
        hidden = model.forward(params, Block.decoder(canvas, start, conditioning), model.forward(params, block).kv)
        return jax.nn.log_softmax(model.logits(params, hidden.hidden[0]))

    step = jax.jit(lambda state: sampler.step_and_record(model, params, state))
    state = prefill(model, params, sampler, init(model, Requests.of([prompt], 21)), 6)
    compared = 0
    while not state.done.all():
        text, start = np.asarray(state.requests.tokens[0]), int(state.length[0])
        state, met = step(state)
        if met.step[0]:
            everything = np.arange(len(text))
            no_prompt = np.pad(np.delete(everything, range(1, 6)), (0, 5), constant_values=len(text) - 1)
            seen, unseen = (
                log_probs(text[kept], kept, met.canvas, met.conditioning, start) for kept in (everything, no_prompt)
            )
            expected = log_softmax(1.7 * seen - 0.7 * unseen, -1)
            np.testing.assert_allclose(log_softmax(model.logits(params, met.hidden[0]), -1), expected, atol=2e-3)
            compared += 1
    assert compared == 6 and np.abs(seen - unseen).max() > 0.01


def test_guidance_of_0_is_plain_diffusion_at_twice_the_forwards():
    lm, prompts = random_lm(ONE_LAYER), [random_tokens(length, length) for length in (3, 9, 5)]
    options = {"max_steps": 3, "max_new_tokens": 10, "batch_size": 2}
    plain = lm.generate(prompts, **options)
    guided = lm.generate(prompts, mode="guided", mode_args={"scale": 0.0}, **options)
    assert [(one.tokens, one.forwards) for one in guided] == [(one.tokens, 2 * one.forwards) for one in plain]


def test_best_of_n_keeps_the_likeliest_of_n_plain_attempts_and_counts_them_all():
    lm, prompts = random_lm(ONE_LAYER), [random_tokens(4, seed) for seed in range(6)]

    def replies(sampler, attempt=0):
        requests = Requests.of(prompts, DENSE.canvas_length)
        state = init(lm.model, requests.replace(identity=requests.identity.at[:, 2].set(attempt << 20)))
        return list(read_outputs(run(lm.model, lm.params, sampler, state), None))

    options = {"max_steps": 3, "temperature_start": 3.0, "temperature_end": 3.0}
    attempts = list(zip(*(replies(Diffusion(**options), attempt) for attempt in range(3)), strict=True))
    winners = [int(np.argmax([sum(one.log_probs) for one in each])) for each in attempts]
    for found, each, winner in zip(replies(BestOf(n=3, **options)), attempts, winners, strict=True):
        assert found.tokens == each[winner].tokens and found.log_probs == pytest.approx(
            each[winner].log_probs, abs=1e-4
        )
        assert found.forwards == found.steps[0] == sum(one.forwards for one in each)
    assert len(set(winners)) > 1


class Exact(BestOf):
    """Its one position is drawn from a known distribution at the first step, and copied at the second."""

    def belief(self, model, params, state, canvas, hidden):
        logits = jnp.where(
            state.draft.steps[:, None, None] > 0, 50 * jax.nn.one_hot(canvas, 3), np.log([0.5, 0.3, 0.2])
        )
        return super().belief(HEAD, IDENTITY, state, canvas, logits).replace(embedding=state.draft.conditioning)


def test_best_of_n_has_the_distribution_of_the_likeliest_of_n_draws():
    lm = random_lm(dataclasses.replace(ONE_LAYER, vocab_size=3, canvas_length=1))
    sampler = Exact(n=2, max_steps=2, stop=Never(), temperature_start=1.0, temperature_end=1.0)
    state = run(lm.model, lm.params, sampler, init(lm.model, Requests.of([[1]] * 4000, 1)))
    expected = -np.diff(np.array([1, 0.5, 0.2, 0]) ** 2)
    assert stats.chisquare(np.bincount(state.requests.tokens[:, 1], minlength=3), 4000 * expected).pvalue > 1e-3
