"""Small random models, and other things that several test files use."""

import csv
import dataclasses
import functools
import json

import jax
import numpy as np
import pytest

from diffusiongemma_jax import LanguageModel
from diffusiongemma_jax.core import registry
from diffusiongemma_jax.core.settings import MeshSettings
from diffusiongemma_jax.model import Backend, ModelConfig, Transformer, abstract_params
from diffusiongemma_jax.training.speed import TIMED

# The canvas is longer than the window, and no two sizes that could be confused are equal.
MOE = ModelConfig(
    vocab_size=38,
    width=20,
    num_layers=2,
    num_heads=4,
    kv_heads=2,
    head_dim=6,
    window=5,
    full_kv_heads=1,
    full_head_dim=16,
    mlp_width=14,
    num_experts=6,
    experts_per_token=2,
    expert_width=10,
    canvas_length=7,
    max_context=200,
)
DENSE = dataclasses.replace(MOE, num_experts=0)


def built_in(kind):
    """The package's own components of a kind. Other tests register theirs, some of them broken on purpose."""
    return [name for name in registry.names(kind) if registry.is_built_in(registry.lookup(kind, name))]


def backend(**axes):
    return Backend.create(MeshSettings(**{"data": 1, **axes}))


def random_params(model, seed=0):
    """Every weight random, norms and scalars too: one that stays at 1 hides its omission."""
    rng = np.random.default_rng(seed)

    def draw(path, weight):
        if weight.ndim == 1:
            values = rng.uniform(0.5, 1.5, weight.shape)
        else:
            values = rng.normal(0, 0.7 if path[0].key == "embedding" else weight.shape[-2] ** -0.5, weight.shape)
        # At full strength, self-conditioning doubles a rounding error at each step, and no canvas ever settles.
        if path[0].key == "self_conditioning" or path[-1].key in ("post_attention_norm", "post_feedforward_norm"):
            values *= 0.6
        return jax.device_put(values.astype(np.float32), weight.sharding)

    return jax.tree.map_with_path(draw, abstract_params(model))


@functools.cache
def random_lm(config=MOE, stop_tokens=(), **axes):
    model = Transformer(config, backend(**axes))
    return LanguageModel(model, random_params(model), stop_tokens=stop_tokens)


def random_tokens(length, seed=0, vocab=MOE.vocab_size):
    return np.random.default_rng(seed).integers(0, vocab, length).tolist()


def assert_trees_close(actual, expected, tolerance=1e-4):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, left), right in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(left, right, atol=tolerance, rtol=tolerance, err_msg=jax.tree_util.keystr(path))


def exhaustive(*values):
    """A case that CI has no time for."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def config_flags(keys):
    return [f"--config.{key}={value}" for key, value in keys.items()]


TINY_MODEL = {
    "model.width": 16,
    "model.num_layers": 1,
    "model.num_heads": 2,
    "model.kv_heads": 2,
    "model.full_kv_heads": 2,
    "model.full_head_dim": 8,
    "model.mlp_width": 16,
}
TINY_RUN = TINY_MODEL | {
    "model.num_experts": 4,
    "model.expert_width": 8,
    "mesh.data": 1,
    "optimizer.name": "adamw",
    "sampler.max_steps": 3,
    "train.steps": 6,
    "train.batch_size": 4,
    "train.average_decay": 0.5,
    "train.log_every": 1,
    "train.eval_every": 3,
    "train.eval_examples": 6,
    "train.checkpoint_every": 3,
}


STAGE_TWO_CONFIG = """
import os

import diffusiongemma_jax as dg
from diffusiongemma_jax.configs import base, sdrl

@dg.register("reward", "digits")
def digits(prompt, reply, record):
    if record["prompt"] == os.environ.get("FAIL_ON"):
        raise KeyError("oh no")
    return sum(map(ord, reply)) % 3

def get_config():
    config = sdrl.get_config()
    config.rl, config.speed = base.get_config().rl, base.get_config().speed
    config.reward.weights.digits = 1.0
    config.mesh.data = 1
    config.data.task = "sudoku4"
    config.sampler.max_steps = config.rollout.sampler.max_steps = 3
    config.rollout.update(group_size=2, updates=2, save_every=1)
    config.rollout.sampler.update(temperature_start=3.0, temperature_end=3.0, entropy_bound=100.0)
    config.optimizer.learning_rate = 0.01
    config.train.update(steps=4, batch_size=2, log_every=1, checkpoint_every=2, eval_examples=2)
    return config
"""
RL = {"rl.kl_weight": 0.1, "rl.canvas_weight": 1, "rl.forward_penalty": 0.01, "train.average_decay": 0.5}


def tiny_train_flags(workdir, changes=None):
    return ["train", "--config=sudoku4", f"--workdir={workdir}", *config_flags(TINY_RUN | (changes or {}))]


def tuning_flags(workdir, init, changes=None):
    """Four large steps on two replies. The data is written beside `workdir`."""
    data = workdir.parent / "replies.csv"
    data.write_text("prompt,response\nHi,Hello you\nBye,So long\n")
    keys = {"init": init, "data.path": data, "mesh.data": 1, "optimizer.learning_rate": 0.02, "train.steps": 4}
    keys |= {"train.batch_size": 2, "train.checkpoint_every": 2, "train.log_every": 1, "sft.self_conditioning_rate": 1}
    return ["train", "--config=sft", f"--workdir={workdir}", *config_flags(keys | (changes or {}))]


def metrics_of(workdir, timed=False):
    """By default without the speeds, which leaves what must be the same at every launch."""
    lines = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if timed or key not in TIMED} for line in lines]


def rows_of(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines(keepends=True)))


def snapshot(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def to_rounding(replies):
    """`sample --json`'s lines, to compare with those of another mesh, whose scores round differently."""
    scores = ("log_probs", "confidence")
    return [reply | {key: pytest.approx(reply[key], abs=1e-4) for key in scores} for reply in replies]
