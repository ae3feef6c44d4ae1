"""The terms of SD·RL: who is whose target, what a loop gets, and the loss against whole logits."""

import functools
import itertools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import log_softmax, rel_entr, softmax

from diffusiongemma_jax import Output
from diffusiongemma_jax.core.schema import parse
from diffusiongemma_jax.core.settings import Settings, SpeedSettings
from diffusiongemma_jax.data.batches import Layout, collate
from diffusiongemma_jax.diffusion import Masked, Uniform
from diffusiongemma_jax.kernels.policy import stream_next_token, stream_policy
from diffusiongemma_jax.model import Block, Transformer
from diffusiongemma_jax.objectives import Groups, Rloo
from diffusiongemma_jax.objectives.distillation.credit import Credit, penalty_ramp
from diffusiongemma_jax.objectives.distillation.loss import UNSCORED, SdRl, with_old_log_probs
from diffusiongemma_jax.objectives.distillation.orl import Contraction
from diffusiongemma_jax.objectives.rl.rewards import passes
from diffusiongemma_jax.sampling.diffusion import Transition
from diffusiongemma_jax.sampling.rollouts import Rollouts
from diffusiongemma_jax.training.step import Trainer
from tests import reference
from tests.sampling.test_rollouts import GROUP, outputs, rollouts
from tests.support import DENSE, assert_trees_close, backend, random_lm, random_params

EOS, AHEAD, SAMPLED = 1, 70, 80


def credited(replies, rewards, *, number=0, step=2, pressed=1.0, loops=(), steps=None, **keys):
    """One group with canvases of two tokens, and one state of each rollout."""
    size, steps = len(replies), steps or [9] * len(replies)
    made = [
        Output(
            "",
            reply,
            [0] * min(number, (len(reply) - 1) // 2) + [taken],
            taken,
            "stop" if reply[-1] == EOS else "length",
        )
        for reply, taken in zip(replies, steps, strict=True)
    ]
    looped = np.isin(np.arange(size), loops)[None]
    settings = parse(Settings, {"objective": "sdrl", **keys})
    scores = None if rewards is None else np.array([rewards], float)
    passed = np.zeros_like(looped) if rewards is None else passes({"r": scores}, {"r": 1}, settings.reward.threshold)
    groups = Groups(made, scores, passed, looped, np.ones((1, size), bool))
    each, canvas = np.ones((size, 1), int), np.ones((size, 1, 2), int)
    numbers = np.minimum(number, [[(len(reply) - 1) // 2] for reply in replies])
    transitions = Transition(
        numbers, step * each, canvas, None, None, each, SAMPLED * canvas, canvas * [1, 0] > 0, None
    )
    state = SimpleNamespace(requests=SimpleNamespace(tokens=np.zeros((size, 9), int), prompt_length=np.ones(size, int)))
    trajectories = Rollouts(state, transitions, AHEAD * canvas, None, each)
    groups = groups._replace(batch=collate([()] * size, Layout(5, 2, 2, EOS)), trajectories=trajectories)
    credit = Credit(settings, groups, pressed, EOS, has_rl=settings.objective == "sdrl")
    return next(credit.batches(np.random.default_rng(0)))


def targets(batch, term):
    pairs = zip(batch.targets[:, 0, :, term], batch.target_weights[:, 0, term], strict=True)
    return [target.tolist() if weight else None for target, weight in pairs]


def test_the_best_canvas_is_a_target_only_after_the_same_context():
    replies, rewards = [[5, 6, EOS], [5, 6, 8, 9], [5, 7, 8, 9], [4, EOS]], [1, 0, 0, 0.5]
    assert targets(credited(replies, rewards), 0) == [[5, 6]] * 4
    assert targets(credited(replies, rewards, number=1), 0) == [[EOS, EOS], [EOS, EOS], None, [5, 6]]
    assert targets(credited(replies, rewards, reward={"threshold": 1}), 0) == [None] * 4


def test_of_equal_rewards_the_cheaper_is_the_target_until_a_canvas_is_under_way():
    group = {"replies": [[5, 6, 7, EOS], [4, EOS]], "rewards": [1, 1], "rl": {"length_penalty": 0.1}}
    assert targets(credited(**group, step=1), 0) == [[4, EOS], [4, EOS]]
    assert (
        targets(credited(**group, step=2), 0) == targets(credited(**group, step=1, pressed=0), 0) == [[5, 6], [4, EOS]]
    )


def test_what_lies_ahead_is_a_target_by_the_schedule_or_with_no_reward_from_the_start():
    replies, keys = [[5, 6, 7], [4, 4, 4, 4]], {"number": 1, "distill": {"unrewarded_weight": 0.5, "ahead_weight": 2}}
    batch = credited(replies, [1, 0], pressed=0.5, **keys)
    assert targets(batch, 1) == [[7, UNSCORED], [AHEAD, AHEAD]] and batch.target_weights[:, 0, 1].tolist() == [1, 0.25]
    assert targets(credited(replies, [1, 0], pressed=0, **keys), 1) == [None, None]
    assert targets(credited(replies, None, pressed=0, objective="distill"), 1) == [[AHEAD, AHEAD]] * 2
    finishing = credited([[5, 6, EOS], [5, 6, 7], [4, 4, 4]], None, number=1, steps=[5, 5, 6], objective="distill")
    assert targets(finishing, 1) == [[EOS, EOS], [7, UNSCORED], [AHEAD, AHEAD]]


def test_partial_credit_is_not_distilled_unless_a_threshold_says_so():
    group = {"replies": [[5, 6, EOS], [5, 7, EOS]], "rewards": [0.9, 0.2], "speed": {"entropy_weight": 1}}
    batch = credited(**group)
    assert not (batch.target_weights.any() or batch.entropy_weight.any() or batch.replies.passed.any())
    assert batch.advantages[0, 0, 0] > 0
    assert targets(credited(**group, reward={"threshold": 0.5}), 0) == [[5, 6]] * 2


@pytest.mark.parametrize(
    ("rewards", "weights", "expected"),
    [
        ({"a": [1, 0.99, 0.1, 0]}, {"a": 0.5}, [1, 0, 0, 0]),
        ({"a": [0.9, 0.5, 0.1, 0]}, {"a": 3}, [0, 0, 0, 0]),
        ({"a": [sum([0.1] * 10), 1, 0, -1]}, {"a": 1}, [1, 1, 0, 0]),
        ({"a": [10, 3, 1, 10]}, {"a": 1}, [1, 0, 0, 1]),
        ({"right": [1, 1, 0, 0], "tidy": [1, 0, 1, 0]}, {"right": 1, "tidy": 0.2}, [1, 1, 0, 0]),
        ({"right": [1, 1, 0, 0], "tidy": [1, 0, 1, 0]}, {"right": 1, "tidy": 1}, [1, 0, 0, 0]),
        ({"right": [1, 1, 0, 0], "long": [1, 0, 1, 0]}, {"right": 1, "long": -2}, [1, 1, 0, 0]),
        ({"long": [1, 0, 1, 0]}, {"long": -1}, [0, 0, 0, 0]),
    ],
)
def test_by_default_a_pass_is_full_marks_from_the_heaviest_reward(rewards, weights, expected):
    arrays = {name: np.array([values], float) for name, values in rewards.items()}
    assert passes(arrays, weights, None)[0].tolist() == expected


def test_a_reply_that_passes_is_credited_the_same_whether_or_not_it_repeats_itself():
    group = {"replies": [[9, 9, 9, EOS], [5, 6, EOS], [5, 7, EOS]], "rewards": [1, 0, 1], "steps": [2, 9, 12]}
    keys = {"rl": {"forward_penalty": 0.01, "canvas_weight": 1}, "speed": {"entropy_weight": 1}}
    batch = credited(**group, **keys, loops=[0])
    assert_trees_close(batch, credited(**group, **keys), 0)
    assert batch.advantages[0, 0, 0] > 0 and targets(batch, 0)[:2] == [[9, 9]] * 2 and batch.entropy_weight[0] == 1


def test_the_loop_heuristic_never_puts_a_reply_below_one_with_less_reward():
    rng = np.random.default_rng(0)
    settings = parse(Settings, {"rl": {"forward_penalty": 0.05}})
    rewards = rng.choice([-1, 0, 0.3, 0.6, 1], (300, 4))
    forwards = rng.integers(1, 20, rewards.shape)
    made = [Output("", [EOS], [count], count, "stop") for count in forwards.flat]
    groups = Groups(made, rewards, rewards == 1, rng.random(rewards.shape) < 0.4, np.ones(rewards.shape, bool))
    plain = rewards - 0.05 * forwards
    shaped = Credit(settings, groups, 1.0, EOS).shaped
    assert (shaped <= plain).all() and (shaped < plain).any()
    for one, other in itertools.permutations(range(4), 2):
        was_ahead = (rewards[:, one] > rewards[:, other]) & (plain[:, one] >= plain[:, other])
        assert (shaped[:, one] >= shaped[:, other])[was_ahead].all()


def test_the_encoder_reads_whole_replies_unless_nothing_else_has_a_signal():
    replies = [[5, EOS], [5, 7, 8, 9]]
    batch = credited(replies, [1, 0])
    assert batch.replies.tokens.tolist() == [[5, EOS, UNSCORED, UNSCORED], [5, 7, 8, 9]]
    assert batch.replies.passed.tolist() == [True, False]
    assert (credited(replies, None, objective="distill").replies.tokens == batch.replies.tokens).all()
    assert (credited(replies, [0, 0]).replies.tokens == UNSCORED).all()
    without = credited(replies, [1, 0], rollout={"encoder_weight": 0})
    assert without.replies is None and without.tokens.shape[1] == batch.tokens.shape[1] - 2


@pytest.mark.parametrize("rewards", [[0, 0, 0], [0, 1, 0], [0.5, 1, 1], None])
def test_a_loop_that_does_not_pass_is_never_favoured_sharpened_or_distilled(rewards):
    batch = credited(
        [[9, EOS], [5, 6, EOS], [5, 7, EOS]],
        rewards,
        loops=[0],
        steps=[2, 9, 12],
        objective="sdrl" if rewards else "distill",
        rl={"forward_penalty": 0.1, "length_penalty": 0.1, "canvas_weight": 1},
        distill={"unrewarded_weight": 1},
        speed={"entropy_weight": 1},
    )
    assert batch.advantages[0, 0, 0] <= 0 and (batch.advantages[:, 0, 1] <= 0).all() and batch.entropy_weight[0] == 0
    assert (
        [9, EOS] not in targets(batch, 0)
        and targets(batch, 1)[0] is None
        and any(targets(batch, 1) + targets(batch, 0))
    )


def test_advantages_of_samples_and_of_canvases():
    group = {"replies": [[5, 6, EOS], [5, 7, EOS], [5, 7, 8, EOS]], "rewards": [1, 0, 0], "steps": [2, 4, 4]}
    rl = {"forward_penalty": 0.1, "length_penalty": 0.2, "canvas_weight": 3}
    batch = credited(**group, rl=rl, pressed=0)
    np.testing.assert_allclose(batch.advantages[:, 0], [[2, 1, -0.5, -0.5], [-2, 1, -0.5, -0.5], [-2, 1, -0.5, -0.5]])
    assert batch.actions[0, 0].tolist() == [[SAMPLED, *[UNSCORED] * 3], [UNSCORED, 6, 7, 7]]
    later = credited(**group, rl=rl, number=1)  # The shaped rewards are 0.2, −1 and −1.2.
    np.testing.assert_allclose(later.advantages[:, 0], [[2.6, 0, 0, 0], [-2, 0.3, -0.3, 0], [-3.2, 0.3, -0.3, 0]], 1e-5)
    halved = credited(**group, rl=rl | {"negative_weight": 0.5}, pressed=0)
    np.testing.assert_allclose(halved.advantages[1, 0], [-1, 1, -0.25, -0.25])
    assert halved.actions[0, 0, 0].tolist() == [SAMPLED, 5, 5, 5]
    assert not Rloo(scale=True)(np.full((1, 7), 0.1)).any()
    np.testing.assert_allclose(Rloo(scale=True)(np.array([0.0, 100.0])), [-2, 2], 1e-5)


def test_the_penalty_ramp_follows_the_share_of_the_run():
    assert [penalty_ramp(SpeedSettings(0.25, 0.75), done) for done in (0.1, 0.5, 0.9)] == [0, 0.5, 1]
    assert [penalty_ramp(SpeedSettings(at, at), 0.5) for at in (0, 1)] == [1, 0]


@pytest.mark.parametrize(("vocab", "axes"), [(20_000, {}), (1024, {"tensor": 2, "data": 2})])
def test_the_streamed_policy_and_its_gradient_are_those_of_whole_logits(vocab, axes):
    rng = np.random.default_rng(0)
    hidden, other = rng.normal(size=(2, 2, 5, 8)).astype(np.float32)
    table, other_table = rng.normal(size=(2, vocab, 8)).astype(np.float32)
    temperature, (actions, chosen) = rng.uniform(0.3, 1, (2, 5)), rng.integers(0, vocab, (2, 2, 5, 3))

    def whole(hidden, table):
        logits = reference.logits(hidden, table)
        log_p, log_q = (
            jax.nn.log_softmax(x / temperature[..., None]) for x in (logits, reference.logits(other, other_table))
        )
        cross_entropy = -jnp.take_along_axis(jax.nn.log_softmax(logits), chosen, -1)
        p = jnp.exp(log_p)
        return (
            jnp.take_along_axis(log_p, actions, -1),
            -(p * log_p).sum(-1),
            (p * (log_p - log_q)).sum(-1),
            cross_entropy,
        )

    def streamed(hidden, table):
        return tuple(
            stream_policy([hidden, other], [table, other_table], temperature, actions, chosen, 30.0, backend(**axes))
        )

    def with_gradient(function):
        values, pull = jax.vjp(function, hidden, table)
        return values, pull(jax.tree.map(jnp.sin, whole(hidden, table)))

    assert_trees_close(*(jax.jit(with_gradient, static_argnums=0)(one) for one in (streamed, whole)), 2e-3)


@pytest.mark.parametrize(("vocab", "axes"), [(20_000, {}), (1024, {"tensor": 2, "data": 2})])
def test_the_streamed_next_token_terms_and_their_gradient_are_those_of_whole_logits(vocab, axes):
    rng = np.random.default_rng(0)
    hidden, other = rng.normal(size=(2, 2, 5, 8)).astype(np.float32)
    table, other_table = rng.normal(size=(2, vocab, 8)).astype(np.float32)
    chosen = rng.integers(0, vocab, (2, 5))

    def whole(hidden, table):
        logits = reference.logits(hidden, table)
        kl = optax.kl_divergence(jax.nn.log_softmax(logits), jax.nn.softmax(reference.logits(other, other_table)))
        return optax.softmax_cross_entropy_with_integer_labels(logits, chosen), kl

    def streamed(hidden, table):
        return tuple(stream_next_token([hidden, other], [table, other_table], chosen, 30.0, backend(**axes)))

    def with_gradient(function):
        values, pull = jax.vjp(function, hidden, table)
        return values, pull(jax.tree.map(jnp.sin, whole(hidden, table)))

    assert_trees_close(*(jax.jit(with_gradient, static_argnums=0)(one) for one in (streamed, whole)), 2e-3)


@functools.cache
def real_batch():
    """Replies of up to three canvases, beyond the window, with every term in play and one group dropped."""
    lm, result, rng = random_lm(DENSE), rollouts(), np.random.default_rng(0)
    counted = np.repeat([[True], [False], [True]], GROUP, 1)
    rewards = rng.integers(0, 2, counted.shape) * counted
    batch = collate([()] * counted.size, Layout(11, 3, DENSE.canvas_length, 4))
    groups = Groups(outputs(result), rewards, rewards > 0, ~counted, counted, batch, result)
    keys = {"rollout": {"states": 3}, "rl": {"canvas_weight": 1}, "speed": {"entropy_weight": 0.3}}
    credit = Credit(parse(Settings, {"objective": "sdrl", **keys}), groups, 0.5, 4)
    return jax.device_get(with_old_log_probs(lm.model, lm.params, next(credit.batches(rng))))


@functools.cache
def update_of(microbatches=1, remat=False, **axes):
    model = Transformer(DENSE, backend(**axes), remat=remat)
    trainer, batch = Trainer(model, SdRl(kl_weight=0.7, encoder_weight=0.4), optax.sgd(1), microbatches), real_batch()
    gradients = jax.jit(trainer.gradients)
    return lambda weights: jax.device_get(
        gradients(weights, {}, batch, SdRl().totals(batch), None, random_params(model))
    )


def nudged(**axes):
    model = Transformer(DENSE, backend(**axes))
    return jax.tree.map(lambda weight, way: weight + 0.02 * way, random_params(model), random_params(model, seed=1))


def test_at_the_weights_that_made_the_rollouts_every_ratio_is_1_and_kl_is_0():
    _, metrics = update_of()(random_lm(DENSE).params)
    assert real_batch().transitions.number.max() == 2
    assert metrics["ratio_deviation"] < 1e-4 and metrics["clipped_share"] == 0 and abs(metrics["kl"]) < 1e-6


def test_the_loss_is_what_the_docs_say():
    lm, batch = random_lm(DENSE), real_batch()
    _, metrics = update_of()(weights := nudged())

    @jax.jit
    def logits(params, tokens, start, canvas, z):
        cache = lm.model.forward(params, Block.encoder(tokens[None])).kv
        return lm.model.logits(
            params, lm.model.forward(params, Block.decoder(canvas[None], start, z[None]), cache).hidden[0]
        )

    total = 0.0
    for row, state in itertools.product(np.flatnonzero(batch.counted), range(3)):
        at = row, state
        inputs = batch.tokens[row], batch.starts[at], batch.transitions.canvas[at], batch.transitions.conditioning[at]
        new, old = (np.asarray(logits(params, *inputs), np.float64) for params in (weights, lm.params))
        log_p, log_q = (log_softmax(one / batch.transitions.temperature[at], -1) for one in (new, old))
        total += (np.exp(log_p) * (0.7 * (log_p - log_q) - batch.entropy_weight[row] * log_p)).sum()
        for (position, k), token in np.ndenumerate(batch.actions[at]):
            ratio, advantage = min(3, np.exp(log_p - log_q)[position, token]), batch.advantages[at][k]
            total += (token >= 0) * (advantage - min(ratio * advantage, np.clip(ratio, 0.8, 1.2) * advantage))
        for (position, k), token in np.ndenumerate(batch.targets[at]):
            total -= (token >= 0) * batch.target_weights[at][k] * log_softmax(new[position])[token]
    denoising_loss = metrics["loss"] - 0.4 * metrics["encoder_loss"]
    assert denoising_loss == pytest.approx(total / (2 * GROUP * 3 * DENSE.canvas_length), rel=1e-3)
    assert 0.05 < metrics["clipped_share"] < 0.95 and metrics["kl"] > 0.01


@pytest.mark.parametrize("corruption", [Uniform(), Masked(mask_token=3)])
def test_orls_contraction_is_what_a_loop_over_states_gives(corruption):
    batch = real_batch()
    canvases = 2 + batch.transitions.canvas % 2
    batch = batch._replace(transitions=batch.transitions._replace(canvas=canvases))
    entropy = np.random.default_rng(0).exponential(batch.previous_entropy.mean(), canvases.shape)
    found = Contraction(rate=0.3, corruption=corruption).entropy_losses(
        random_lm(DENSE).model, SimpleNamespace(entropy=entropy), batch
    )
    expected = np.zeros(canvases.shape[:2])
    for at, step in np.ndenumerate(batch.transitions.step):
        now = np.mean(entropy[at] * (1 if corruption == Uniform() else canvases[at] == 3))
        expected[at] = (step > 1) * max(0, (now - 0.7 * batch.previous_entropy[at]) / np.log(38)) ** 2
    assert expected.any()
    np.testing.assert_allclose(found.mean(-1), expected, atol=1e-7, rtol=1e-4)


def test_the_encoders_loss_is_cross_entropy_on_a_pass_and_kl_from_the_reference_elsewhere():
    lm = random_lm(DENSE)
    batch = real_batch()
    weights = random_params(lm.model, seed=1)

    @jax.jit
    def logits(params, tokens):
        return lm.model.logits(params, lm.model.forward(params, Block.encoder(tokens[None])).hidden[0])

    losses = {True: [], False: []}
    for row in np.flatnonzero(batch.counted):
        reply = outputs(rollouts())[row].tokens
        prompt = batch.tokens[row, : rollouts().state.requests.prompt_length[row]]
        text = np.pad([*prompt, *reply], (0, 40 - len(prompt) - len(reply)))
        new, old = (softmax(np.float64(logits(params, text)), -1) for params in (weights, lm.params))
        passed = bool(batch.replies.passed[row])
        for place, token in enumerate(reply, len(prompt) - 1):
            losses[passed].append(-np.log(new[place, token]) if passed else rel_entr(old[place], new[place]).sum())
    assert np.mean(losses[False]) > 0.01 and losses[True]
    assert update_of()(weights)[1]["encoder_loss"] == pytest.approx(np.mean(losses[True] + losses[False]), rel=1e-4)


@pytest.mark.exhaustive
def test_accumulation_remat_and_the_mesh_leave_the_update_alone():
    axes = {"fsdp": 2, "tensor": 2}
    assert_trees_close(update_of(microbatches=2, remat=True, **axes)(nudged(**axes)), update_of()(nudged()), 2e-3)
