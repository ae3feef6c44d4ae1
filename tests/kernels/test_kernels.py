import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.special import log_softmax

from diffusiongemma_jax.kernels.belief import draw, stream_belief
from diffusiongemma_jax.kernels.dot import Matrix
from diffusiongemma_jax.kernels.experts import ExpertWeights, routed_experts
from diffusiongemma_jax.kernels.vocabulary import cross_entropy
from diffusiongemma_jax.model import Backend
from tests import reference
from tests.support import assert_trees_close, backend


def normal(seed, *shape, scale=1.0):
    return jnp.asarray(np.random.default_rng(seed).normal(0, scale, shape), jnp.float32)


def expert_weights(experts, width=8, hidden=6):
    shapes = [(width, hidden), (width, hidden), (hidden, width)]
    return ExpertWeights(*(Matrix(normal(seed, experts, *shape, scale=0.4)) for seed, shape in enumerate(shapes)))


def value_and_gradients(function, argnums):
    return jax.jit(jax.value_and_grad(lambda *arguments: jnp.sin(function(*arguments)).sum(), argnums))


@pytest.mark.parametrize("where", ["cpu", "gpu", "tpu", {"expert": 2, "tensor": 2}, {"fsdp": 2, "expert": 2}], ids=str)
def test_experts_and_their_gradients_equal_a_plain_loop(where):
    """Each platform's algorithm runs here on the CPU."""
    placed = Backend(where) if isinstance(where, str) else backend(**where)
    tuned = value_and_gradients(functools.partial(routed_experts, activation="gelu", backend=placed), (0, 2, 3))
    plain = value_and_gradients(reference.experts, (0, 2, 3))
    rng = np.random.default_rng(0)
    alike = np.tile([39, 4, 0], (50, 1))
    skewed = [np.argsort(rng.gumbel(size=(50, 40)) + skew * np.arange(40))[:, :3] for skew in (0, 0.1, 1)]
    for chosen in (alike, *skewed):
        arguments = normal(1, 50, 8), jnp.asarray(chosen), normal(2, 50, 3), expert_weights(40)
        assert_trees_close(tuned(*arguments), plain(*arguments))


@pytest.mark.parametrize(("tokens", "hidden"), [(2, 6), (40, 130)], ids=["an AR token", "thin as an adapter"])
def test_a_gpu_multiplies_few_choices_and_thin_matrices(tokens, hidden):
    chosen = jnp.tile(jnp.array([[9, 4, 0], [4, 7, 9]]), (tokens // 2, 1))
    arguments = normal(1, tokens, 8, scale=0.3), chosen, normal(2, tokens, 3), expert_weights(10, hidden=hidden)
    tuned = value_and_gradients(functools.partial(routed_experts, activation="gelu", backend=Backend("gpu")), (0, 3))
    assert_trees_close(tuned(*arguments), value_and_gradients(reference.experts, (0, 3))(*arguments))


def test_an_expert_that_no_token_chose_is_never_multiplied():
    weights = jax.tree.map(lambda weight: weight.at[1].set(jnp.nan).at[4].set(jnp.nan), expert_weights(5))
    mixed = routed_experts(
        normal(1, 9, 8), jnp.tile(jnp.array([0, 3]), (9, 1)), jnp.ones((9, 2)), weights, "gelu", Backend()
    )
    assert jnp.isfinite(mixed).all()


# 8,192 tokens make a tile here: less than a block, a ragged block, and whole tiles with a ragged rest.
@pytest.mark.parametrize(
    ("vocab", "where"),
    [(11, "cpu"), (700, "cpu"), (25_000, "cpu"), (25_000, "gpu"), (18_432, {"tensor": 2, "data": 2})],
)
def test_streamed_belief_equals_the_whole_softmax(vocab, where):
    placed = Backend(where) if isinstance(where, str) else backend(**where)
    hidden, table = normal(0, 2, 9, 12, scale=1.5), normal(1, vocab, 12)
    temperatures, keys = jnp.array([0.4, 3.0]), jax.random.split(jax.random.key(3))
    belief = jax.jit(functools.partial(stream_belief, softcap=30.0, backend=placed))(hidden, table, temperatures, keys)
    belief = jax.device_get(belief)
    for row in range(2):
        tempered = np.asarray(reference.logits(hidden[row], table), np.float64) / float(temperatures[row])
        log_p = log_softmax(tempered, -1)
        sample = reference.two_level_draw(tempered, keys[row])
        np.testing.assert_array_equal(belief.argmax[row], log_p.argmax(-1))
        np.testing.assert_array_equal(belief.sample[row], sample)
        np.testing.assert_allclose(belief.entropy[row], reference.entropy(tempered), atol=1e-4)
        np.testing.assert_allclose(belief.top_log_probs[row], -np.sort(-log_p)[:, :2], atol=1e-4)
        np.testing.assert_allclose(belief.sample_log_prob[row], log_p[np.arange(9), sample], atol=1e-4)
        np.testing.assert_allclose(belief.embedding[row], np.exp(log_p) @ np.asarray(table) * 12**0.5, atol=1e-3)


def test_argmax_ties_go_to_the_lower_token_across_tiles():
    table = jnp.zeros((20_000, 1)).at[jnp.array([700, 9000, 19_999])].set(1.0)
    belief = stream_belief(jnp.ones((1, 1, 1)), table, jnp.ones(1), jax.random.key(0)[None], 0.0, Backend())
    assert belief.argmax.item() == 700
    assert belief.top_log_probs[0, 0, 0] == belief.top_log_probs[0, 0, 1]


@pytest.mark.parametrize("how", ["streamed in bfloat16", "from logits"])
def test_draws_follow_a_long_tailed_distribution(how):
    vocab, count = 1300, 12_000
    logits = jnp.asarray(-np.log(np.random.default_rng(0).permutation(vocab) + 1.0) * 1.2, jnp.bfloat16)
    keys = jax.random.split(jax.random.key(0), count)
    if how == "from logits":
        tokens = jax.jit(jax.vmap(draw, (None, 0)))(logits.astype(jnp.float32), keys)
    else:
        stream = jax.jit(functools.partial(stream_belief, softcap=0.0, backend=Backend()))
        tokens = stream(jnp.ones((count, 1, 1), jnp.bfloat16), logits[:, None], jnp.ones(count), keys).sample.ravel()
    p = np.exp(log_softmax(np.asarray(logits, np.float64)))
    ranked, edges = np.argsort(-p), [0, 1, 2, 4, 16, 64, 256, 700, 1000]
    observed = np.add.reduceat(np.bincount(tokens, minlength=vocab)[ranked], edges)
    assert stats.chisquare(observed, np.add.reduceat(p[ranked], edges) * count).pvalue > 0.001


@pytest.mark.parametrize(
    ("vocab", "axes", "remat"), [(11, {}, False), (17_000, {}, True), (18_432, {"tensor": 2, "fsdp": 2}, False)]
)
def test_streamed_cross_entropy_and_its_gradients_equal_the_plain_ones(vocab, axes, remat):
    arguments = normal(0, 2, 5, 12), normal(1, vocab, 12), jnp.arange(10).reshape(2, 5) * (vocab - 1) // 9
    loss = functools.partial(cross_entropy, softcap=30.0, backend=backend(**axes), remat=remat)
    expected = value_and_gradients(reference.cross_entropy, (0, 1))(*arguments)
    assert_trees_close(value_and_gradients(loss, (0, 1))(*arguments), expected)


@pytest.mark.parametrize(("positions", "remat", "products"), [(512, False, 3), (512, True, 4), (513, False, 4)])
def test_the_backward_pass_makes_logits_again_only_to_save_memory(positions, remat, products):
    def loss(hidden, table):
        return cross_entropy(hidden, table, jnp.zeros((1, positions), int), 30.0, Backend(), remat).sum()

    shapes = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(1, positions, 8), (1 << 18, 8)])
    assert jax.jit(jax.grad(loss, (0, 1))).lower(*shapes).as_text().count("stablehlo.dot_general") == products


def test_a_sure_predictions_small_gradient_is_accurate_in_bfloat16():
    """Rounding Σ p·E and E[target] apart, and then subtracting them, would leave noise."""
    table = normal(0, 9000, 64).astype(jnp.bfloat16)
    targets = jnp.array([[3, 8999]])
    gradient = jax.grad(lambda hidden: cross_entropy(hidden, table, targets, 30.0, Backend()).sum())
    wide = jax.grad(lambda hidden: reference.cross_entropy(hidden, table.astype(jnp.float32), targets).sum())
    hidden = table[targets] / 2
    expected = wide(hidden.astype(jnp.float32))
    assert jnp.linalg.norm(gradient(hidden) - expected) < 0.02 * jnp.linalg.norm(expected)


def test_experts_can_be_vmapped():
    x, chosen = normal(0, 2, 5, 8), jnp.array([[[0, 1]] * 5, [[2, 3], [1, 0], [3, 1], [2, 0], [0, 3]]])
    arguments = x, chosen, jnp.ones((2, 5, 2)), expert_weights(4)
    mapped = jax.vmap(functools.partial(routed_experts, activation="gelu", backend=Backend()), (0, 0, 0, None))
    assert_trees_close(jax.jit(mapped)(*arguments), jax.vmap(reference.experts, (0, 0, 0, None))(*arguments))
