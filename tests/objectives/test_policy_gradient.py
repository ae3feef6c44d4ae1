"""The policy gradient against the exact one, on a problem small enough to enumerate.

There are two tokens, two positions and three steps. The expected reward is a sum over every noise canvas and every
sample, written with whole logits, and JAX differentiates it.
"""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from diffusiongemma_jax.core.settings import RolloutSettings, Settings
from diffusiongemma_jax.data.batches import Layout, collate
from diffusiongemma_jax.model import Block
from diffusiongemma_jax.objectives import Groups
from diffusiongemma_jax.objectives.distillation.credit import Credit
from diffusiongemma_jax.objectives.distillation.loss import SdRl, with_old_log_probs
from diffusiongemma_jax.sampling import Diffusion, EntropyBound, Never, Requests, init, prefill
from diffusiongemma_jax.sampling.generation import read_outputs
from diffusiongemma_jax.sampling.rollouts import roll_out
from tests.support import DENSE, random_lm

CONFIG = dataclasses.replace(DENSE, vocab_size=2, canvas_length=2, num_layers=1, layer_types=(), softcap=2.0)
SAMPLER = Diffusion((), EntropyBound(0.0), Never(), max_steps=3, temperature_start=3.0, temperature_end=1.5)
PROMPT, CANVASES = [1, 0, 1], np.array(list(itertools.product((0, 1), repeat=2)))
REWARDS = np.array([[0.0, 1.0], [0.3, -0.5]])  # by the reply's two tokens


def expected_reward(params, through_conditioning):
    model = random_lm(CONFIG).model
    cache = model.forward(params, Block.encoder(jnp.array([PROMPT]))).kv
    canvases, chances, z = jnp.asarray(CANVASES), jnp.full(4, 0.25), jnp.zeros((4, 2, CONFIG.width))
    for temperature in (3.0, 2.5, 2.0):
        shared = jax.tree.map(functools.partial(jnp.repeat, repeats=len(canvases), axis=0), cache)
        logits = model.logits(params, model.forward(params, Block.decoder(canvases, len(PROMPT), z), shared).hidden)
        p = jax.nn.softmax(logits / temperature)
        argmax, reached = logits.argmax(-1), chances
        # A bound of 0 accepts the surer position. The other gets fresh noise.
        surer = jax.nn.one_hot(jax.scipy.special.entr(p).sum(-1).argmin(-1), 2)[..., None]
        following = surer * p + (1 - surer) * 0.5
        chances = (chances[:, None] * following[:, 0, CANVASES[:, 0]] * following[:, 1, CANVASES[:, 1]]).ravel()
        canvases, z = jnp.tile(CANVASES, (len(p), 1)), jnp.repeat(p @ params["embedding"] * CONFIG.width**0.5, 4, 0)
        z = z if through_conditioning else jax.lax.stop_gradient(z)
    return reached @ jnp.asarray(REWARDS)[argmax[:, 0], argmax[:, 1]]


@functools.cache
def exact(through_conditioning):
    value, gradient = jax.jit(jax.value_and_grad(expected_reward), static_argnums=1)(
        random_lm(CONFIG).params, through_conditioning
    )
    return float(value), np.asarray(ravel_pytree(gradient)[0])


def estimates(count, prompts=1000, size=2):
    """As training makes them: groups of two, and two of a rollout's three states."""
    lm, objective = random_lm(CONFIG), SdRl()
    settings = Settings(objective="rl", rollout=RolloutSettings(group_size=size, states=2, encoder_weight=0))
    gradient = jax.jit(jax.grad(lambda params, *rest: objective.loss(params, lm.model, *rest, None, None)[0]))
    for seed in range(count):
        state = prefill(lm.model, lm.params, SAMPLER, init(lm.model, Requests.of([PROMPT] * prompts, 2, seed=seed)), 3)
        result = jax.device_get(roll_out(lm.model, lm.params, SAMPLER, state, group_size=size, slots=500, kept=2))
        outputs = list(read_outputs(result.state, None))
        rewards = np.reshape([REWARDS[tuple(output.tokens)] for output in outputs], (prompts, size))
        groups = Groups(outputs, rewards, rewards > 0, np.zeros(rewards.shape, bool), np.ones(rewards.shape, bool))
        groups = groups._replace(batch=collate([()] * rewards.size, Layout(3, 1, 2, 0)), trajectories=result)
        (batch,) = Credit(settings, groups, 0.0, 0, has_distillation=False).batches(np.random.default_rng(seed))
        batch = with_old_log_probs(lm.model, lm.params, batch)
        # The loss is a mean over a canvas's positions.
        yield (
            rewards.mean(),
            -CONFIG.canvas_length * ravel_pytree(gradient(lm.params, batch, objective.totals(batch)))[0],
        )


@pytest.mark.exhaustive
def test_the_estimate_is_the_exact_gradient_with_self_conditioning_held_fixed():
    rewards, gradients = map(np.array, zip(*estimates(40), strict=True))
    (value, fixed), (_, whole) = exact(False), exact(True)
    error, size = np.linalg.norm(gradients.mean(0) - fixed), np.linalg.norm(fixed)
    noise = np.linalg.norm(gradients.std(0, ddof=1) / len(gradients) ** 0.5)
    assert rewards.mean() == pytest.approx(value, abs=0.01)
    assert error < 2 * noise < 0.15 * size
    assert 0.01 < np.linalg.norm(whole - fixed) / np.linalg.norm(whole) < 0.03  # the bias that the docs state
