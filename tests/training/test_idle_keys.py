"""A key that has no effect under the other settings is refused, unless a built-in config gave it."""

import pytest

import diffusiongemma_jax as dg
from diffusiongemma_jax.core.config import apply_changes, to_settings
from diffusiongemma_jax.training.experiment import build_experiment
from diffusiongemma_jax.training.idle_keys import refuse_idle_keys
from diffusiongemma_jax.training.start import model_for

ALL_SLIDING = {"model.num_layers": 1, "model.layer_types": ["sliding"]}


def settings_of(name, keys):
    config = dg.load_config(name)
    apply_changes(config, list(keys.items()))
    return to_settings(config)


def refuse(settings):
    refuse_idle_keys(settings, model_for(settings.model, None))


@pytest.mark.parametrize(
    ("key", "value", "idle_with", "effective_with"),
    [
        ("optimizer.final_fraction", 0.5, {"optimizer.schedule": "constant"}, {}),
        ("mesh.expert", 2, {}, {"model.num_experts": 4}),
        ("model.expert_width", 24, {}, {"model.num_experts": 4}),
        ("model.experts_per_token", 1, {}, {"model.num_experts": 4}),
        ("model.window", 9, {"model.num_layers": 1}, {}),
        ("model.rope_theta", 50, {"model.num_layers": 1}, {}),
        ("model.rope_theta", 50, {"model.rope_fraction": 0}, {}),
        ("model.full_head_dim", 10, ALL_SLIDING, {}),
        ("model.full_rope_scaling.factor", 2, ALL_SLIDING, {}),
        ("model.rope_scaling.kind", "yarn", {}, {"model.rope_scaling.factor": 2}),
        (
            "model.full_rope_scaling.fast_turns",
            8,
            {"model.full_rope_scaling.factor": 2},
            {"model.full_rope_scaling.factor": 2, "model.full_rope_scaling.kind": "llama3"},
        ),
    ],
)
def test_an_idle_key_is_refused_in_a_new_run(key, value, idle_with, effective_with):
    idle = settings_of("sft", idle_with | {key: value})
    with pytest.raises(dg.UsageError, match=f"{key} does not apply"):
        refuse(idle)
    refuse(settings_of("sft", effective_with | {key: value}))


def test_a_run_that_resumes_keeps_its_idle_keys():
    settings = settings_of("sudoku4", {"model.expert_width": 24, "mesh.data": 1, "train.eval_examples": 0})
    with pytest.raises(dg.UsageError, match="does not apply"):
        build_experiment(settings)
    build_experiment(settings, resuming=True)


@pytest.mark.parametrize(
    "keys",
    [
        {"optimizer.schedule": "constant"},
        {"model.num_layers": 1},
        {"train.eval_examples": 0},
        {"model.num_experts": 0, "model.expert_width": 24},
        {"reward.threshold": 0},
    ],
    ids=str,
)
def test_switching_a_part_off_leaves_the_configs_keys_for_it_alone(keys):
    build_experiment(settings_of("sudoku6", {"mesh.data": 1, "train.eval_examples": 1} | keys))
