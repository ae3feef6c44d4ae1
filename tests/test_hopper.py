"""The Hopper kernels: their numerics in JAX's interpreter, and when they are chosen."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

from diffusiongemma_jax.kernels import attention, choice, grouped
from diffusiongemma_jax.model import Backend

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


@pytest.mark.compiler
@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tile"), [(jnp.bfloat16, 8), (jnp.int8, 32), (jnp.int4, 128)])
def test_the_experts_kernel_agrees_with_a_loop(interpreted, dtype, tile):
    multiply, (x, weights, sizes) = grouped.trial(dtype, tile)
    assert grouped.kernel_rows(len(x), len(sizes)) == tile
    matrices, expected = np.asarray(weights.astype(jnp.float32)), np.zeros((len(x), weights.shape[2]))
    for row, group in enumerate(np.repeat(np.arange(len(sizes)), sizes)):
        expected[row] = x[row].astype(np.float32) @ matrices[group]
    found = multiply(jnp.asarray(x), jax.device_put(weights), jnp.asarray(sizes), kernel=True)
    np.testing.assert_allclose(found.astype(np.float32), expected, atol=0.2, rtol=0.01)


@pytest.mark.compiler
@pytest.mark.slow
@pytest.mark.parametrize(("head_dim", "batch", "length", "heads"), [(256, 2, 64, (4, 2)), (512, 1, 100, (2, 1))])
def test_the_attention_kernel_agrees_with_one_softmax(interpreted, head_dim, batch, length, heads):
    rng, shapes = np.random.default_rng(0), [(length, heads[0]), (192, heads[1]), (192, heads[1])]
    arrays = [rng.normal(size=(batch, *shape, head_dim)).astype(jnp.bfloat16) for shape in shapes]
    (queries, keys, values), visible = map(jnp.asarray, arrays), rng.random((batch, length, 192)) < 0.3
    visible[:, ::3, 64:] = False
    cuts = slice(50), slice(50, None)
    sources = [attention.Source(keys[:, cut], values[:, cut], lambda *_, cut=cut: visible[..., cut]) for cut in cuts]
    found = attention.attend(queries, sources, 0.2, HOPPER)

    queries, keys, values = (x.astype(np.float32).repeat(heads[0] // x.shape[2], 2) for x in arrays)
    scores = np.where(visible[:, None], 0.2 * np.einsum("bthd,bshd->bhts", queries, keys), -np.inf)
    expected = np.einsum("bhts,bshd->bthd", softmax(scores, -1), values)
    np.testing.assert_allclose(found.astype(np.float32), expected, atol=0.02)


@pytest.mark.compiler
@pytest.mark.slow
def test_attention_has_the_same_gradient_through_the_kernel(interpreted):
    both, (queries, keys, values, visible) = attention.trial(64)

    def loss(arrays, kernel):
        return (both(*arrays, visible[:1], kernel).astype(jnp.float32) ** 2).sum()

    arrays = [jnp.asarray(array[:1, :, :1]) for array in (queries, keys, values)]
    found, expected = (np.concatenate(jax.grad(loss)(arrays, kernel), 1, dtype=np.float32) for kernel in (True, False))
    np.testing.assert_allclose(found, expected, atol=0.02 * np.abs(expected).max())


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
