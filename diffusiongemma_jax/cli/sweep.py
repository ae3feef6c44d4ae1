"""`diffusiongemma sweep`."""

from typing import TYPE_CHECKING

from absl import flags

from diffusiongemma_jax.cli.arguments import Command, Overrides, define_log_to, workdir_name
from diffusiongemma_jax.cli.display import columns
from diffusiongemma_jax.cli.report import print_findings
from diffusiongemma_jax.core.config import apply_overrides
from diffusiongemma_jax.core.errors import PointsFailed, UsageError, printable
from diffusiongemma_jax.core.files import json_lines, user_path
from diffusiongemma_jax.core.settings import StudySettings
from diffusiongemma_jax.training.config_files import load_config

if TYPE_CHECKING:
    from diffusiongemma_jax.studies.sweep import Study


def _define(values: flags.FlagValues) -> None:
    text = "step_budget, noise_schedules, or FILE.py. Change any of its keys with --config.KEY=VALUE."
    flags.DEFINE_string("config", None, text, flag_values=values)
    text = "The study's folder (default runs/NAME). The same command resumes, and several at once share the points."
    flags.DEFINE_string("workdir", None, text, flag_values=values)
    flags.DEFINE_boolean("dry_run", False, "Check every point, say which are cached, and run none.", flag_values=values)
    define_log_to(values)


def _run(values: flags.FlagValues, overrides: Overrides) -> None:
    config = load_config(values.config)
    apply_overrides(config, overrides, StudySettings)
    workdir = user_path(workdir_name(values))

    from diffusiongemma_jax.studies.sweep import Study

    study = Study(config, workdir, values.log_to, may_exit=True)
    if values.dry_run:
        _dry_run(study, values.json)
        return
    findings, on_test = study.run()
    print_findings(findings, on_test, workdir, values.json)
    results = [*findings.results, *on_test.results]
    failed = [result for result in results if result.error]
    if failed:
        first = f"{failed[0].point}: {printable(failed[0].error)}"
        raise PointsFailed(f"{len(failed)} of {len(results)} points failed, and results.csv lists them. First, {first}")


def _dry_run(study: "Study", as_json: bool) -> None:
    rehearsed = study.rehearse()
    if as_json:
        rows = (
            {"name": point.name, "seed": point.seed, **point.changes, "status": need, "error": error}
            for point, need, error in rehearsed
        )
        print(json_lines(rows), end="")
    else:
        print(
            columns(
                [["name", "seed", "status"], *([point.name, str(point.seed), need] for point, need, _ in rehearsed)]
            )
        )
    errors = [f"{point}: {error}" for point, _, error in rehearsed if error]
    if errors:
        raise UsageError(f"{len(errors)} of {len(rehearsed)} points cannot run. First, {errors[0]}")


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
