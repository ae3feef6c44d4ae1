"""Reports and figures from what is stored. Nothing is trained or scored, and none of the user's code is needed."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from diffusiongemma_jax.core.errors import UsageError, unknown
from diffusiongemma_jax.core.files import user_path
from diffusiongemma_jax.core.schema import check, parse
from diffusiongemma_jax.core.settings import ReportSettings
from diffusiongemma_jax.studies.comparisons import Findings, split_off_test
from diffusiongemma_jax.studies.folder import StudyFolder
from diffusiongemma_jax.studies.publish import publish

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def figure(workdir: str | os.PathLike[str], name: str, *, problems: int = 1, **report: Any) -> "Figure":
    """One of a study's [figures](studies.md#figures), as a Matplotlib `Figure` that you can change and save.

    `report` takes the keys `measure`, `goal` and `speed`, which are by default the study's own. If the study has
    several sets of problems, `problems` is the number of one.
    """
    from diffusiongemma_jax.studies import plots
    from diffusiongemma_jax.studies.report import by_problems

    if name not in plots.PLOTS:
        raise unknown("figure", name, plots.PLOTS)
    folder = StudyFolder(user_path(workdir))
    findings, _ = split_off_test(folder.results(), _options(folder.config(), report))
    parts = by_problems(findings)
    part = parts[check("problems", problems, int, at_least=1, at_most=len(parts)) - 1]
    with plots.styled():
        drawn = plots.PLOTS[name](part)
        if drawn is None:
            others = [other for other, draw in plots.PLOTS.items() if draw(part)]
            raise UsageError(f"This study has nothing for the figure {name}. It has: {', '.join(others) or 'none'}.")
        drawn.draw_without_rendering()  # Ticks take their style when they are first drawn.
    return drawn


def report_study(workdir: Path, report: Mapping[str, Any]) -> tuple[Findings, Findings]:
    """Writes the tables and the report of the last sweep's points, as far as they have got."""
    folder = StudyFolder(workdir)
    results = folder.results()
    config = folder.config()
    with folder.alone():
        return publish(results, folder, config | {"report": dataclasses.asdict(_options(config, report))})


def report_runs(patterns: Sequence[str], workdir: Path, report: Mapping[str, Any]) -> tuple[Findings, Findings]:
    """Makes `workdir` a study of runs that were trained apart."""
    from diffusiongemma_jax.studies.apart import find_runs, results_of

    folder = StudyFolder(workdir)
    if folder.config() and "runs" not in folder.config():
        raise UsageError(f"{workdir} holds a sweep. Choose another --workdir for these runs.")
    runs = find_runs(patterns)
    results = results_of(runs)
    options = _options({}, report)
    Findings(results, options)  # It refuses a measure that will not do, before anything is written.
    folder.begin({"runs": list(map(str, runs)), "report": dataclasses.asdict(options)}, [one.point for one in results])
    for result in results:
        if result.measurement:
            folder.save(result.id, result.measurement, [])
        folder.note(result)
    return report_study(workdir, {})


def _options(config: Mapping[str, Any], changes: Mapping[str, Any]) -> ReportSettings:
    own = dict(config.get("report", {}))
    if changes.get("measure", own.get("measure")) != own.get("measure"):
        own.pop("goal", None)  # It was the other measure's.
    return parse(ReportSettings, own | dict(changes))
