import dataclasses

import jax
import numpy as np
import pytest

from diffusiongemma_jax.core.settings import LoraSettings, OptimizerSettings
from diffusiongemma_jax.data.batches import Example, Layout, collate
from diffusiongemma_jax.model import Block, ModelConfig, Transformer
from diffusiongemma_jax.model.stacking import Stacking
from diffusiongemma_jax.objectives import Sft
from diffusiongemma_jax.training import stepper
from diffusiongemma_jax.training.optimizers import build_optimizer, learning_rate
from diffusiongemma_jax.training.step import Numbers, Trainer
from diffusiongemma_jax.training.tuning import Tuning
from tests.support import DENSE, MOE, assert_trees_close, backend, random_params, random_tokens

BATCH = collate([[Example(random_tokens(5, 1), random_tokens(6, 2))]], Layout(5, 1, DENSE.canvas_length, 1))
OBJECTIVE = Sft(self_conditioning_rate=0)


def with_types(config, letters):
    types = tuple({"s": "sliding", "f": "full"}[letter] for letter in letters)
    return dataclasses.replace(config, num_layers=len(types), layer_types=types)


def trainer_for(config, rate, **optimizer):
    settings = OptimizerSettings(learning_rate=rate, **optimizer)
    schedule = learning_rate(settings, 3)
    model = Transformer(config, backend())
    return Trainer(model, OBJECTIVE, build_optimizer(settings, schedule), average_decay=0.5), schedule


@pytest.mark.parametrize(
    ("letters", "expected"), [("ffff", (1, 4)), ("ssfssfssf", (3, 3)), ("sfsfsff", (2, 3)), ("sssf", (1, 3))]
)
def test_the_group_leaves_the_fewest_layers_to_compile(letters, expected):
    assert Stacking.of(with_types(ModelConfig(), letters)) == expected


# The last two layers share the keys and values of a stacked layer and of one after the stacks.
SHARING = dataclasses.replace(with_types(DENSE, "sfsfssf"), per_layer_width=3, kv_shared_layers=2, double_wide_mlp=True)


@pytest.mark.parametrize("config", [with_types(MOE, "sfsff"), pytest.param(SHARING, marks=pytest.mark.extended)])
def test_stacked_weights_compute_what_the_stored_ones_do(config):
    config = dataclasses.replace(config, shifted=True, decoder_rank=2)
    model, stacking = Transformer(config), Stacking.of(config)
    params = random_params(model)
    tokens = np.array([random_tokens(8)])

    @jax.jit
    def both_passes(params):
        cache = model.forward(params, Block.encoder(tokens)).kv
        places = 8 + np.arange(8)[None]
        output = model.forward(params, Block.with_canvases(tokens, places, places * 0 + 10, places >= 10), cache)
        return output.hidden, output.experts

    assert_trees_close(both_passes(stacking.stack(params)), both_passes(params))
    assert_trees_close(stacking.unstack(stacking.stack(params)), params, 0)


@pytest.mark.extended
def test_a_run_that_changes_from_the_scan_ends_as_an_unrolled_one(monkeypatch, caplog):
    for name, value in {"FIRST_UPDATES": 2, "LONG_RUN": 3, "_LEAST_LAYERS_SAVED": 1}.items():
        monkeypatch.setattr(stepper, name, value)
    # A large eps, since Adam would otherwise magnify the rounding of tiny gradients.
    trainer, rate = trainer_for(with_types(DENSE, "ff"), 0.05, weight_decay=0.5, args={"eps": 1e-2})
    totals = OBJECTIVE.totals(BATCH)
    expected = trainer.init(random_params(trainer.model))
    steps = stepper.Stepper(trainer, rate, trainer.init(random_params(trainer.model)), {}, None)
    with caplog.at_level("INFO", "diffusiongemma_jax"):
        for number in (1, 2, 3):
            expected, metrics = trainer.update(expected, {}, None, BATCH, totals, 0, number, Numbers(rate))
            assert_trees_close(steps.update(BATCH, totals, 0, number), metrics)
            assert_trees_close(steps.state, expected)
    assert caplog.text.count("Compiling") == 2


def lowered_step(config, rate):
    trainer, schedule = trainer_for(config, rate)
    trainer = dataclasses.replace(trainer, tuning=Tuning(LoraSettings(2)), scan=True)
    arguments = (
        trainer.abstract_state,
        trainer.abstract_frozen,
        None,
        BATCH,
        OBJECTIVE.totals(BATCH),
        0,
        1,
        Numbers(schedule),
    )
    return trainer.update.lower(*arguments).as_text()


def test_the_program_depends_on_neither_the_rate_nor_the_depth():
    shallow = lowered_step(with_types(DENSE, "f" * 8), 1e-3)
    assert lowered_step(with_types(DENSE, "f" * 8), 7e-3) == shallow
    assert lowered_step(with_types(DENSE, "f" * 16), 1e-3).count("\n") == shallow.count("\n")


@pytest.mark.parametrize(("depth", "name", "expected"), [(8, "adamw", True), (4, "adamw", False), (8, "muon", False)])
def test_only_a_deep_model_under_adamw_is_scanned(depth, name, expected):
    assert stepper.can_scan(trainer_for(with_types(DENSE, "f" * depth), 1e-3, name=name)[0]) == expected
