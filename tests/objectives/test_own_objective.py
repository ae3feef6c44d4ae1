"""A user's objective gets what the built-in ones have: resuming, identity, a mesh, LoRA, `plan` and `sweep`."""

import csv
import dataclasses
import json
import math
import re
import runpy
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import diffusiongemma_jax as dg
from diffusiongemma_jax.checkpoints.orbax_store import saved_steps
from diffusiongemma_jax.objectives import Objective, RecoverableError, TrainingData
from diffusiongemma_jax.profiling.hardware import Hardware
from tests.support import TINY_MODEL, assert_trees_close, config_flags, metrics_of

EXAMPLES = Path(__file__).parents[2] / "examples"
DPO = EXAMPLES / "own_objective.py"
GRPO = Path(__file__).with_name("elbo_grpo.py")
SHORT = {"mesh.data": 1, "train.steps": 4, "train.batch_size": 4, "train.log_every": 1, "train.checkpoint_every": 2}
SHORT |= {"train.eval_examples": 0, "optimizer.learning_rate": 0.01, "data.task": "sudoku4"}
ROLLOUTS = {"reward.weights.low_bytes": 1, "rollout.group_size": 2, "rollout.updates": 2, "train.batch_size": 2}
ROLLOUTS |= {"rollout.sampler.max_steps": 3, "rollout.sampler.temperature_start": 1}


@pytest.fixture
def flags(tiny_run):
    dg.register("reward", "low_bytes")(lambda prompt, reply, record: sum(c < "@" for c in reply) / 17)

    def make(objective, changes=None, plugin=None):
        keys = SHORT | {"init": tiny_run, "objective": objective} | (ROLLOUTS if objective == "elbo_grpo" else {})
        plugin = plugin or (GRPO if objective == "elbo_grpo" else DPO)
        return ["--config=sdrl", f"--plugin={plugin}", *config_flags(keys | (changes or {}))]

    return make


def weights(src):
    return jax.device_get(dg.load(src).params)


def resumed(cli, flags, run, copy, changes=()):
    shutil.copytree(run, copy)
    shutil.rmtree(copy / "checkpoints" / "4")
    cli.json("train", f"--workdir={copy}", *flags, *changes)
    return copy


@pytest.mark.slow
def test_dpo_starts_at_its_reference_resumes_bitwise_and_is_known_by_its_source(cli, flags, tmp_path):
    run = tmp_path / "run"
    cli.json("train", f"--workdir={run}", *flags("dpo"))
    first, *_, last = metrics_of(run)
    assert first["dpo_loss"] == pytest.approx(math.log(2), abs=1e-4) != last["dpo_loss"]
    assert first["tokens"] == 2 * 4 * 17
    again = resumed(cli, flags("dpo"), run, tmp_path / "again")
    assert metrics_of(again) == metrics_of(run)
    assert_trees_close(weights(again), weights(run), 0)

    cli.refuses("train", f"--workdir={run}", *flags("dpo", {"objective_args.beta": 1}), saying="objective_args.beta")
    edited = tmp_path / "edited.py"
    edited.write_text(DPO.read_text().replace("margin > 0", "margin > 1"))
    cli.refuses("train", f"--workdir={run}", *flags("dpo", plugin=edited), saying="the objective 'dpo' has changed")


@pytest.mark.extended
def test_a_mesh_and_accumulation_do_not_change_dpos_updates(cli, flags, tmp_path):
    cli.json("train", f"--workdir={tmp_path / 'one'}", *flags("dpo"))
    sharded = {"mesh.fsdp": 2, "mesh.tensor": 2, "train.microbatches": 2}
    cli.json("train", f"--workdir={tmp_path / 'four'}", *flags("dpo", sharded))
    for one, four in zip(metrics_of(tmp_path / "one"), metrics_of(tmp_path / "four"), strict=True):
        for key in ("loss", "dpo_loss", "grad_norm"):
            assert four[key] == pytest.approx(one[key], rel=5e-3)


@pytest.mark.extended
def test_dpo_with_lora_on_a_file_of_preferences(cli, flags, tmp_path):
    rows = [{"prompt": f"{number}", "chosen": "yes", "rejected": "no"} for number in range(40)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    source = DPO.read_text().replace('prompt.record["response"]', 'prompt.record["chosen"]')
    source = source.replace(
        "with_a_mistake(solution, step.rng) for solution in chosen", 'p.record["rejected"] for p in prompts'
    )
    (tmp_path / "mine.py").write_text(source)
    keys = {"lora.rank": 2, "data.task": "", "data.path": tmp_path / "a.jsonl", "train.steps": 30}
    keys |= {"train.eval_examples": 2, "train.eval_every": 0, "sampler.max_steps": 3, "objective_args.nll_weight": 0}
    code, out, err = cli("train", f"--workdir={tmp_path / 'run'}", *flags("dpo", keys, tmp_path / "mine.py"))
    assert code == 0 and "At the end: held-out replies in" in out, err
    losses = [row["dpo_loss"] for row in metrics_of(tmp_path / "run")]
    assert losses[0] == pytest.approx(math.log(2), abs=1e-4) and np.mean(losses[-5:]) < 0.6


@pytest.mark.extended
@pytest.mark.parametrize(("objective", "programs"), [("dpo", []), ("elbo_grpo", ["prefill", "rollouts"])])
def test_plan_needs_nothing_more_of_an_objective(cli, flags, monkeypatch, objective, programs):
    monkeypatch.setattr(Hardware, "devices", lambda self: jax.devices()[: self.count])
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")  # so that the command's own setting is undone
    (plan,) = cli.json("plan", "--hardware=h100:1", *flags(objective, {"data.max_prompt_tokens": 18}))
    assert plan["fits"] and list(plan["programs"]) == [*programs, "update"] and plan["temp_bytes"] > 0
    assert plan["parts"]["reference"] == plan["parts"]["trained weights"] and plan["flops_per_step"] is None


@pytest.mark.extended
def test_grpo_on_the_elbo_scores_old_and_new_on_the_same_noise_and_resumes_bitwise(cli, flags, tmp_path):
    cli.json("train", f"--workdir={tmp_path / 'still'}", *flags("elbo_grpo", {"optimizer.learning_rate": 0}))
    assert all(
        row["log_ratio"] < 1e-5 and row["kl"] < 1e-8 < row["grad_norm"] for row in metrics_of(tmp_path / "still")
    )
    run = tmp_path / "run"
    cli.json("train", f"--workdir={run}", *flags("elbo_grpo"))
    assert all(row["log_ratio"] > 1e-4 and "pass_at_k" in row for row in metrics_of(run))
    assert metrics_of(resumed(cli, flags("elbo_grpo"), run, tmp_path / "again")) == metrics_of(run)


@pytest.mark.extended
def test_rollouts_may_come_from_ar_mode_and_the_state_may_have_any_key(cli, flags, tmp_path):
    takes_keys = "self.state.update(window=1.0, replies=1.0, best=1.0)\n        groups = "  # the collapse monitor's
    (plugin := tmp_path / "mine.py").write_text(GRPO.read_text().replace("groups = ", takes_keys))
    keys = {"rollout.sampler.mode": "ar", "rollout.sampler.temperature": 1, "rollout.sampler.max_steps": 48}
    arguments = [flag for flag in flags("elbo_grpo", keys, plugin) if "temperature_start" not in flag]
    (last,) = cli.json("train", f"--workdir={tmp_path / 'run'}", *arguments)
    assert last["tokens_per_forward"] == 1 and last["grad_norm"] > 0


@pytest.mark.exhaustive
def test_grpo_on_the_elbo_raises_a_reward_on_a_mesh(cli, flags, tmp_path):
    keys = {"train.steps": 40, "train.batch_size": 4, "rollout.group_size": 8, "train.checkpoint_every": 0}
    cli.json("train", f"--workdir={tmp_path}", *flags("elbo_grpo", keys | {"mesh.fsdp": 2, "objective_args.draws": 1}))
    curve = [row["reward"] for row in metrics_of(tmp_path)]
    assert np.mean(curve[-5:]) > np.mean(curve[:5]) + 0.2


@pytest.mark.exhaustive
def test_the_example_runs_as_a_study(cli, tmp_path):
    keys = TINY_MODEL | {"mesh.data": 1, "optimizer.name": "adamw", "train.steps": 3, "train.batch_size": 4}
    keys |= {"train.eval_examples": 4, "eval.limit": 4}
    cli.json("sweep", f"--config={DPO}", f"--workdir={tmp_path}", *config_flags(keys))
    with (tmp_path / "results.csv").open() as file:
        assert [(row["name"], row["n"]) for row in csv.DictReader(file)] == [
            ("base", "4"),
            ("more SFT", "4"),
            ("DPO", "4"),
        ]
    assert len(DPO.read_text().splitlines()) <= 100


@pytest.mark.extended
def test_the_example_of_a_loop_learns_and_exports(tiny_run, tmp_path, capsys):
    runpy.run_path(str(EXAMPLES / "own_loop.py"))["main"](tiny_run, tmp_path / "exported", 40)
    early, late, solved = capsys.readouterr().out.splitlines()
    assert float(late.split()[-1]) < float(early.split()[-1]) and solved.startswith("solved")
    before, after = (dg.load(src, dtype="float32").encoder_logits([5, 6]) for src in (tiny_run, tmp_path / "exported"))
    assert np.abs(before - after).max() > 0.1


@pytest.mark.extended
def test_the_code_in_the_docs_runs(cli, flags, stage_two_flags, tmp_path):
    page = (EXAMPLES.parent / "docs" / "own-objective.md").read_text(encoding="utf-8")
    grpo, *others = (block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "@dg.register" in block)
    assert GRPO.read_text().endswith(grpo)
    plugin = tmp_path / "page.py"
    plugin.write_text("\n".join([grpo, *others]))
    (last,) = cli.json("train", f"--workdir={tmp_path / 'fixed'}", *flags("fixed_noise", {"train.steps": 8}, plugin))
    assert last["loss"] < metrics_of(tmp_path / "fixed")[0]["loss"]
    keys = {"rl.advantage": "median", "rl.policy_loss": "unclipped", "train.eval_examples": 0, "objective": "rl"}
    (last,) = cli.json(*stage_two_flags(tmp_path / "rl", keys), f"--plugin={plugin}")
    assert last["clipped_share"] == 0 < last["ratio_deviation"]
    fingerprints = json.loads((tmp_path / "rl" / "config.json").read_text())["fingerprints"]
    assert {"the advantage 'median'", "the policy_loss 'unclipped'"} <= fingerprints.keys()


class Numbers(TrainingData):
    heldout = (0,)

    def stream(self, skip):
        while True:
            yield np.arange(skip, skip + 4, dtype=np.float32)
            skip += 4


@dataclasses.dataclass
class Counting(Objective):
    """It has no use for the model, so it compiles at once."""

    fail_at: int = 0
    mistake: str = ""

    uses_reference = True

    def make_data(self):
        return Numbers(self.context)

    def batches(self, items, step):
        if step.number == self.fail_at:
            raise RecoverableError("The judge is down.")
        self.state["sum"] = step.metrics["sum"] = self.state.get("sum", 0) + float(items.sum())
        self.state["extra"] = items if self.mistake == "state" else None
        return {"count": [items, items], "scalar": [{"items": 1.0}]}.get(self.mistake, [items])

    def loss(self, params, model, batch, totals, key, reference):
        drift = jnp.sum((params["final_norm"] - reference["final_norm"]) ** 2)
        loss = batch.mean() * params["final_norm"].mean()
        mistakes = {"pair": loss, "rows": (batch * loss, {})}
        return mistakes.get(self.mistake, (loss, {"mean": batch.mean(), "drift": drift}))

    def evaluate(self, lm):
        return {"norm": lm.params["final_norm"].mean()}


def counting(workdir, changes=None):
    dg.register("objective", "counting")(Counting)
    keys = TINY_MODEL | SHORT | {"objective": "counting", "noise.times": "uniform", "train.microbatches": 2}
    return ["train", "--config=sft", f"--workdir={workdir}", *config_flags(keys | (changes or {}))]


def test_state_and_a_reference_from_scratch_survive_resuming_and_microbatches_are_averaged(cli, tmp_path):
    run = tmp_path / "run"
    cli.json(*counting(run))
    _, *rows = metrics_of(run)
    assert [(row["mean"], row["sum"]) for row in rows] == [(1.5, 6), (5.5, 28), (9.5, 66), (13.5, 120)]
    assert rows[0]["drift"] == 0 < rows[1]["drift"] and rows[-1]["heldout/norm"] < 1
    unbroken = metrics_of(run)
    shutil.rmtree(run / "checkpoints" / "4")
    cli.json(*counting(run))
    assert metrics_of(run) == unbroken


def test_a_recoverable_error_saves_the_last_step(cli, tmp_path):
    cli.refuses(*counting(tmp_path, {"objective_args.fail_at": 4}), saying="The judge is down.")
    assert saved_steps(tmp_path) == [2, 3]


@pytest.mark.parametrize(
    ("changes", "saying"),
    [
        ({"objective": "countin"}, "Did you mean 'counting'"),
        ({"objective_args.fail_a": 1}, "objective_args.fail_at"),
        ({"sft.encoder_weight": 2}, "does not apply with objective=counting"),
        ({"objective": "sft", "objective_args.beta": 1}, "objective_args.beta"),
        ({"objective_args.mistake": "count"}, "gave 2 batches"),
        ({"objective_args.mistake": "scalar"}, "batch['items'] has the shape ()"),
        ({"objective_args.mistake": "pair"}, "a dictionary of metrics"),
        ({"objective_args.mistake": "rows"}, "Take a mean"),
        ({"objective_args.mistake": "state"}, "only JSON values"),
    ],
    ids=str,
)
def test_an_objectives_mistake_is_named(cli, tmp_path, changes, saying):
    cli.refuses(*counting(tmp_path, changes), saying=saying)


def test_an_objective_needs_a_loss_and_cannot_be_frozen(cli, tmp_path):
    dg.register("objective", "empty")(dataclasses.make_dataclass("Empty", [], bases=(Objective,)))
    cli.refuses(*counting(tmp_path, {"objective": "empty"}), saying="define loss")
    frozen = dataclasses.make_dataclass("Frozen", [], bases=(Objective,), namespace={"loss": print}, frozen=True)
    dg.register("objective", "frozen")(frozen)
    cli.refuses(*counting(tmp_path, {"objective": "frozen"}), saying="plain @dataclass")
