import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from diffusiongemma_jax.core.settings import OptimizerSettings
from diffusiongemma_jax.model import Transformer
from diffusiongemma_jax.objectives import Sft
from diffusiongemma_jax.training.optimizers import build_optimizer, learning_rate
from diffusiongemma_jax.training.step import Trainer
from tests.support import MOE, backend, built_in

WEIGHTS = {"embedding": jnp.full((5, 4), 2.0), "norm": jnp.ones(4), "experts": {"up": jnp.full((2, 4, 3), -1.0)}}


def optimizer(rate=0.1, **settings):
    return build_optimizer(OptimizerSettings(**settings), optax.constant_schedule(rate))


@pytest.mark.parametrize("name", built_in("optimizer"))
def test_every_optimiser_descends(name):
    transform, weights = optimizer(name=name), WEIGHTS
    state, update = transform.init(weights), jax.jit(transform.update)
    for _ in range(4):
        updates, state = update(weights, state, weights)  # the gradient of ½‖w‖²
        weights = optax.apply_updates(weights, updates)
    for after, before in zip(jax.tree.leaves(weights), jax.tree.leaves(WEIGHTS), strict=True):
        assert (jnp.abs(after) < jnp.abs(before)).all()


@pytest.mark.parametrize("name", built_in("optimizer"))
def test_weight_decay_scales_with_the_rate_and_spares_vectors(name):
    transform = optimizer(name=name, weight_decay=0.5)
    updates, _ = jax.jit(transform.update)(optax.tree.zeros_like(WEIGHTS), transform.init(WEIGHTS), WEIGHTS)
    np.testing.assert_allclose(updates["experts"]["up"], 0.05, rtol=1e-5)
    np.testing.assert_array_equal(updates["norm"], 0)


@pytest.mark.parametrize(("clip_norm", "expected"), [(0.0, 5.0), (2.0, 2.0), (9.0, 5.0)])
def test_clipping(clip_norm, expected):
    transform, gradient = optimizer(clip_norm=clip_norm, args={"b1": 0.0}), jnp.array([3.0, 4.0])
    _, state = transform.update(gradient, transform.init(gradient), gradient)
    assert jnp.linalg.norm(optax.tree.get(state, "mu")) == pytest.approx(expected)


@pytest.mark.parametrize("steps", [100, 4000])
@pytest.mark.parametrize(
    ("schedule", "quarter", "end"), [("cosine", 1.7657, 0.4), ("linear", 1.6, 0.4), ("constant", 2, 2)]
)
def test_rate_schedules_scale_with_the_steps(steps, schedule, quarter, end):
    rate = learning_rate(
        OptimizerSettings(learning_rate=2, schedule=schedule, warmup_fraction=0.2, final_fraction=0.2), steps
    )
    assert 0 < rate(0) < 0.1 and rate(0.1 * steps) == pytest.approx(1, abs=0.05)
    assert [rate(share * steps) for share in (0.2, 0.4, 1)] == pytest.approx([2, quarter, end], abs=1e-3)


def test_a_run_of_one_step_has_the_full_rate():
    assert learning_rate(OptimizerSettings(learning_rate=2), 1)(0) == 2


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_no_matrix_of_the_training_state_is_replicated(name):
    model = Transformer(MOE, backend(fsdp=2, tensor=2))
    state = Trainer(model, Sft(), optimizer(name=name), average_decay=0.9).abstract_state
    matrices = [leaf for leaf in jax.tree.leaves(state) if leaf.ndim > 1]
    assert len(matrices) > 60 and not any(leaf.sharding.is_fully_replicated for leaf in matrices)
