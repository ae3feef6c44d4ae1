"""`diffusiongemma train`."""

import json
from pathlib import Path

from absl import flags

from diffusiongemma_jax.cli.arguments import Command, Overrides, configured_settings, define_config
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.files import run_path


def _define(values: flags.FlagValues) -> None:
    define_config(values)
    text = "The run directory, which may be at gs:// (default runs/NAME, after the config). The same command resumes."
    flags.DEFINE_string("workdir", None, text, flag_values=values)


def _run(values: flags.FlagValues, overrides: Overrides) -> None:
    settings = configured_settings(values, overrides)
    if values.workdir == "":
        raise UsageError("--workdir is empty. Give a path, or leave the flag out.")
    workdir = run_path(values.workdir or Path("runs") / Path(values.config.partition(".py:")[0]).stem)

    from diffusiongemma_jax.cli.showcase import show_result
    from diffusiongemma_jax.training.experiment import build_experiment
    from diffusiongemma_jax.training.loop import run_experiment

    experiment = build_experiment(settings, workdir)
    metrics = run_experiment(experiment, workdir)
    if values.json:
        print(json.dumps({"workdir": str(workdir), **metrics}))
    else:
        show_result(experiment, workdir, metrics, values.plugin)


COMMAND = Command(
    summary="Train a model, or resume training one.",
    examples=[
        "--config=sudoku6 --workdir=runs/sudoku6",
        "--config=convert --workdir=runs/smol --config.data.path=pairs.jsonl --config.init=SRC",
        "--config=sft --workdir=runs/mine --config.data.path=pairs.jsonl --config.train.steps=2000",
    ],
    define=_define,
    run=_run,
    required=["config"],
    on_a_mesh=True,
)
