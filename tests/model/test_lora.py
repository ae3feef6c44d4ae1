"""LoRA and frozen weights: what is trained, what is stored, and which base it belongs to."""

import json
import shutil

import jax
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict

import diffusiongemma_jax as dg
from diffusiongemma_jax.cli.main import main
from diffusiongemma_jax.core.settings import LoraSettings
from diffusiongemma_jax.model import (
    Transformer,
    abstract_params,
    apply_lora,
    init_lora,
    join_params,
    merge_lora,
    split_params,
)
from diffusiongemma_jax.model.lora import abstract_adapters
from diffusiongemma_jax.model.weights import count_values
from diffusiongemma_jax.objectives import Sft
from diffusiongemma_jax.training.step import Trainer
from diffusiongemma_jax.training.tuning import Tuning
from tests.support import (
    MOE,
    assert_trees_close,
    config_flags,
    exhaustive,
    metrics_of,
    random_lm,
    random_tokens,
    snapshot,
    tuning_flags,
)
from tests.tiny_checkpoints import GEMMA4_CONFIG, LLAMA_CONFIG, MOE_CONFIG, published_template, write_model

ATTENTION = {f"layer_0/attention/{name}" for name in ("query", "key", "output")}
MLP, EXPERTS, SELF_CONDITIONING = (
    {f"{module}/{name}" for name in ("gate", "up", "down")}
    for module in ("layer_0/mlp", "layer_0/experts", "self_conditioning")
)
LORA = {"lora.rank": 2, "lora.alpha": 5}


def weights(src, **options):
    return flatten_dict(jax.device_get(merge_lora(dg.load(src, **options).params)), sep="/")


def changed(run, base):
    before, after = weights(base), weights(run)
    return {name for name in before if not np.array_equal(before[name], after[name])}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A base, and a run that converts it with LoRA."""
    folder = tmp_path_factory.mktemp("lora")
    assert main([*tuning_flags(folder / "run", write_model(folder / "base", GEMMA4_CONFIG), LORA), "--json"]) == 0
    return folder / "base", folder / "run"


def test_adapters_compute_what_their_merged_weights_do_in_both_modes():
    lm, rng, settings = random_lm(), np.random.default_rng(0), LoraSettings(rank=3)
    shapes = abstract_adapters(abstract_params(lm.model), settings)
    adapters = jax.tree.map(lambda factor: rng.normal(0, 0.2, factor.shape).astype(np.float32), shapes)
    params = apply_lora(lm.params, adapters, scale=2)
    adapted, merged = (dg.LanguageModel(lm.model, tree) for tree in (params, merge_lora(params)))
    factors = adapters["layer_1"]["experts"]["down_lora"]
    expected = lm.params["layer_1"]["experts"]["down"] + 2 * factors["a"] @ factors["b"]
    np.testing.assert_allclose(merged.params["layer_1"]["experts"]["down"], expected, atol=1e-6)
    context, canvas = random_tokens(13), random_tokens(7, seed=1)
    for logits in (lambda lm: lm.encoder_logits(context), lambda lm: lm.decoder_logits(context, canvas)):
        np.testing.assert_allclose(logits(adapted), logits(merged), atol=1e-3)
        assert np.abs(logits(adapted) - logits(lm)).max() > 0.5


def test_new_adapters_change_nothing_and_split_off_again():
    lm = random_lm()
    adapters = init_lora(lm.model, jax.random.key(0), rank=3, targets=["attention"])
    params = apply_lora(lm.params, adapters)
    assert_trees_close(merge_lora(params), lm.params, 0)
    trainable, frozen = split_params(params, lambda path: path[-1] in ("a", "b"))
    assert_trees_close((trainable, frozen, join_params(trainable, frozen)), (adapters, lm.params, params), 0)
    assert np.std(adapters["layer_0"]["attention"]["query_lora"]["a"]) == pytest.approx(MOE.width**-0.5, rel=0.3)
    with pytest.raises(dg.UsageError, match="merge_lora"):
        apply_lora(params, adapters)
    with pytest.raises(dg.UsageError, match="nothing to adapt"):
        init_lora(lm.model, jax.random.key(0), rank=0)


@pytest.mark.parametrize("target", ["attention", "mlp", "experts"])
def test_only_the_targets_have_adapters_and_optimiser_state(target):
    trainer = Trainer(Transformer(MOE), Sft(), optax.adam(1), tuning=Tuning(LoraSettings(2, targets=(target,))))
    state = trainer.abstract_state
    assert {path[1] for path in flatten_dict(state.weights)} == {target}
    assert count_values(state.optimizer) == 2 * count_values(state.weights) + 1
    assert trainer.abstract_frozen == abstract_params(trainer.model)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lora.rank": 2, "init": ""}, "LoRA adapts pretrained weights"),
        ({"lora.alpha": 4}, "Set lora.rank"),
        ({"lora.rank": 2, "lora.targets": '["router"]'}, "lora.targets"),
        ({"lora.rank": 2, "lora.targets": '["experts"]'}, "a dense model does not have"),
        ({"lora.rank": 2, "train.freeze": '["mlp"]'}, "does not apply with LoRA"),
        ({"train.freeze": '["router"]'}, "a dense model does not have"),
        ({"base": "elsewhere"}, "not a LoRA run"),
    ],
    ids=str,
)
def test_a_setting_with_no_effect_is_refused(cli, tmp_path, keys, message):
    cli.refuses(*tuning_flags(tmp_path / "run", write_model(tmp_path / "base", LLAMA_CONFIG), keys), saying=message)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_converting_changes_the_targets_and_self_conditioning_and_stores_no_more(trained):
    import orbax.checkpoint as ocp

    base, run = trained
    assert changed(run, base) == ATTENTION | MLP | EXPERTS | SELF_CONDITIONING | {"self_conditioning_norm"}
    stored = ocp.PyTreeCheckpointer().metadata(run / "checkpoints" / "4" / "weights").item_metadata.tree
    assert all(name.endswith(("_lora/a", "_lora/b")) or "self_cond" in name for name in flatten_dict(stored, sep="/"))
    assert not list(run.rglob("*.safetensors"))
    assert json.loads((run / "config.json").read_text())["lora_base"]["id"] == str(base)


@pytest.mark.slow
def test_a_run_finds_its_moved_base_and_refuses_another(cli, trained, tmp_path):
    base, run = trained[0], shutil.copytree(trained[1], tmp_path / "run")
    other, expected, before = write_model(tmp_path / "other", GEMMA4_CONFIG, seed=1), weights(run), snapshot(run)
    moved = base.rename(tmp_path / "moved")
    try:
        cli.refuses("sample", f"--checkpoint={run}", "--prompt=Hi", saying="give --base=SRC")
        assert_trees_close(weights(run, base=moved), expected, 0)
    finally:
        moved.rename(base)
    for command in (["sample", "--prompt=Hi"], ["export", f"--to={tmp_path}/out"]):
        cli.refuses(*command, f"--checkpoint={run}", f"--base={other}", saying="a different base")
    cli.refuses(*tuning_flags(run, other, LORA), saying="the content of init has changed")
    edited = GEMMA4_CONFIG | {"text_config": GEMMA4_CONFIG["text_config"] | {"rms_norm_eps": 0.1}}
    with pytest.raises(dg.UsageError, match=r"different base: its model\.norm_eps is 0\.1"):
        dg.export(run, tmp_path / "out", base=write_model(other, edited))
    assert snapshot(run) == before and not (tmp_path / "out").exists()


@pytest.mark.extended
@pytest.mark.parametrize(
    "mesh",
    [exhaustive({}), {"mesh.expert": 2, "mesh.tensor": 2}, exhaustive({"mesh.fsdp": 2, "train.remat": True})],
    ids=str,
)
def test_a_lora_run_resumes_on_any_mesh(cli, trained, tmp_path, mesh):
    base, run = trained[0], shutil.copytree(trained[1], tmp_path / "run")
    shutil.rmtree(run / "checkpoints" / "4")
    cli.json(*tuning_flags(run, base, LORA | mesh))
    assert metrics_of(run)[-1] == pytest.approx(metrics_of(trained[1])[-1], rel=1e-3)
    assert_trees_close(weights(run), weights(trained[1]), 5e-3 if mesh else 0)


@pytest.mark.extended
def test_a_lora_run_is_the_start_of_another_and_leaves_self_conditioning_alone(cli, trained, tmp_path):
    cli.json(*tuning_flags(tmp_path / "run", trained[1], {"lora.rank": 1, "lora.targets": '["attention"]'}))
    assert changed(tmp_path / "run", trained[1]) == ATTENTION
    expected, moved = weights(tmp_path / "run"), trained[0].rename(tmp_path / "moved")
    try:
        assert_trees_close(weights(tmp_path / "run", base=moved), expected, 0)
    finally:
        moved.rename(trained[0])


@pytest.mark.exhaustive
def test_a_full_fine_tune_can_freeze_the_router_and_resume(cli, tmp_path):
    base, run = write_model(tmp_path / "base", MOE_CONFIG), tmp_path / "run"
    flags = tuning_flags(run, base, {"train.freeze": '["router"]', "optimizer.weight_decay": 0.1})
    cli.json(*flags)
    expected = weights(run)
    assert expected.keys() - changed(run, base) == {
        f"layer_0/router/{name}" for name in ("norm", "scores", "expert_scale")
    }
    shutil.rmtree(run / "checkpoints" / "4")
    cli.json(*flags)
    assert_trees_close(weights(run), expected, 0)


@pytest.mark.exhaustive
def test_a_converted_llama_learns_both_turns_of_a_chat_in_gemmas_template(cli, tmp_path):
    """A decoder that kept the AR shift, or an end of turn that was not trained or did not stop, could not pass."""
    base = write_model(tmp_path / "base", LLAMA_CONFIG, template=published_template("diffusion_gemma"))
    roles, turns = ["system", "user", "assistant", "user", "assistant"], ["Greet.", "Hi", "Hello you", "Bye", "So long"]
    chat = [{"role": role, "content": content} for role, content in zip(roles, turns, strict=True)]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": chat}))
    keys = {"data.path": tmp_path / "chat.jsonl", "model.canvas_length": 4, "train.steps": 200}
    keys |= {"train.checkpoint_every": 0, "train.batch_size": 4, "sft.self_conditioning_rate": 0.5}
    cli.json(*tuning_flags(tmp_path / "run", base, keys))
    for mode in ("diffusion", "ar"):
        outputs = dg.load(tmp_path / "run").generate([chat[:2], chat[:4]], mode=mode)
        assert [(output.text, output.finish_reason) for output in outputs] == [(turns[2], "stop"), (turns[4], "stop")]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "config", "template"),
    [
        ("gemma4_26b_sft", GEMMA4_CONFIG, "gemma4_v10"),
        ("diffusiongemma_26b_sudoku_lora", MOE_CONFIG, "diffusion_gemma"),
    ],
)
def test_a_full_size_config_runs_on_a_small_checkpoint(cli, tmp_path, name, config, template):
    config = config | {"text_config": config["text_config"] | {"max_position_embeddings": 4096}}
    base, run = write_model(tmp_path / "base", config, template=published_template(template)), tmp_path / "run"
    keys = {"init": base, "train.steps": 2, "train.eval_examples": 2, "sampler.max_steps": 2}
    if name == "gemma4_26b_sft":
        (tmp_path / "a.csv").write_text("question,answer\n" + "".join(f"{n} + 1,{n + 1}\n" for n in range(40)))
        keys |= {"data.path": tmp_path / "a.csv"}
    (last,) = cli.json("train", f"--config={name}", f"--workdir={run}", *config_flags(keys))
    assert last["step"] == 2 and last["heldout/loss"] > 0 and dg.load(run).config.canvas_length == 256
    if name == "gemma4_26b_sft":
        assert changed(run, base) == weights(base).keys()
        size = json.loads((run / "config.json").read_text())["parameter_bytes_per_device"]
        assert size < 1.2 * sum(weight.nbytes for weight in weights(run).values()) / jax.device_count()
    else:
        assert changed(run, base) == ATTENTION | MLP | EXPERTS
