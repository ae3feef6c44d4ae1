"""A layer's two scalars train as one weight, which is all that vLLM holds."""

import jax
import numpy as np
import optax

from diffusiongemma_jax.data.batches import Example, Layout, collate
from diffusiongemma_jax.objectives import Sft
from diffusiongemma_jax.training.step import Trainer
from tests.support import DENSE, random_lm, random_params, random_tokens

SCALARS = ("encoder_scalar", "decoder_scalar")


def test_equal_scalars_take_the_sum_of_their_gradients_and_unequal_ones_their_own():
    model = random_lm(DENSE).model
    weights = jax.device_get(random_params(model))
    weights["layer_0"]["encoder_scalar"] = weights["layer_0"]["decoder_scalar"]
    batch = collate([[Example(random_tokens(4), random_tokens(6, 1))]], Layout(4, 1, DENSE.canvas_length, 1))
    objective = Sft(self_conditioning_rate=0.0)
    totals = objective.totals(batch)
    trainer = Trainer(model, objective, optax.sgd(0.1), average_decay=0.5)

    key = jax.random.fold_in(jax.random.key(0), 1)
    gradients, _ = jax.jit(trainer.gradients)(weights, {}, batch, totals, key)
    state, _ = trainer.update(trainer.init(weights), {}, None, batch, totals, 0, 1, None)

    shared = weights["layer_0"]["decoder_scalar"] - 0.1 * sum(gradients["layer_0"][name] for name in SCALARS)
    for name in SCALARS:
        assert abs(gradients["layer_0"][name]) > 1e-3
        np.testing.assert_allclose(state.weights["layer_0"][name], shared, 1e-5)
        own = weights["layer_1"][name] - 0.1 * gradients["layer_1"][name]
        np.testing.assert_allclose(state.weights["layer_1"][name], own, 1e-5)
    for tree in (state.weights, state.averaged):
        assert tree["layer_0"]["encoder_scalar"] == tree["layer_0"]["decoder_scalar"]
