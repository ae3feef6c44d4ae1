"""The pieces that objectives are built from, each against a closed form or a plain loop."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

import diffusiongemma_jax as dg
from diffusiongemma_jax.core import registry
from diffusiongemma_jax.core.settings import DataSettings, MeshSettings, NoiseSettings, Settings, SftSettings
from diffusiongemma_jax.data.batches import Example, Layout, collate
from diffusiongemma_jax.diffusion import Masked, Uniform
from diffusiongemma_jax.evaluation.likelihood import likelihoods
from diffusiongemma_jax.objectives import Elbo, Grpo, Ppo, Reinforce, Rloo, decoder_states, encoder_states
from diffusiongemma_jax.training.experiment import build_experiment
from tests.support import DENSE, random_lm

REWARDS = np.random.default_rng(0).random((3, 5))


def test_rloo_and_grpo_are_their_formulas():
    for group, rloo, grpo in zip(REWARDS, Rloo()(REWARDS), Grpo()(REWARDS), strict=True):
        np.testing.assert_allclose(rloo, [one - np.delete(group, place).mean() for place, one in enumerate(group)])
        np.testing.assert_allclose(grpo, (group - group.mean()) / group.std(), rtol=1e-4)


@pytest.mark.parametrize("name", ["rloo", "grpo"])
def test_an_advantage_ignores_a_shift_and_is_exactly_zero_with_no_signal(name):
    advantage = registry.build("advantage", name, {}, "")
    np.testing.assert_allclose(advantage(REWARDS + 7), advantage(REWARDS), atol=1e-6)
    assert not advantage(np.full((2, 7), 0.1)).any() and not advantage(np.ones((2, 1))).any()


@pytest.mark.parametrize("loss", [Ppo(), Reinforce()])
def test_on_policy_a_policy_loss_has_the_policy_gradient(loss):
    advantages = jnp.array([-2.0, 0.5])
    np.testing.assert_allclose(jax.grad(lambda x: loss(x, advantages).sum())(jnp.zeros(2)), -advantages)


@pytest.mark.parametrize(
    ("ratio", "advantage", "slope"), [(1.1, 1, -1.1), (1.3, 1, 0), (0.7, 1, -0.7), (0.7, -1, 0), (2, -1, 2), (4, -1, 0)]
)
def test_ppo_stops_pushing_past_its_clip(ratio, advantage, slope):
    assert jax.grad(Ppo())(np.log(ratio), advantage) == pytest.approx(slope, abs=1e-5)


def test_the_masked_elbo_is_the_mean_log_likelihood_over_orders():
    lm = random_lm(DENSE)
    prompt = [3, 4]
    reply = [5, 6, 7]
    mask = 0
    log_p = {}
    for shown in itertools.product((False, True), repeat=3):
        canvas = np.where(shown, reply, mask)
        log_p[shown] = log_softmax(np.float64(lm.decoder_logits(prompt, canvas)), -1)[np.arange(3), reply]
    orders = itertools.permutations(range(3))
    exact = np.mean(
        [sum(log_p[tuple(j in order[:n] for j in range(3))][i] for n, i in enumerate(order)) for order in orders]
    )
    batch = collate([[Example(prompt, reply)]] * 512, Layout(2, 1, DENSE.canvas_length, 1))
    estimates = Elbo(Masked(mask), draws=2)(lm.params, lm.model, batch, jax.random.key(0))
    assert abs(estimates.mean() - exact) < 4 * estimates.std() / 512**0.5 < 0.05 * abs(exact)


def test_the_elbo_is_the_bound_that_eval_reports_and_a_rows_noise_is_its_own():
    lm = random_lm(DENSE, stop_tokens=(1,))
    examples = [Example([3, 4], [*range(5, 13), 1]), Example([9], [5, 6])]
    batch = collate([[example] for example in examples], Layout(2, 2, DENSE.canvas_length, 1))
    elbo = Elbo(Uniform(), lm.stop_tokens, draws=2)
    together = elbo(lm.params, lm.model, batch, jax.random.key(5))
    np.testing.assert_allclose(-together, likelihoods(lm, examples, draws=2, seed=5).bound, rtol=1e-4)
    swapped = jax.tree.map(lambda rows: rows[::-1], batch)
    np.testing.assert_allclose(elbo(lm.params, lm.model, swapped, jax.random.key(5))[::-1], together, rtol=1e-5)


def test_the_states_of_a_batch_give_the_logits_of_each_mode():
    lm = random_lm(DENSE)
    size = DENSE.canvas_length
    reply = list(range(5, 5 + 2 * size))
    batch = collate([[Example([3, 4], reply)]], Layout(2, 2, size, 1))
    noisy = batch.canvases[:, ::-1]

    @jax.jit
    def logits(params):
        states = decoder_states(params, lm.model, batch, noisy), encoder_states(params, lm.model, batch)
        return [lm.model.logits(params, hidden[0]) for hidden in states]

    denoised, next_token = logits(lm.params)
    np.testing.assert_allclose(denoised[size:], lm.decoder_logits([3, 4, *reply[:size]], noisy[0, 1]), atol=1e-3)
    np.testing.assert_allclose(next_token, lm.encoder_logits([3, 4, *reply])[1:-1], atol=1e-3)


def test_the_leave_one_out_loss_is_refused_under_masked_noise():
    keys = {
        "data": DataSettings(task="sudoku4"),
        "mesh": MeshSettings(data=1),
        "sft": SftSettings(loss="leave_one_out"),
    }
    with pytest.raises(dg.UsageError, match="only to uniform noise"):
        build_experiment(Settings(**keys, noise=NoiseSettings(corruption="masked")))
