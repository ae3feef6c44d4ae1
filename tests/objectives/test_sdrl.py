"""RL and distillation from the command line: what it learns from, what it reports, and what it refuses."""

import json
import logging
import shutil

import jax
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from scipy.special import rel_entr, softmax

import diffusiongemma_jax as dg
from diffusiongemma_jax import Output, rewards
from diffusiongemma_jax.checkpoints.orbax_store import saved_steps
from diffusiongemma_jax.core.config import apply_overrides, to_settings
from diffusiongemma_jax.objectives import Groups, TrainStep
from diffusiongemma_jax.objectives.rl.collapse import CollapseMonitor
from diffusiongemma_jax.objectives.rl.groups import group_metrics, pass_metrics
from diffusiongemma_jax.objectives.rl.rewards import reward_metrics
from diffusiongemma_jax.rewards.scorer import Scores
from diffusiongemma_jax.tasks import Problem, Sudoku
from diffusiongemma_jax.tasks.task import heldout_problems
from diffusiongemma_jax.training.experiment import build_experiment
from diffusiongemma_jax.training.start import dataset_builder, open_init
from tests.support import RL, STAGE_TWO_CONFIG, assert_trees_close, config_flags, metrics_of, snapshot, tuning_flags
from tests.tiny_checkpoints import GEMMA4_CONFIG, MOE_CONFIG, published_template, write_model


@pytest.fixture
def flags(stage_two_flags):
    return stage_two_flags


@pytest.fixture
def trained(stage_two_run):
    return stage_two_run


def weights(src):
    return jax.device_get(dg.load(src, averaged=False).params)


def saved_rollouts(workdir, step):
    return [json.loads(line) for line in (workdir / "rollouts" / f"{step}.jsonl").read_text().splitlines()]


def settings_of(name, keys):
    config = dg.load_config(name)
    apply_overrides(config, [(key, str(value)) for key, value in keys.items()])
    return to_settings(config)


@pytest.mark.slow
def test_a_run_reports_what_its_saved_rollouts_show(trained):
    for row in metrics_of(trained)[1:]:
        replies = saved_rollouts(trained, row["step"])
        rewards = np.reshape([reply["reward"] for reply in replies], (2, 2))
        assert rewards.ravel().tolist() == [sum(map(ord, reply["text"])) % 3 for reply in replies]
        passed = rewards == max(1, rewards.max())
        assert [reply["passed"] for reply in replies] == passed.ravel().tolist()
        assert (row["reward"], row["pass_at_k"]) == (rewards.mean(), passed.any(1).mean())
        assert row["no_signal_share"] == np.mean(rewards[:, 0] == rewards[:, 1])
        assert row["tokens_per_forward"] == sum(len(r["tokens"]) for r in replies) / sum(r["forwards"] for r in replies)
        assert (
            row["encoder_loss"] > 0
            and row["entropy"] > 0
            and row["kl"] > 0
            and {"loop_rate", "effective_steps", "mean_tokens"} <= row.keys()
        )
    assert [row["pressure"] for row in metrics_of(trained)] == pytest.approx([0, 0, 0, 5 / 6, 1])
    assert {"heldout/reward", "heldout/accuracy"} <= row.keys() and "heldout/loss" not in row
    assert b"replies/text_summary" in next((trained / "tensorboard").iterdir()).read_bytes()


@pytest.mark.extended
def test_a_failing_reward_stops_the_run_with_its_example_and_loses_nothing(cli, flags, trained, tmp_path, monkeypatch):
    prompt = saved_rollouts(trained, 4)[2]["prompt"]
    monkeypatch.setenv("FAIL_ON", prompt)
    cli.refuses(*flags(run := tmp_path / "run"), saying=f"line 10: 'oh no'. The prompt was '{prompt}'")
    assert saved_steps(run) == [2, 3]
    (last,) = cli.json(*flags(shutil.copytree(run, tmp_path / "dropping"), RL | {"reward.on_error": "drop"}))
    assert last["dropped_groups"] == 1 and saved_rollouts(tmp_path / "dropping", 4)[2]["reward"] is None

    monkeypatch.delenv("FAIL_ON")
    cli.json(*flags(run, RL | {"reward.workers": 1}))
    assert metrics_of(run) == metrics_of(trained)
    assert_trees_close(weights(run), weights(trained), 0)


@pytest.mark.extended
def test_a_resumed_run_remembers_its_best(cli, flags, tmp_path, monkeypatch):
    score = [1.0]
    dg.register("reward", "fading")(lambda prompt, reply, record: score[0])
    monkeypatch.setattr("diffusiongemma_jax.objectives.rl.collapse._WINDOW_PROMPTS", 2)
    keys = RL | {"reward.weights.digits": 0, "reward.weights.fading": 1, "train.eval_examples": 0}
    cli.json(*flags(tmp_path, keys))
    shutil.rmtree(tmp_path / "checkpoints" / "4")
    score[0] = 0.5
    code, _, err = cli(*flags(tmp_path, keys), "--json")
    assert code == 0 and "step 3: the model may have collapsed: the share of replies that pass has fallen" in err


@pytest.mark.slow
def test_sdrl_never_sees_a_solution(cli, flags, trained, tmp_path, monkeypatch):
    """Without solutions the run is the same to the bit, and the built-in reward needs none either."""
    generate = Sudoku.generate
    monkeypatch.setattr(Sudoku, "generate", lambda self, rng: Problem(generate(self, rng).prompt, None))
    cli.json(*flags(tmp_path))
    assert metrics_of(tmp_path) == metrics_of(trained)
    assert_trees_close(weights(tmp_path), weights(trained), 0)
    assert rewards.sudoku("0234341221434321", "1234341221434321", {}) == 1


@pytest.mark.parametrize("name", ["sudoku6_rl", "sudoku6_distill", "sudoku6_sdrl"])
def test_the_sudoku_configs_read_new_hard_puzzles_and_ask_only_the_verifier(name, tiny_run):
    settings = settings_of(name, {"init": tiny_run, "train.eval_examples": 0, "mesh.data": 1})
    read = next(build_experiment(settings).objective.data.stream(0))
    assert settings.reward.weights == {"sudoku": 1} and f"sudoku6_{settings.objective}" == name
    assert all(len(prompt.tokens) == 38 and 18 <= prompt.text.count("0") <= 25 for prompt in read)


@pytest.mark.extended
def test_every_ratio_is_1_at_a_learning_rate_of_0(cli, flags, tmp_path):
    cli.json(*flags(tmp_path, RL | {"optimizer.learning_rate": 0, "train.steps": 2, "train.eval_examples": 0}))
    assert all(
        row["ratio_deviation"] < 1e-5 and abs(row["kl"]) < 1e-6 < row["grad_norm"] for row in metrics_of(tmp_path)
    )


@pytest.mark.exhaustive
def test_rl_alone_raises_a_reward_in_bfloat16_with_some_weights_frozen(cli, flags, tmp_path):
    dg.register("reward", "low_bytes")(lambda prompt, reply, record: sum(c < "@" for c in reply) / 17)
    keys = {"objective": "rl", "reward.weights.digits": 0, "reward.weights.low_bytes": 1, "train.eval_examples": 0}
    keys |= {"train.steps": 40, "train.batch_size": 8, "rollout.group_size": 8, "train.checkpoint_every": 0}
    keys |= {"rollout.sampler.temperature_start": 1, "rollout.sampler.temperature_end": 1}
    cli.json(*flags(tmp_path, keys | {"train.dtype": "bfloat16", "train.freeze": "router"}))
    curve = [row["reward"] for row in metrics_of(tmp_path)]
    assert np.mean(curve[-5:]) > np.mean(curve[:5]) + 0.3


@pytest.mark.slow
def test_a_failure_on_a_held_out_prompt_keeps_the_step(cli, flags, trained, tmp_path, monkeypatch):
    monkeypatch.setenv("FAIL_ON", heldout_problems(Sudoku(4, 4, 11), "validation", 1)[0].prompt)
    cli.refuses(*flags(tmp_path, RL | {"train.eval_every": 0}), saying="held-out problem 1: the reward")
    assert saved_steps(tmp_path) == [2, 4] and metrics_of(tmp_path)[-1].items() < metrics_of(trained)[-1].items()


@pytest.mark.exhaustive
def test_teachers(cli, flags, tmp_path):
    """Each starts as `init`. A frozen one then writes what a model that does not learn would."""
    keys = {"objective": "distill", "reward.weights.digits": 0, "train.eval_examples": 0, "train.average_decay": 0.5}
    runs = {name: {"rollout.teacher": name} for name in ("online", "averaged", "frozen")}
    texts = {}
    for name, changes in (runs | {"still": {"optimizer.learning_rate": 0}}).items():
        (last,) = cli.json(*flags(tmp_path / name, keys | changes))
        texts[name] = [[reply["tokens"] for reply in saved_rollouts(tmp_path / name, step)] for step in range(1, 5)]
        assert "reward" not in last and last["ahead_loss"] > 0 == last["best_loss"]
    assert len({str(first) for first, *_ in texts.values()}) == 1
    assert texts["frozen"] == texts["still"] and len({str(texts[name]) for name in runs}) == 3


@pytest.mark.exhaustive
def test_with_no_reward_and_lora_the_encoders_loss_holds_ar_mode_near_init(cli, flags, tiny_run, tmp_path):
    keys = {"objective": "distill", "reward.weights.digits": 0, "train.eval_examples": 0, "lora.rank": 2}
    keys |= {"rollout.measure_kl": False, "train.steps": 20, "train.checkpoint_every": 0}
    start = dg.load(tiny_run)
    text = [*start.tokenizer.prompt("0140432014020000"), *start.generate(["0140432014020000"])[0].tokens]
    drift = {}
    for weight in (0, 10):
        (last,) = cli.json(*flags(tmp_path / str(weight), keys | {"rollout.encoder_weight": weight}))
        assert "kl" not in last and ("encoder_loss" in last) == bool(weight)
        before, after = (softmax(lm.encoder_logits(text), -1) for lm in (start, dg.load(tmp_path / str(weight))))
        drift[weight] = rel_entr(before, after)[17:].sum(-1).mean()
    assert drift[10] < drift[0] / 4


@pytest.mark.extended
def test_a_batch_with_no_signal_moves_nothing(cli, flags, tiny_run, tmp_path):
    keys = {"objective": "rl", "reward.weights.digits": 0, "reward.weights.sudoku": 1, "optimizer.weight_decay": 0.1}
    code, _, err = cli(*flags(tmp_path, keys | {"train.eval_examples": 0}), "--json")
    assert code == 0 and "warning: step 4: every reward is zero" in err
    assert_trees_close(weights(tmp_path), jax.device_get(dg.load(tiny_run).params), 0)


@pytest.mark.extended
def test_lora_on_a_lora_run_starts_at_no_kl_and_holds_no_second_copy(cli, tmp_path):
    base, first, second = write_model(tmp_path / "base", GEMMA4_CONFIG), tmp_path / "first", tmp_path / "second"
    cli.json(*tuning_flags(first, base, {"lora.rank": 2, "lora.alpha": 5}))
    dg.register("reward", "mixed")(lambda prompt, reply, record: sum(map(ord, reply)) % 3)
    keys = {"init": first, "data.path": tmp_path / "replies.csv", "reward.weights.mixed": 1, "rl.kl_weight": 0.1}
    keys |= {"lora.rank": 2, "rollout.sampler.max_steps": 2, "optimizer.learning_rate": 0.01, "mesh.data": 1}
    keys |= {"train.steps": 2, "train.batch_size": 2}
    cli.json("train", "--config=sdrl", f"--workdir={second}", *config_flags(keys))
    before, after = metrics_of(second)[-2:]
    assert abs(before["kl"]) < 1e-6 and after["kl"] > 1e-4
    assert build_experiment(settings_of("sdrl", keys)).reference() == {}
    assert len(dg.load(second).generate(["Hi"], max_steps=1)) == 1


@pytest.mark.exhaustive
def test_the_full_size_config_runs_on_a_small_checkpoint(cli, tmp_path):
    config = MOE_CONFIG | {"text_config": MOE_CONFIG["text_config"] | {"max_position_embeddings": 4096}}
    base = write_model(tmp_path / "base", config, template=published_template("diffusion_gemma"))
    (tmp_path / "a.csv").write_text("question,answer\n" + "".join(f"{n} + 1,{n + 1}\n" for n in range(40)))
    keys = {"init": base, "data.path": tmp_path / "a.csv", "train.steps": 2, "train.batch_size": 2}
    keys |= {
        "mesh.data": 1,
        "mesh.fsdp": 4,
        "train.microbatches": 2,
        "sampler.max_steps": 2,
        "rollout.sampler.max_steps": 2,
    }
    (last,) = cli.json(
        "train", "--config=diffusiongemma_26b_sdrl", f"--workdir={tmp_path / 'run'}", *config_flags(keys)
    )
    assert last["step"] == 2 and last["grad_norm"] > 0 and {"reward/final_number", "heldout/reward"} <= last.keys()


@pytest.mark.parametrize(
    ("changes", "saying"),
    [
        ({"init": ""}, "--config.init=SRC"),
        ({"objective": "sft"}, "does not apply with objective=sft"),
        ({"objective": "rl", "distill.best_weight": 2}, "distill.best_weight does not apply"),
        ({"objective": "distill", "rl.clip": 0.1}, "rl.clip does not apply"),
        ({"noise.schedule": "cosine"}, "noise.schedule does not apply"),
        ({"data.max_canvases": 3}, "data.max_canvases does not apply"),
        ({"reward.weights.digits": 0}, "RL needs a reward"),
        ({"reward.weights.digit": 1}, "Did you mean 'digits'"),
        ({"rollout.group_size": 1}, "at least 2"),
        ({"rollout.teacher": "frozen"}, "objective=distill"),
        ({"rollout.teacher": "averaged"}, "train.average_decay"),
        ({"rollout.sampler.temperature": 1}, "temperature does not apply"),
        ({"rollout.sampler.max_step": 1}, "rollout.sampler.max_steps"),
        ({"sampler.mode": "hybrid"}, "Set sampler.mode to a diffusion"),
        ({"rl.sample_weight": 0}, "both 0"),
        ({"distill.lookahead": 2}, "distill.lookahead does not apply"),
        ({"objective": "rl", "speed.start": 0.1}, "no term is ramped in"),
        ({"rollout.sampler.max_steps": 1}, "accepts no sample"),
        ({"rollout.updates": 1, "rl.clip": 0.1}, "rl.clip does not apply with one update"),
        ({"rl.kl_weight": 1, "rollout.measure_kl": False}, "rollout.measure_kl does not apply"),
        ({"rollout.sampler.max_steps": 1, "rl.canvas_weight": 1, "rl.sample_weight": 2}, "rl.sample_weight does not"),
        ({"rollout.sampler.special_tokens": True}, "Set special_tokens under sampler"),
        ({"rl.advantage": "rlo"}, "Did you mean 'rloo'"),
        ({"rl.policy_loss": "reinforce", "rl.clip": 0.1}, "rl.clip does not apply to the policy loss"),
        ({"rl.policy_loss_args.clip": 0.1}, "rl.clip"),
        ({"noise.corruption": "masked"}, "noise.corruption does not apply"),
        ({"speed.end": 0.1}, "at least speed.start"),
        ({"sampler.max_new_tokens": 512}, "no room for a prompt"),
        ({"train.microbatches": 3}, "train.batch_size × rollout.group_size (4)"),
    ],
    ids=str,
)
def test_mistakes_are_refused_before_anything_is_written(cli, flags, tmp_path, changes, saying):
    cli.refuses(*flags(tmp_path / "run", changes), saying=saying)
    assert not (tmp_path / "run").exists()


def test_an_autoregressive_model_must_be_converted_first(cli, flags, tmp_path):
    cli.refuses(*flags(tmp_path / "run", {"init": write_model(tmp_path / "ar", GEMMA4_CONFIG)}), saying="--config=sft")


@pytest.mark.slow
def test_the_source_of_a_reward_is_part_of_a_runs_identity(cli, flags, trained, tmp_path):
    (edited := tmp_path / "mine.py").write_text(STAGE_TWO_CONFIG.replace("% 3", "% 4"))
    before, (command, _, *rest) = snapshot(trained), flags(trained)
    cli.refuses(command, f"--config={edited}", *rest, saying="the reward 'digits' has changed")
    assert snapshot(trained) == before


def read(tiny_run, path, most_tokens=20, **keys):
    settings = settings_of("sdrl", {"init": tiny_run, "data.path": path, **keys})
    return dataset_builder(settings, open_init(settings)).for_prompts(most_tokens).build()


def test_a_reward_gets_every_column_as_it_was_written(tiny_run, tmp_path):
    row = {"Question": "Hi", "Answer": 1.50, "Extra Info": {"firstName": "A", "Ids": [1, -2.5, None, True]}}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist([row | {"Extra Info": {"firstName": "A"}}]), tmp_path / "a.parquet"
    )
    (tmp_path / "a.txt").write_text("\nHi\n")
    found = {
        name: json.loads(read(tiny_run, tmp_path / f"a.{name}").sources[0][0].problem)
        for name in ("jsonl", "parquet", "txt")
    }
    columns = {"prompt": "Hi", "question": "Hi", "answer": 1.5, "response": "1.5"}
    assert found["jsonl"] == ["Hi", columns | {"extra_info": row["Extra Info"]}]
    assert found["parquet"] == ["Hi", columns | {"extra_info": {"firstName": "A"}}]
    assert found["txt"] == ["Hi", {"prompt": "Hi"}]


def test_prompts_are_held_out_as_in_sft_and_have_limits(tiny_run, tmp_path, cli):
    (path := tmp_path / "a.csv").write_text("prompt,response\n" + "".join(f"p{n % 60},r\n" for n in range(90)))
    found, settings = read(tiny_run, path), settings_of("sft", {"init": tiny_run, "data.path": path})
    held = {tuple(row[0].prompt) for row in dataset_builder(settings, open_init(settings)).build().heldout}
    assert {tuple(prompt.tokens) for prompt in found.heldout} == held != set()
    assert not held & {tuple(found.sources[0][index].tokens) for index in range(len(found.sources[0]))}
    assert read(tiny_run, path, most_tokens=4).layout.prompt_tokens == 4
    shown = cli.json("data", "--config=sdrl", *config_flags({"init": tiny_run, "data.path": path}), "--limit=2")
    assert [(one["prompt"], one["response"]) for one in shown] == [("p0", ""), ("p1", "")]
    with pytest.raises(dg.UsageError, match="too long"):
        read(tiny_run, path, most_tokens=3)


@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize(
    ("later", "saying"),
    [
        ({}, None),
        ({"reward": 0.0}, "every reward is zero"),
        ({"reward": 0.5}, "no reply has full marks"),
        ({"loops": True}, "repetition loops"),
        ({"length": 2}, "shrunk from 30 tokens to 2"),
        ({"different": False}, "the same reply"),
        ({"rewarded": 2}, "has fallen"),
        ({"counted": False}, "every group is being dropped"),
    ],
    ids=str,
)
def test_warnings(later, saying, resumed, monkeypatch):
    warnings = []
    monkeypatch.setattr(logging.getLogger("diffusiongemma_jax.objectives.rl.collapse"), "warning", warnings.append)
    monitor = CollapseMonitor("no reply has full marks")
    state = {}

    def see(step, reward=1.0, rewarded=40, loops=False, length=30, different=True, counted=True):
        tokens = [[0] * 40 if loops else [row * different, *range(length - 1)] for row in range(64)]
        rewards, kept = reward * (np.arange(64)[:, None] < rewarded), np.full((64, 1), counted)
        outputs = [Output("", one, [2], 2, "stop") for one in tokens]
        groups = Groups(outputs, rewards, rewards == 1, np.full((64, 1), loops), kept)
        metrics = group_metrics(groups, 40) | reward_metrics(Scores(rewards, {"r": rewards}, kept))
        monitor.observe(state, TrainStep(step, 1000, 0, 1, None, metrics=metrics | pass_metrics(groups)), groups)

    for step in range(1, 9):
        see(step, **(later if step > 3 else {}))
        if resumed and step in (3, 4):
            state = json.loads(json.dumps(state))
            monitor = CollapseMonitor(monitor.if_none_pass)
    assert sum(saying in warning for warning in warnings) == 1 if saying else not warnings
