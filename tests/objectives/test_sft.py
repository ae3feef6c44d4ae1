import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats
from scipy.special import log_softmax

from diffusiongemma_jax import diffusion
from diffusiongemma_jax.core import registry
from diffusiongemma_jax.data.batches import Example, Layout, collate
from diffusiongemma_jax.data.packing import Repacked, repack
from diffusiongemma_jax.model import Transformer
from diffusiongemma_jax.objectives import Sft
from diffusiongemma_jax.training.step import Trainer
from tests.support import (
    DENSE,
    MOE,
    assert_trees_close,
    backend,
    built_in,
    exhaustive,
    random_lm,
    random_params,
    random_tokens,
)

C, EOS = MOE.canvas_length, 1
# Unequal lengths, the pad id inside a prompt, and replies that end inside, at and just past a canvas's end.
EXAMPLES = [
    Example([5, 0, 9], [*random_tokens(2 * C + 2, 1), EOS]),
    Example(random_tokens(11, 2), [EOS]),
    Example([2], [*random_tokens(C - 1, 3), EOS]),
    Example(random_tokens(8, 4), [*random_tokens(C, 5), EOS]),
]
BATCH = collate([[example] for example in EXAMPLES], Layout(12, 3, C, EOS))
KEY = jax.random.key(7)


@pytest.mark.parametrize("name", built_in("schedule"))
def test_every_schedule_falls_from_one_to_zero(name):
    alpha = np.asarray(registry.build("schedule", name, {}, "")(jnp.linspace(0, 1, 101)))
    np.testing.assert_allclose(alpha[[0, -1]], [1, 0], atol=1e-6)
    assert (np.diff(alpha) <= 0).all() and (alpha >= 0).all()


def test_schedules_at_one_half():
    schedules = (
        diffusion.Linear(),
        diffusion.Cosine(),
        diffusion.CosineSquared(),
        diffusion.Polynomial(3),
        diffusion.Geometric(),
    )
    expected = [0.5, 0.5**0.5, 0.5, 0.875, np.exp(-(0.02**0.5) + 0.001)]
    np.testing.assert_allclose([schedule(jnp.float32(0.5)) for schedule in schedules], expected, rtol=1e-5)


@pytest.mark.parametrize("name", built_in("times"))
@pytest.mark.parametrize("skew", [1, 4])
def test_every_time_sampler_has_its_density_over_its_range(name, skew):
    sampler = registry.build("times", name, {"low": 0.2, "high": 0.7, "skew": skew}, "")
    times = np.asarray(
        jax.vmap(lambda key, index: sampler(key, index, 500))(jax.random.split(KEY, 500), jnp.arange(500))
    )
    assert stats.kstest(times, stats.beta(skew, 1, 0.2, 0.5).cdf).pvalue > 0.001
    assert (np.diff(times) >= 0).all() == (name == "stratified")


@pytest.mark.parametrize("alpha", [0.0, 0.3, 1.0])
def test_corruption_keeps_a_token_or_draws_any_uniformly(alpha):
    counts = np.bincount(diffusion.corrupt(KEY, jnp.full(20_000, 2), alpha, 5), minlength=5)
    np.testing.assert_allclose(counts / 20_000, alpha * np.eye(5)[2] + (1 - alpha) / 5, atol=0.01)


def test_each_canvas_has_a_time_of_its_own():
    batch = collate([[Example([1], [5] * 8000)]], Layout(1, 40, 200, EOS))
    rates = (Sft().noisy_canvases(batch, KEY[None], 1, 10_000).reshape(40, 200) != 5).mean(1)
    assert stats.kstest(rates, "uniform").pvalue > 0.001


@pytest.mark.parametrize(("rate", "rows"), [(0.0, [EXAMPLES[:1], EXAMPLES[1:]]), (1.0, [[one] for one in EXAMPLES])])
def test_the_loss_equals_one_made_of_the_samplers_passes(rate, rows):
    """Canvas by canvas, with no padding, no other canvas and no other document of a packed row in sight."""
    batch = collate(rows, Layout(22, 5, C, EOS))
    lm, objective = random_lm(), Sft(encoder_weight=0.3, self_conditioning_rate=rate)
    keys = jax.vmap(functools.partial(jax.random.fold_in, KEY))(batch.index)
    noisy = np.asarray(objective.noisy_canvases(batch, keys, len(rows), MOE.vocab_size)).reshape(len(rows), -1, C)
    canvases = iter(noisy[batch.lengths > 0])
    denoising, next_token = [], []
    for prompt, reply, _ in EXAMPLES:
        filled = reply + [EOS] * (-len(reply) % C)
        for start in range(0, len(filled), C):
            decode = functools.partial(lm.decoder_logits, prompt + filled[:start], next(canvases))
            logits = decode(decode()) if rate else decode()
            denoising += list(-log_softmax(logits, -1)[np.arange(C), filled[start : start + C]])
        next_token += list(
            -log_softmax(lm.encoder_logits(prompt + reply), -1)[len(prompt) - 1 + np.arange(len(reply)), reply]
        )

    loss, metrics = jax.jit(objective.loss, static_argnums=1)(lm.params, lm.model, batch, objective.totals(batch), KEY)
    np.testing.assert_allclose(metrics["denoising_loss"], np.mean(denoising), rtol=1e-5)
    np.testing.assert_allclose(loss, np.mean(denoising) + 0.3 * np.mean(next_token), rtol=1e-5)
    assert metrics["expert_tokens"].sum(1).tolist() == [len(denoising) * MOE.experts_per_token] * MOE.num_layers


def test_self_conditioning_reaches_its_share_of_examples_and_carries_no_gradient():
    lm = random_lm(DENSE)
    batch = collate([[Example([2], [3])]] * 400, Layout(1, 1, C, EOS))

    def size(params):
        objective = Sft(self_conditioning_rate=0.25)
        chosen = objective.conditioned_canvases(batch, jax.random.split(KEY, 400))
        z = objective.conditioning(lm.model, params, batch, jnp.asarray(batch.canvases[:, 0]), None, chosen)
        return jnp.abs(z).sum(), z.any((1, 2)).mean()

    gradients, share = jax.jit(jax.grad(size, has_aux=True))(lm.params)
    assert 0.18 < share < 0.32 and optax.tree.norm(gradients) == 0


@functools.cache
def gradients(microbatches=1, remat=False, dtype="float32", **axes):
    model = Transformer(MOE, backend(**axes), jnp.dtype(dtype), remat)
    objective = Sft(times=diffusion.StratifiedTimes())
    trainer = Trainer(model, objective, optax.sgd(1), microbatches)
    return jax.device_get(jax.jit(trainer.gradients)(random_params(model), {}, BATCH, objective.totals(BATCH), KEY))


@pytest.mark.extended
@pytest.mark.parametrize(
    "change",
    [{"microbatches": 2, "tensor": 2, "expert": 2}, exhaustive({"remat": True, "data": 2, "fsdp": 2})],
    ids=str,
)
def test_accumulation_remat_and_the_mesh_leave_the_gradients_alone(change):
    assert_trees_close(gradients(**change), gradients(), 2e-4)


@pytest.mark.parametrize("encoder_weight", [1.0, exhaustive(0.0)])
def test_packing_and_skipping_unconditioned_canvases_change_no_loss(encoder_weight, monkeypatch):
    monkeypatch.setattr("diffusiongemma_jax.objectives.denoising._LEAST_PASS_TOKENS", 2 * C)
    batch = collate([[example] for example in EXAMPLES * 2], Layout(12, 4, C, EOS))
    packed = repack(batch)
    assert isinstance(packed, Repacked) and len(packed.packed.tokens) == 5
    objective = Sft(times=diffusion.StratifiedTimes(), encoder_weight=encoder_weight)
    model = Transformer(DENSE, backend())
    plain = model.clone(backend=dataclasses.replace(model.backend, platform="other"))
    loss = jax.jit(objective.loss, static_argnums=1)
    params, totals = random_params(model), objective.totals(batch)
    assert_trees_close(loss(params, model, packed, totals, KEY), loss(params, plain, batch, totals, KEY))
    full = collate([[EXAMPLES[0]]] * 4, Layout(3, 3, C, EOS))
    assert repack(full) is full


def test_gradients_flow_into_the_cache():
    """Against finite differences, which cannot miss a path."""
    model = Transformer(dataclasses.replace(DENSE, num_layers=1, layer_types=()), remat=True)
    objective, params = Sft(encoder_weight=0.0, self_conditioning_rate=0.0), random_params(model)

    @jax.jit
    @jax.value_and_grad
    def along(distance):
        moved = jax.tree.map(lambda weight, way: weight + distance * way, params, random_params(model, seed=1))
        return objective.loss(moved, model, BATCH, objective.totals(BATCH), KEY)[0]

    np.testing.assert_allclose(along(0.0)[1], (along(1e-3)[0] - along(-1e-3)[0]) / 2e-3, rtol=2e-3)


@pytest.mark.exhaustive
def test_bfloat16_gives_float32_gradients_that_point_the_same_way():
    narrow, wide = jax.tree.leaves(gradients(dtype="bfloat16")[0]), jax.tree.leaves(gradients()[0])
    assert {gradient.dtype for gradient in narrow} == {np.dtype("float32")}
    assert (
        0.9
        < np.corrcoef(*(np.concatenate([leaf.ravel() for leaf in tree]) for tree in (narrow, wide)))[0, 1]
        < 0.999999
    )
