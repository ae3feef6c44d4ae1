"""`diffusiongemma sweep`."""

import json
from pathlib import Path

from absl import flags

from diffusiongemma_jax.cli.arguments import Command, Overrides
from diffusiongemma_jax.cli.display import print_columns
from diffusiongemma_jax.core.config import apply_overrides, load_config
from diffusiongemma_jax.core.errors import PointsFailed, UsageError, printable
from diffusiongemma_jax.core.files import json_lines, user_path
from diffusiongemma_jax.core.settings import StudySettings


def _define(values: flags.FlagValues) -> None:
    text = "step_budget, noise_schedules, or FILE.py. Change any of its keys with --config.KEY=VALUE."
    flags.DEFINE_string("config", None, text, flag_values=values)
    text = "The study's folder (default runs/NAME). The same command resumes, and several at once share the points."
    flags.DEFINE_string("workdir", None, text, flag_values=values)
    flags.DEFINE_boolean("dry_run", False, "List the points, and run none.", flag_values=values)


def _run(values: flags.FlagValues, overrides: Overrides) -> None:
    from diffusiongemma_jax.studies.points import expand

    config = load_config(values.config)
    apply_overrides(config, overrides, StudySettings)
    if values.workdir == "":
        raise UsageError("--workdir is empty. Give a path, or leave the flag out.")
    workdir = user_path(values.workdir or Path("runs") / Path(values.config.partition(".py:")[0]).stem)
    points = expand(config)
    if values.dry_run:
        listed = [{"name": point.name, "seed": point.seed, **point.changes} for point in points]
        if values.json:
            print(json_lines(listed), end="")
        else:
            print_columns([["name", "seed"], *([point.name, str(point.seed)] for point in points)])
        return

    from diffusiongemma_jax.studies import tables
    from diffusiongemma_jax.studies.sweep import run_study

    results = run_study(config, workdir)
    if values.json:
        print("\n".join(map(json.dumps, tables.result_rows(results))))
    else:
        pooled = tables.pool(results)
        print_columns(tables.for_reading(pooled))
        for caution in tables.cautions(pooled):
            print(f"\n{caution}")
        print(f"\nThe report is {workdir / 'report.html'}.")
    failed = [result for result in results if result.error]
    if failed:
        first = f"{failed[0].point}: {printable(failed[0].error)}"
        raise PointsFailed(f"{len(failed)} of {len(results)} points failed, and results.csv lists them. First, {first}")


COMMAND = Command(
    summary="Run a study: train and score each point of a grid, and write a report.",
    examples=[
        "--config=step_budget --config.checkpoint=runs/sudoku6 --workdir=runs/step_budget",
        "--config=noise_schedules --workdir=runs/schedules --config.seeds=[0,1] --config.train.steps=300",
    ],
    define=_define,
    run=_run,
    required=["config"],
)
