"""The Hopper kernels: their numerics in JAX's interpreter, and when they are chosen."""

import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

from diffusiongemma_jax.kernels import attention, choice, dense, experts, flash, norms, tiled_experts
from diffusiongemma_jax.kernels.dot import Matrix
from diffusiongemma_jax.model import Backend
from diffusiongemma_jax.profiling.bench import checks
from tests import reference

HOPPER = Backend("gpu", None, True)


@pytest.fixture
def interpreted(monkeypatch):
    """Simulates shared memory, barriers and asynchronous copies, and looks for races. jax 0.10's cannot."""
    if jax.__version_info__ < (0, 12):
        pytest.skip("needs jax 0.12")
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, params

    monkeypatch.setattr(choice, "_tried", lambda *_: "")
    with params.force_gpu_interpret_mode(params.InterpretGPUParams(detect_races=True)):
        yield
    assert not gpu_callbacks.get_races().races_found


TRIALS = {
    "experts, int8": lambda: experts.trial(jnp.int8, 16, 128, 64),
    "experts, int4": lambda: experts.trial(jnp.int4, 16, 128, 64),
    "experts' gradient, int4": lambda: tiled_experts.gradient_trial(jnp.int4, 16, 128, 64),
    "experts' gradient, FP8": lambda: tiled_experts.gradient_trial(jnp.float8_e4m3fn, 16, 128, 64),
    "dense products, bfloat16": lambda: dense.trial(jnp.bfloat16, 128),
    "dense products, FP8": lambda: dense.trial(jnp.float8_e4m3fn, 128),
    "attention's gradient": lambda: flash.gradient_trial(64),
    "routing": experts.routing_trial,
    "norms": norms.trial,
    "RoPE": norms.rotation_trial,
}


@pytest.mark.parametrize("name", TRIALS)
def test_a_kernel_traces_with_this_version_of_jax(name):
    function, arguments = TRIALS[name]()
    found, expected = (jax.eval_shape(functools.partial(function, kernel=one), *arguments) for one in (True, False))
    assert found == expected


@pytest.mark.compiler
@pytest.mark.slow
@pytest.mark.parametrize("name", TRIALS)
def test_a_kernel_agrees_with_the_portable_code_in_float32(interpreted, name):
    assert checks.kernel_error(*TRIALS[name]()) < checks.KERNEL_TOLERANCE


@pytest.mark.compiler
@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 4])
def test_the_experts_and_their_gradients_agree_with_a_loop(interpreted, rank):
    """One expert has two tiles, and one has none."""
    rng = np.random.default_rng(0)

    def matrix(inputs, outputs):
        shapes = (3, inputs, outputs), (3, inputs, rank), (3, rank, outputs)
        weight, *adapter = (choice.random_matrix(rng, shape, jnp.bfloat16) for shape in shapes[: 3 if rank else 1])
        return Matrix(weight, tuple(adapter) or None)

    weights = experts.ExpertWeights(matrix(128, 64), matrix(128, 64), matrix(64, 128))
    chosen = np.array([[2]] * 18 + [[0]] * 3, np.int32)
    x, shares = rng.normal(size=(21, 128)).astype(jnp.bfloat16), rng.random((21, 1), np.float32)

    def plain(x, chosen, shares, weights):
        merged = [Matrix(weight + (jnp.matmul(*adapter) if adapter else 0)) for weight, adapter, _ in weights]
        return reference.experts(x, chosen, shares, merged)

    def value_and_gradients(function, x, weights):
        value, pull_back = jax.vjp(lambda x, shares, weights: function(x, chosen, shares, weights), x, shares, weights)
        return value, pull_back(jnp.cos(jnp.arange(value.size)).reshape(value.shape).astype(value.dtype))

    tuned = functools.partial(experts.routed_experts, activation="gelu", backend=HOPPER)
    found = jax.jit(functools.partial(value_and_gradients, tuned))(x, weights)
    expected = value_and_gradients(plain, *jax.tree.map(lambda array: array.astype(np.float32), (x, weights)))
    errors = jax.tree.leaves(jax.tree.map(checks.relative_error, found, expected))
    assert all(error < 0.02 for error in errors), errors


@pytest.mark.compiler
@pytest.mark.slow
@pytest.mark.parametrize(("head_dim", "batch", "length", "heads"), [(256, 2, 64, (4, 2)), (512, 1, 100, (2, 1))])
def test_the_attention_kernel_agrees_with_one_softmax(interpreted, head_dim, batch, length, heads):
    rng, shapes = np.random.default_rng(0), [(length, heads[0]), (192, heads[1]), (192, heads[1])]
    arrays = [rng.normal(size=(batch, *shape, head_dim)).astype(jnp.bfloat16) for shape in shapes]
    (queries, keys, values), visible = map(jnp.asarray, arrays), rng.random((batch, length, 192)) < 0.3
    visible[:, ::3, 64:] = False
    cuts = slice(50), slice(50, None)
    sources = [attention.KeySet(keys[:, cut], values[:, cut], lambda *_, cut=cut: visible[..., cut]) for cut in cuts]
    found = attention.attend(queries, sources, 0.2, HOPPER)

    queries, keys, values = (x.astype(np.float32).repeat(heads[0] // x.shape[2], 2) for x in arrays)
    scores = np.where(visible[:, None], 0.2 * np.einsum("bthd,bshd->bhts", queries, keys), -np.inf)
    expected = np.einsum("bhts,bshd->bthd", softmax(scores, -1), values)
    np.testing.assert_allclose(found.astype(np.float32), expected, atol=0.02)


@pytest.mark.compiler
@pytest.mark.slow
def test_long_attention_in_tiles_has_the_same_value_and_gradient(interpreted, monkeypatch):
    """The tiles are merged by their softmax denominators, whose gradient the kernels must give too."""
    for name, size in {"MOST_PAIRS": 1, "KEY_TILE": 64}.items():
        monkeypatch.setattr(attention, name, size)
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(1, length, 1, 64)).astype(jnp.bfloat16) for length in (64, 100, 100)]
    visible = jnp.asarray(rng.random((1, 64, 100)) < 0.5)

    def loss(arrays, backend):
        queries, keys, values = arrays
        source = attention.KeySet(keys, values, lambda own, seen: seen(own(visible).mT).mT)
        return (attention.attend(queries, [source], 0.2, backend).astype(jnp.float32) ** 2).sum()

    # The interpreter's effects cannot be recomputed.
    monkeypatch.setattr(jax, "checkpoint", lambda function: function)
    found = jax.value_and_grad(loss)(arrays, HOPPER)
    expected = jax.value_and_grad(loss)([array.astype(np.float32) for array in arrays], Backend())
    assert all(error < 0.02 for error in jax.tree.leaves(jax.tree.map(checks.relative_error, found, expected)))


@pytest.mark.parametrize("seed", range(3))
def test_every_choice_gets_a_row_of_its_own_in_a_tile_of_its_expert(seed):
    rng, count, rows = np.random.default_rng(seed), 6, 4
    chosen = np.minimum(rng.geometric(0.1 + 0.3 * seed, (20, 2)) - 2, count)  # −1 and `count` are another device's.
    tiles = jax.device_get(jax.jit(tiled_experts.lay_out, static_argnums=(1, 2))(chosen, count, rows))
    is_here = (chosen >= 0) & (chosen < count)
    places = tiles.places[is_here]
    assert len(set(places)) == len(places) and (tiles.places[~is_here] == len(tiles.experts) * rows).all()
    np.testing.assert_array_equal(tiles.experts[places // rows], chosen[is_here])
    np.testing.assert_array_equal(np.diff(tiles.bounds), -(-np.bincount(chosen[is_here], minlength=count) // rows))


def trial_of(wrong):
    def function(x, kernel):
        return wrong(x) if kernel else x

    return function, (np.ones(3, np.float32),)


@pytest.mark.parametrize(
    ("backend", "dtype", "fits", "kernel", "warning"),
    [
        (HOPPER, jnp.bfloat16, True, lambda x: 1.001 * x, None),
        (HOPPER, jnp.bfloat16, True, lambda x: x * np.nan, "wrong result"),
        (HOPPER, jnp.bfloat16, True, lambda x: x.renamed, "a trial failed with jax"),
        (HOPPER, jnp.bfloat16, False, None, "these sizes"),
        (HOPPER, jnp.float32, True, None, "needs bfloat16"),
        (Backend("gpu"), jnp.bfloat16, True, None, "not a Hopper GPU"),
    ],
)
def test_the_choice_is_logged_and_a_fallback_warns(monkeypatch, backend, dtype, fits, kernel, warning):
    said = []
    monkeypatch.setattr(choice.log, "handle", said.append)
    monkeypatch.setattr(choice.log, "isEnabledFor", lambda level: True)
    choice._say.cache_clear()
    assert choice.use_kernel("it", backend, dtype, fits, trial_of, kernel) == (warning is None)
    (record,) = said
    assert record.levelno == (logging.WARNING if warning else logging.INFO)
    assert (warning or "A Hopper kernel runs it") in record.getMessage()
