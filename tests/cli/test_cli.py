import ast
import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import diffusiongemma_jax as dg
from diffusiongemma_jax.cli.main import COMMANDS
from diffusiongemma_jax.core.config import apply_overrides, config_names, to_settings
from diffusiongemma_jax.core.errors import printable
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.core.schema import flatten
from diffusiongemma_jax.core.settings import Settings, StudySettings
from diffusiongemma_jax.model import ModelConfig
from diffusiongemma_jax.training.experiment import build_experiment
from tests.support import to_rounding

ROOT = Path(__file__).parents[2]
LAYERS = "core parallel kernels diffusion model text families checkpoints sampling lm tasks data rewards objectives"
LAYERS += " evaluation training configs studies profiling serving cli"


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_flags_and_an_example_and_imports_no_jax(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "diffusiongemma_jax", command, "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "--json" in result.stdout and f"examples:\n  diffusiongemma {command} --" in result.stdout
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "absl.flags" in imported and not imported & {"jax", "grain", "transformers"}


def test_imports_point_one_way():
    order, package = LAYERS.split(), ROOT / "diffusiongemma_jax"
    for path in [*package.glob("*/**/*.py"), package / "lm.py"]:
        layer = path.relative_to(package).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("diffusiongemma_jax."):
                assert order.index(node.module.split(".")[1]) <= order.index(layer), (path, node.module)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config=sudoku"], "Did you mean 'sudoku"),
        (["--config=missing.py"], "no Python file"),
        (["--config.train.step=3"], "Did you mean 'train.steps'"),
        (["--config.steps=3"], "Did you mean 'train.steps'"),
        (["--config.model.widht=3"], "Did you mean 'model.width'"),
        (["--config.model.width.x=3"], "no keys of its own"),
        (["--config.train=3"], "group of keys"),
        (["--config.train.steps=many"], "train.steps must be a whole number"),
        (["--config.train.steps=1.5"], "train.steps must be a whole number"),
        (["--config.train.batch_size", "-1"], "at least 1"),
        (["--config.optimizer.learning_rate=nan"], "finite number"),
        (["--config.optimizer.args.beta2=0.9"], "Did you mean 'optimizer.args.beta'"),
        (["--config.noise.schedule=cosin"], "Did you mean 'cosine'"),
        (["--config.sampler.stop=soon"], "Unknown stop"),
        (["--config.model.kv_heads=3"], "must divide"),
        (["--config.model.vocab_size=12"], "at least 260"),
        (["--config.model.max_context=50"], "model.max_context=50"),
        (["--config.train.microbatches=5"], "must divide"),
        (["--config.mesh.tensor=16"], "needs 16 devices"),
        (["--config.mesh.tensor=3"], "would fit: mesh.data=1 × mesh.tensor=4."),
        (["--config.mesh.data=3"], "train.batch_size"),
        (["--config.data.heldout_fraction=0.5"], "does not apply"),
        (["--config=sft"], "--config.data.path"),
        (["--config=sft", "--config.data.path=missing.csv"], "Cannot read missing.csv"),
        (["--config.init=./missing"], "no checkpoint at"),
        (["--config.data.task=sudoku9", "--config.data.task_args.size=6"], "size must be 9, not 6"),
        (["--config=sudoku4", '--config.data.task_args={"max_blanks": 20}'], "A Sudoku of size 4"),
        (["--config.init=~nobody-at-all/run"], "no checkpoint at"),
        (["--steps=3"], "Unknown flag '--steps'"),
        (["extra"], "Unexpected argument"),
    ],
    ids=str,
)
def test_a_mistake_exits_with_2_and_writes_nothing(cli, tmp_path, flags, message):
    cli.refuses("train", "--config=sudoku6", f"--workdir={tmp_path}/run", *flags, saying=message)
    assert not list(tmp_path.iterdir())


def test_a_missing_command_or_flag_is_named(cli):
    cli.refuses(saying="Name a command")
    cli.refuses("trian", saying="Did you mean 'train'")
    cli.refuses("eval", saying="--checkpoint is required")
    cli.refuses("sample", "--checkpoint=x", saying="either --prompt")


def test_a_config_file_takes_an_argument_and_its_references_follow_overrides(cli, tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(
        "from diffusiongemma_jax.configs import base\n"
        "def get_config(seed):\n"
        "    config = base.get_config()\n"
        "    config.seed = int(seed)\n"
        "    config.train.eval_every = config.train.get_ref('steps') // 4\n"
        "    return config\n"
    )
    config = dg.load_config(f"{path}:7")
    overrides = {"train.steps": "2e3", "train.remat": "true", "data.path": "007", "model.layer_types": "['full']"}
    apply_overrides(config, list(overrides.items()))
    settings = to_settings(config)
    assert (settings.seed, settings.train.eval_every, settings.train.remat, settings.data.path) == (7, 500, True, "007")
    assert list(settings.model["layer_types"]) == ["full"]
    cli.refuses("train", f"--config={path}:x", saying="mine.py, line 4: ValueError")


def test_choosing_another_part_drops_the_old_ones_arguments():
    config = dg.load_config("sudoku6")
    apply_overrides(config, [("optimizer.args.b1", "0.8"), ("optimizer.name", "adamw"), ("noise.times", "stratified")])
    settings = to_settings(config)
    assert (settings.optimizer.args, settings.noise.times_args) == ({"b1": 0.8}, {"skew": 4.0})


@pytest.mark.parametrize(
    "name", [name for name in config_names() if name.startswith("sudoku") and dg.load_config(name).objective == "sft"]
)
def test_a_sudoku_reply_fits_one_canvas_and_the_config_fits_a_2x2_mesh(name):
    config = dg.load_config(name)
    config.mesh.update(fsdp=2, tensor=2)
    dataset = build_experiment(to_settings(config)).objective.data.dataset
    assert dataset.layout.canvases == 1 and dataset.sources[0][0][0].reply[-1] == dataset.layout.fill


def test_the_docs_name_every_key():
    page = (ROOT / "docs" / "configuration.md").read_text(encoding="utf-8")
    values = dataclasses.asdict(
        Settings(model=dataclasses.asdict(ModelConfig()), sampler=dataclasses.asdict(SamplerSettings()))
    )
    assert [key for key in flatten(values) if f"`{key}`" not in page] == []


def test_the_docs_name_every_key_of_a_study():
    page = (ROOT / "docs" / "studies.md").read_text(encoding="utf-8")
    keys = flatten(dataclasses.asdict(StudySettings())).keys() - flatten(dataclasses.asdict(Settings())).keys()
    assert keys and [key for key in keys if f"`{key}`" not in page] == []


def test_a_models_text_cannot_drive_the_terminal():
    assert printable("a\x1b[2J\r\n\tb") == "a\\x1b[2J\\x0d\n\tb"


@pytest.mark.slow
def test_sample_gives_what_python_gives(cli, tiny_run, tmp_path):
    prompts = ["0140432014020000", "3102200002100320"]
    (tmp_path / "prompts.txt").write_text("\r\n".join(prompts), encoding="utf-8-sig")
    flags = ["sample", f"--checkpoint={tiny_run}@3", f"--prompts={tmp_path}/prompts.txt", "--seed=4", "--max_steps=2"]
    outputs = dg.load(f"{tiny_run}@3").generate(prompts, seed=4, max_steps=2)
    assert cli.json(*flags) == [{"prompt": p, **dataclasses.asdict(o)} for p, o in zip(prompts, outputs, strict=True)]
    assert cli.json(*flags, "--mesh.tensor=2", "--mesh.data=2") == to_rounding(cli.json(*flags))
    cli.refuses(*flags, "--mode=ar", saying="max_steps does not apply")
    cli.refuses("sample", f"--checkpoint={tiny_run}", f"--prompt={'1' * 600}", saying="too long")


@pytest.mark.extended
def test_scores_do_not_depend_on_the_batch_size(cli, tiny_run, tmp_path):
    one, five = (
        cli.json("eval", f"--checkpoint={tiny_run}", "--limit=7", f"--batch_size={size}")[0] for size in (1, 5)
    )
    fixed = ["n", "accuracy", "accuracy_ci95", "effective_steps", "tokens_per_forward", "mean_tokens", "loop_rate"]
    assert (
        [one[key] for key in fixed] == [five[key] for key in fixed] and one["n"] == 7 and one["tokens_per_second"] > 0
    )
    (tmp_path / "a.csv").write_text("Puzzle\n0140432014020000\n140432014020000\n")
    cli.refuses("eval", f"--checkpoint={tiny_run}", f"--data={tmp_path}/a.csv", saying="line 3: a Sudoku has")
    cli.refuses("eval", f"--checkpoint={tiny_run}", "--task=exact_match", saying="--data=FILE")


@pytest.mark.extended
def test_a_new_process_caches_on_disk_and_keeps_standard_output_for_json(tiny_run, tmp_path):
    arguments = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "diffusiongemma_jax",
        "sample",
        f"--checkpoint={tiny_run}",
        "--prompt=1",
        "--json",
    ]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    result = subprocess.run(arguments, capture_output=True, text=True, check=True, env=environment)
    assert json.loads(result.stdout)["prompt"] == "1"
    assert list(tmp_path.glob("diffusiongemma-jax/xla/jit_run-*"))
    assert not {line.split("|")[-1].strip() for line in result.stderr.splitlines()} & {"grain", "transformers", "torch"}
