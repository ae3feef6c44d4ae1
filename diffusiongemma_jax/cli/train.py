"""`diffusiongemma train`."""

import dataclasses
import json
import logging
import re
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

from diffusiongemma_jax.cli.arguments import (
    Command,
    Overrides,
    configured_settings,
    define_config,
    define_log_to,
    workdir_name,
)
from diffusiongemma_jax.cli.display import columns
from diffusiongemma_jax.core.config import apply_overrides, to_settings
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.files import run_path
from diffusiongemma_jax.core.settings import Settings

if TYPE_CHECKING:
    from diffusiongemma_jax.training.step import Trainer

_COMMON_KEYS = """\
common keys, each set as --config.KEY=VALUE (--dry_run prints them all):
  init                  A run, a Hugging Face folder or a hub id to start from
  data.path             A file of examples
  train.steps           The run's length. Or set train.epochs or train.tokens.
  train.batch_size      Rows in a step. train.microbatches cuts a step into parts.
  optimizer.learning_rate, noise.schedule, lora.rank, seed
  mesh.data, mesh.fsdp, mesh.tensor, mesh.expert
  train.log_every, train.eval_every, train.checkpoint_every
  fork                  DIR@STEP, to go on from another run with its optimiser"""

log = logging.getLogger(__name__)


def _define(values: flags.FlagValues) -> None:
    define_config(values)
    text = "The run directory, which may be at gs:// (default runs/NAME, after the config). Alone, it resumes that run."
    flags.DEFINE_string("workdir", None, text, flag_values=values)
    flags.DEFINE_boolean("dry_run", False, "Check and print the resolved config, and stop.", flag_values=values)
    flags.DEFINE_boolean("show_sharding", False, "List how each weight is sharded.", flag_values=values)
    flags.DEFINE_string("profile", None, "Trace the steps FIRST:LAST into WORKDIR/profile.", flag_values=values)
    define_log_to(values)


def _settings(values: flags.FlagValues, overrides: Overrides) -> Settings:
    if values.config:
        return configured_settings(values, overrides)
    if not values.workdir or not (run_path(values.workdir) / "config.json").exists():
        raise UsageError(f"--config is required, unless --workdir holds a run to resume: {COMMAND.examples[0]}")
    from ml_collections import ConfigDict

    from diffusiongemma_jax.training.rerun import config_of

    config = ConfigDict(config_of(run_path(values.workdir) / "config.json", resuming=True))
    apply_overrides(config, overrides)
    return to_settings(config)


def _workdir(values: flags.FlagValues) -> Path | None:
    """None only in a dry run that names none."""
    if values.workdir is None and values.dry_run:
        return None
    if values.workdir is None and values.config.endswith("config.json"):
        raise UsageError("Give the new run a --workdir. To resume the old one, give its --workdir and no --config.")
    return run_path(workdir_name(values))


def _profiled_steps(text: str | None) -> range:
    if text is None:
        return range(0)
    match = re.fullmatch(r"([0-9]{1,9})(?:[:-]([0-9]{1,9}))?", text)
    steps = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
    if not steps:
        raise UsageError(f"--profile takes a first and a last step, as in 10:12, and not {text!r}.")
    return steps


def _run(values: flags.FlagValues, overrides: Overrides) -> None:
    profile = _profiled_steps(values.profile)
    settings = _settings(values, overrides)
    workdir = _workdir(values)

    from diffusiongemma_jax.cli.showcase import show_result
    from diffusiongemma_jax.training.experiment import build_experiment
    from diffusiongemma_jax.training.launch import Launch
    from diffusiongemma_jax.training.loop import run_experiment
    from diffusiongemma_jax.training.trackers import build_writers

    launch = Launch(build_writers(values.log_to), profile, may_exit=True)
    if values.dry_run or workdir is None:
        _dry_run(values, settings, workdir)
        return
    experiment = build_experiment(settings, workdir)
    if values.show_sharding:
        _show_sharding(experiment.trainer)
    metrics = run_experiment(experiment, workdir, launch)
    if values.json:
        print(json.dumps({"workdir": str(workdir), **metrics}))
    else:
        show_result(experiment, workdir, metrics, values.plugin)


def _dry_run(values: flags.FlagValues, settings: Settings, workdir: Path | None) -> None:
    from diffusiongemma_jax.training import placement
    from diffusiongemma_jax.training.experiment import rehearse

    resolved, trainer = rehearse(settings, workdir)
    log.info(placement.describe(trainer))
    if values.show_sharding:
        _show_sharding(trainer)
    if resolved.data.path or resolved.data.sources:
        log.info(
            "The data is not tokenised yet. It may still decide sampler.max_new_tokens, and train.steps for epochs."
        )
    print(json.dumps(dataclasses.asdict(resolved), indent=None if values.json else 2))


def _show_sharding(trainer: "Trainer") -> None:
    from diffusiongemma_jax.training.placement import sharding_table

    log.info(columns(sharding_table(trainer)))


COMMAND = Command(
    summary="Train a model, or resume training one.",
    examples=[
        "--config=sudoku6 --workdir=runs/sudoku6",
        "--config=convert --workdir=runs/smol --config.data.path=pairs.jsonl --config.init=SRC",
        "--config=sft --workdir=runs/mine --config.data.path=pairs.jsonl --config.train.steps=2000",
        "--workdir=runs/mine",
    ],
    define=_define,
    run=_run,
    required=[],
    on_a_mesh=True,
    notes=_COMMON_KEYS,
)
