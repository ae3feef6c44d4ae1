"""Losses, updates and samples on 4 and 8 devices against one device's, and where the arrays lie."""

import dataclasses
import functools
import math
import types

import jax
import optax
import pytest

from diffusiongemma_jax import UsageError, sampling
from diffusiongemma_jax.checkpoints.hub.config import model_config
from diffusiongemma_jax.checkpoints.hub.released import CONFIG_26B
from diffusiongemma_jax.core.settings import LoraSettings
from diffusiongemma_jax.data.batches import Example, Layout, collate
from diffusiongemma_jax.model import Transformer, abstract_params
from diffusiongemma_jax.objectives import Sft
from diffusiongemma_jax.parallel.mesh import Backend, Dimension, dividing_meshes
from diffusiongemma_jax.training.step import Trainer
from diffusiongemma_jax.training.tuning import Tuning
from tests.support import MOE, assert_trees_close, backend, exhaustive, random_lm, random_params, random_tokens

# The vocabulary is large enough for the head to shard it four ways, and the KV heads are too few.
SIZES = {"vocab_size": 2048, "width": 24, "mlp_width": 28, "expert_width": 12, "num_layers": 1, "layer_types": ()}
MODELS = {name: dataclasses.replace(MOE, **SIZES, num_experts=count) for name, count in {"moe": 8, "dense": 0}.items()}
ROWS = [[Example(random_tokens(1 + row, row), random_tokens(14 - row, row + 9))] for row in range(8)]
BATCH = collate(ROWS, Layout(8, 2, MOE.canvas_length, 1))


@functools.cache
def outcome(name, remat=False, **axes):
    lm = random_lm(MODELS[name], **axes)
    trainer = Trainer(lm.model.clone(remat=remat), Sft(), optax.sgd(0.1, momentum=0.9))
    state, losses = trainer.init(random_params(lm.model)), []
    for step in (1, 2):
        state, metrics = trainer.update(state, {}, None, BATCH, Sft().totals(BATCH), 0, step, None)
        losses.append(metrics["loss"])
    replies = lm.generate([row[0].prompt for row in ROWS], max_new_tokens=10, max_steps=2, entropy_bound=20.0)
    return jax.device_get((losses, state)), replies


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "axes"),
    [
        *(exhaustive("moe", {axis: 4}) for axis in ("data", "fsdp", "tensor", "expert")),
        ("moe", {"fsdp": 2, "tensor": 2, "expert": 2, "remat": True}),
        exhaustive("moe", {"data": 2, "fsdp": 2, "expert": 2}),
        *(
            exhaustive("dense", axes)
            for axes in ({"data": 8}, {"fsdp": 8}, {"tensor": 4}, {"data": 2, "fsdp": 2, "tensor": 2})
        ),
    ],
    ids=str,
)
def test_a_mesh_changes_no_loss_update_or_sample(name, axes):
    (trained, replies), (expected, expected_replies) = outcome(name, **axes), outcome(name)
    assert_trees_close(trained, expected, 2e-4)
    assert replies == expected_replies


@pytest.mark.extended
@pytest.mark.parametrize("rank", [0, 16])
def test_no_large_array_of_the_released_model_is_replicated_by_accident(rank):
    config = dataclasses.replace(model_config(CONFIG_26B), num_layers=2, layer_types=())
    model = Transformer(config, backend(fsdp=2, tensor=2, expert=2))
    trainer = Trainer(model, Sft(), optax.adamw(1.0), average_decay=0.9, tuning=Tuning(LoraSettings(rank)))
    arrays = [one for one in jax.tree.leaves((trainer.abstract_state, trainer.abstract_frozen)) if one.size > 2**22]
    assert len(arrays) > 20
    for array in arrays:
        # Only experts lie along the expert axis, and an adapter is whole along its rank.
        assert array.size // math.prod(array.sharding.shard_shape(array.shape)) == (
            8 if array.ndim == 3 and rank not in array.shape else 4
        )

    state = sampling.init(model, sampling.Requests.of([[2]] * 2, 8))
    for array in (array for layer in state.cache for array in (layer.keys, layer.values)):
        assert array.addressable_shards[0].data.size == array.size // 4


def test_a_refused_mesh_comes_with_one_that_divides_everything():
    """Three would divide the MLP's width here, but not the vocabulary. A dense model has no use for mesh.expert."""
    config = dataclasses.replace(MODELS["dense"], mlp_width=18)
    with pytest.raises(UsageError, match=r"would fit: mesh.data=2 × mesh.tensor=2\."):
        abstract_params(Transformer(config, backend(tensor=4)))
    meshes = dividing_meshes(6, [Dimension("batch", 3, ""), Dimension("width", 4, ""), Dimension("hidden", 2, "")])
    assert list(meshes) == [{"data": 3, "fsdp": 1, "tensor": 2, "expert": 1}]


@pytest.mark.parametrize(
    ("platform", "capability", "hopper"), [("gpu", "9.0", True), ("gpu", "8.9", False), ("tpu", "", False)]
)
def test_a_model_built_by_hand_is_for_the_default_device(monkeypatch, platform, capability, hopper):
    cpu = jax.devices()[0]
    monkeypatch.setattr(
        jax, "devices", lambda: [types.SimpleNamespace(platform=platform, compute_capability=capability)]
    )
    assert Transformer(MOE).backend == Backend(platform, None, hopper)
    with jax.default_device(cpu):
        assert Transformer(MOE).backend == Backend("cpu")
