"""`diffusiongemma report`, and how it and `sweep` print what they found."""

from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

from diffusiongemma_jax.cli.arguments import Command, Overrides
from diffusiongemma_jax.cli.display import columns
from diffusiongemma_jax.core.errors import printable
from diffusiongemma_jax.core.files import json_lines, user_path

if TYPE_CHECKING:
    from diffusiongemma_jax.studies.comparisons import Findings

_OPTIONS = {
    "measure": "The metric to compare by, such as accuracy, heldout_loss or train_tokens_per_second.",
    "goal": "max or min. By default it is judged from the measure's name.",
    "speed": "The Pareto plot's axis: tokens_per_forward, tokens_per_second or mean_forwards.",
}


def _define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("workdir", None, "A study's folder. With --runs, a new one.", flag_values=values)
    text = "A run directory, or a glob of several in quotes. May be repeated. The first is the control."
    flags.DEFINE_multi_string("runs", [], text, flag_values=values)
    for name, text in _OPTIONS.items():
        flags.DEFINE_string(name, None, text, flag_values=values)


def _run(values: flags.FlagValues, overrides: Overrides) -> None:
    from diffusiongemma_jax.studies.stored import report_runs, report_study

    workdir = user_path(values.workdir)
    options = {name: values[name].value for name in _OPTIONS if values[name].present}
    found = report_runs(values.runs, workdir, options) if values.runs else report_study(workdir, options)
    print_findings(*found, workdir, values.json)


def print_findings(findings: "Findings", on_test: "Findings", workdir: Path, as_json: bool) -> None:
    from diffusiongemma_jax.studies import tables

    results = [*findings.results, *on_test.results]
    if as_json:
        print(json_lines(tables.result_rows(results)), end="")
        return
    print(columns(tables.for_reading(findings)))
    if on_test.settings:
        print(f"\nOn the test problems:\n{columns(tables.for_reading(on_test))}")
    for caution in tables.cautions(findings):
        print(f"\n{printable(caution)}")
    done = sum(result.status == "done" for result in results)
    unfinished = f"{done} of {len(results)} points are finished. " * (done < len(results))
    print(f"\n{unfinished}The report is {workdir / 'report.html'}.")


COMMAND = Command(
    summary="Write the report of a study as far as it has got, or of runs that were trained apart.",
    examples=[
        "--workdir=runs/schedules --measure=heldout_loss",
        "--runs=runs/control --runs='runs/try_*' --workdir=runs/compared",
    ],
    define=_define,
    run=_run,
    required=["workdir"],
)
