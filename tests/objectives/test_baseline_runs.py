"""The published objectives as runs: what they train, what they say, and how they resume."""

import shutil

import jax
import pytest

import diffusiongemma_jax as dg
from diffusiongemma_jax.checkpoints import orbax_store
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.model import abstract_params
from diffusiongemma_jax.training.experiment import rehearse
from tests.objectives.test_sdrl import saved_rollouts, settings_of, weights
from tests.support import assert_trees_close, exhaustive, metrics_of

SHORT = {"train.steps": 2, "train.eval_examples": 0, "train.checkpoint_every": 0}


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "changes", "saying"),
    [
        ("diffu_grpo", {"train.microbatches": 2}, "1 × diffu-GRPO + 0.04 × KL to the reference + 1 × the encoder's"),
        exhaustive("espo", {"mesh.fsdp": 2}, "1 × ESPO"),
        exhaustive("spg", {"lora.rank": 2}, "1 × SPG"),
        exhaustive("dparallel", {"rollout.teacher": "frozen"}, "2 × certainty forcing"),
        exhaustive("dcd", {"reward.weights.digits": 0}, "KL to the teacher at less noise"),
        exhaustive("orl", {}, "100 × entropy contraction"),
    ],
)
def test_each_trains_from_the_sdrl_config_and_names_its_terms(cli, stage_two_flags, tmp_path, name, changes, saying):
    code, _, err = cli(*stage_two_flags(tmp_path, SHORT | {"objective": name} | changes))
    assert code == 0 and saying in err, err
    assert any(row["grad_norm"] > 0 for row in metrics_of(tmp_path))


@pytest.mark.parametrize(
    ("name", "canvas_weight", "start"),
    [("rl", 0.5, 0.3), ("distill", 0, 0.3), ("orl", 0, 0.5), ("ar_grpo", 0, 0.5)],
)
def test_an_objective_takes_only_its_own_weights_from_the_sdrl_config(tiny_run, name, canvas_weight, start):
    keys = {"init": tiny_run, "objective": name, "data.task": "sudoku4", "reward.weights.sudoku": 1, "mesh.data": 1}
    settings, _ = rehearse(settings_of("sdrl", keys))
    assert (settings.rl.canvas_weight, settings.speed.start) == (canvas_weight, start)
    if not canvas_weight:
        with pytest.raises(UsageError, match=r"rl\.canvas_weight does not apply"):
            rehearse(settings_of("sdrl", keys | {"rl.canvas_weight": 0.25}))


@pytest.mark.extended
@pytest.mark.parametrize("changes", [{}, exhaustive({"lora.rank": 2, "lora.alpha": 7})], ids=str)
def test_each_round_has_the_last_ones_student_as_its_teacher_and_resumes(cli, stage_two_flags, tmp_path, changes):
    keys = {"objective": "sdtt", "objective_args.rounds": 2, "train.steps": 6, "train.eval_examples": 0}
    keys |= {"reward.weights.digits": 0, "train.checkpoint_every": 1, "train.keep_last": 6} | changes
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    cli.json(*stage_two_flags(whole, keys))
    assert [row["round"] for row in metrics_of(whole)] == [1, 1, 1, 2, 2, 2]
    if not changes:
        teacher = orbax_store.read_item(whole, 5, "reference", abstract_params(dg.load(whole).model))
        assert_trees_close(jax.device_get(teacher), weights(f"{whole}@3"), 0)

    shutil.copytree(whole, resumed)
    for step in (5, 6):
        shutil.rmtree(resumed / "checkpoints" / str(step))
    cli.json(*stage_two_flags(resumed, keys))
    assert metrics_of(resumed) == metrics_of(whole) and saved_rollouts(resumed, 6) == saved_rollouts(whole, 6)

    if not changes:  # A longer run keeps the rounds' length.
        cli.json(*stage_two_flags(resumed, keys | {"train.steps": 10}))
        assert [row["round"] for row in metrics_of(resumed)] == [1, 1, 1, 2, 2, 2, 3, 3, 3, 4]
        teacher = orbax_store.read_item(resumed, 10, "reference", abstract_params(dg.load(whole).model))
        assert_trees_close(jax.device_get(teacher), weights(f"{resumed}@9"), 0)


@pytest.mark.parametrize(
    ("changes", "saying"),
    [
        ({"objective": "spg", "rollout.group_size": 1}, "at least 2"),
        ({"objective": "espo", "rl.kl_weight": 0.3}, "rl.kl_weight does not apply with objective=espo"),
        ({"objective": "espo", "objective_args.klweight": 1}, "kl_weight"),
        ({"objective": "ar_grpo", "rollout.sampler.mode": "diffusion"}, "temperature does not apply"),
        ({"objective": "sdtt", "rollout.teacher": "frozen"}, "rollout.teacher does not apply"),
        ({"objective": "orl", "reward.weights.digits": 0}, "needs a reward"),
    ],
    ids=str,
)
def test_mistakes_are_refused(cli, stage_two_flags, tmp_path, changes, saying):
    cli.refuses(*stage_two_flags(tmp_path / "run", changes), saying=saying)
