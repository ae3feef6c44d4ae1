"""Properties of every acceptance rule, under every corruption."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from diffusiongemma_jax import UsageError, diffusion, sampling
from diffusiongemma_jax.core import registry
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.lm import prepare
from tests.support import DENSE, built_in, random_lm

RULES, CORRUPTIONS, SCHEDULES = map(built_in, ("accept", "corruption", "schedule"))
SCHEDULED = ("ancestral", "psi", "remasking")
ONE_LAYER = dataclasses.replace(DENSE, num_layers=1, layer_types=("full",))
KEY = jax.random.key(0)


def belief_of(p, sample=None):
    p = jnp.asarray(p, jnp.float32)
    sample = p.argmax(1) if sample is None else sample
    top = jnp.log(jax.lax.top_k(p, 2)[0])
    return sampling.Belief(jax.scipy.special.entr(p).sum(1), p.argmax(1), top, sample, top[:, 0], p)


def step_at(number, steps, canvas, corruption=None, vocab=3):
    canvas = jnp.asarray(canvas)
    return sampling.Step(jnp.int32(number), jnp.int32(steps), canvas, canvas, corruption or diffusion.Uniform(), vocab)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (sampling.Confidence(0.55), [1, 0, 1, 1]),
        (sampling.Confidence(1.0), [0, 0, 1, 0]),
        (sampling.Margin(0.3), [1, 0, 1, 0]),
        (sampling.FixedNumber(1), [0, 0, 1, 1]),
        (sampling.FixedNumber(), [0, 0, 1, 0]),
        (sampling.FixedNumber(2**31 - 1), [1, 1, 1, 1]),
    ],
    ids=str,
)
def test_rules_by_hand(rule, expected):
    belief = belief_of([[0.6, 0.2, 0.2], [0.4, 0.3, 0.3], [0.05, 0.9, 0.05], [0.58, 0.42, 0]])
    assert rule(belief, step_at(2, 8, [0] * 4), KEY).accept.tolist() == expected


@pytest.mark.parametrize("name", [name for name in RULES if name not in SCHEDULED])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_a_ranking_rule_makes_progress_and_ignores_order(name, corruption):
    rule, noise = registry.build("accept", name, {}, ""), registry.build("corruption", corruption, {}, "")

    @jax.jit
    def accepted(p, canvas):
        step = step_at(noise.is_settled(canvas).sum() + 1, 9, canvas, noise)
        return rule(belief_of(p).certain_of(canvas, step.settled), step, KEY).accept & ~step.settled

    for rng in map(np.random.default_rng, range(30)):
        p, canvas, order = rng.dirichlet([0.4] * 3, 9), rng.integers(0, 3, 9) * (np.arange(9) > 0), rng.permutation(9)
        found = np.asarray(accepted(p, canvas))
        assert found.any() and (found[order] == accepted(p[order], canvas[order])).all()


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize(
    ("rule", "schedule"),
    [
        *((sampling.Ancestral(), schedule) for schedule in SCHEDULES),
        *itertools.product([sampling.Psi(0.0), sampling.Psi(0.6), sampling.Remasking(0.3)], ["linear", "cosine"]),
    ],
    ids=str,
)
def test_a_scheduled_step_from_the_exact_posterior_has_the_forward_marginal(rule, schedule, corruption):
    """The source never writes token 0, which is the mask."""
    source, count = np.array([0, 0.7, 0.2, 0.1]), 20_000
    alpha, noise = registry.build("schedule", schedule, {}, ""), registry.build("corruption", corruption, {}, "")
    rng, fresh = np.random.default_rng(0), np.full(4, 0.25) if corruption == "uniform" else np.eye(4)[0]
    canvas, decide = rng.choice(4, count, p=fresh), jax.jit(rule.replace(schedule=alpha).__call__)
    for number in range(1, 5):
        now, then = (float(alpha(jnp.float32(1 - taken / 4))) for taken in (number - 1, number))
        posterior = source * (now * np.eye(4)[canvas] + (1 - now) * fresh[canvas, None])
        sample = (np.cumsum(posterior, 1) < rng.random((count, 1)) * posterior.sum(1, keepdims=True)).sum(1)
        step = step_at(number, 4, canvas, noise, vocab=4)
        decision = decide(belief_of(posterior, sample), step, jax.random.fold_in(KEY, number))
        assert not (decision.accept & decision.keep).any()
        remasked = np.zeros(count, bool) if decision.remask is None else decision.remask
        noise_tokens = rng.choice(4, count, p=fresh)
        chosen = [remasked, decision.accept, decision.keep | step.settled]
        canvas = np.select(chosen, [noise_tokens, sample, canvas], noise_tokens)
        expected = count * (then * source + (1 - then) * fresh)
        seen, possible = np.bincount(canvas, minlength=4), expected > 0.1
        assert (
            not seen[~possible].any()
            and stats.chisquare(seen[possible], expected[possible], sum_check=False).pvalue > 1e-4
        )


@pytest.mark.parametrize(("rule", "sigma"), [(sampling.Remasking(0.3), 0.3), (sampling.Psi(0.6), 0.4 * 0.5)], ids=str)
def test_remasking_has_the_chances_of_remdm(rule, sigma):
    """From α = 0.25 to 0.5. The first half of the canvas is masked."""
    canvas = np.repeat([0, 1], 40_000)
    decision = rule(belief_of(np.tile([0, 1, 0], (len(canvas), 1))), step_at(2, 4, canvas, diffusion.Masked()), KEY)
    assert decision.remask[canvas == 1].mean() == pytest.approx(sigma, abs=0.01)
    assert decision.accept[canvas == 0].mean() == pytest.approx((0.5 - (1 - sigma) * 0.25) / 0.75, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in RULES if name not in ("psi", "remasking")])
def test_under_masked_noise_a_token_never_changes_once_unmasked(name):
    lm = dataclasses.replace(random_lm(ONE_LAYER), sampler_defaults=SamplerSettings(corruption="masked"))
    # A random model copies its input, and so would answer a mask with a mask.
    lm = dataclasses.replace(lm, params=lm.params | {"embedding": lm.params["embedding"].at[0].set(0)})
    generator, _ = prepare(lm, [[5, 6]], 0, {"accept": name, "stop": "never", "max_steps": 7, "max_new_tokens": 7})
    state = sampling.init(lm.model, sampling.Requests.of([[5, 6]], 7))
    state, held = sampling.prefill(lm.model, lm.params, generator.sampler, state), {}
    for _ in range(6):
        state = sampling.run(lm.model, lm.params, generator.sampler, state, sampling.Until.PASS)
        tokens = np.where(state.draft.held[0], state.draft.tokens[0], 0)
        assert all(tokens[place] == token for place, token in held.items())
        held = {place: token for place, token in enumerate(tokens) if token}
    state = sampling.run(lm.model, lm.params, generator.sampler, state, sampling.Until.PASS)
    assert len(held) > 2 and all(state.requests.tokens[0, 2 + place] == token for place, token in held.items())


def test_the_corruption_is_no_option_of_the_sampler():
    with pytest.raises(UsageError, match="belongs to the weights"):
        random_lm(ONE_LAYER).generate([[1]], corruption="masked")
