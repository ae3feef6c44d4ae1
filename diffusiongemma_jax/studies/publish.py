"""Writes a study's tables and its report, and keeps the earlier ones if they said anything that these do not."""

import csv
import io
import itertools
import json
import logging
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from diffusiongemma_jax.core import buckets
from diffusiongemma_jax.core.files import write_atomically
from diffusiongemma_jax.core.schema import parse
from diffusiongemma_jax.core.settings import ReportSettings
from diffusiongemma_jax.studies import tables
from diffusiongemma_jax.studies.comparisons import Findings, split_off_test
from diffusiongemma_jax.studies.folder import StudyFolder
from diffusiongemma_jax.studies.results import Result
from diffusiongemma_jax.studies.table_files import as_csv, as_latex

_RESULTS = "results.csv"
_OTHERS = ("summary.csv", "differences.csv", "summary.tex", "report.html", "plots")

log = logging.getLogger(__name__)


def publish(results: Sequence[Result], folder: StudyFolder, config: Mapping[str, Any]) -> tuple[Findings, Findings]:
    """Call it while `alone`. `results.csv` comes last: if it already says the same, so does the rest."""
    findings, on_test = split_off_test(results, parse(ReportSettings, config.get("report", {}), "report."))
    text = as_csv(tables.result_rows(results))
    path = folder.path / _RESULTS
    earlier = path.read_bytes().decode(errors="replace") if path.exists() else None
    is_shown_alike = (folder.published_config() or {}).get("report") == config.get("report")
    if earlier == text and is_shown_alike and all((folder.path / name).exists() for name in _OTHERS):
        return findings, on_test

    from diffusiongemma_jax.studies.report import write_report

    if earlier is not None and earlier != text:
        if _holds_all_of(text, earlier):
            log.info(f"The tables and the report in {folder.path} are brought up to date. Every earlier score stays.")
        else:
            log.warning(f"The earlier tables and report have other points, and are kept in {_set_aside(folder)}.")
    path.unlink(missing_ok=True)
    folder.note_published(config)
    parts = [findings, on_test] if on_test.results else [findings]
    for name, rows_of in (("summary.csv", tables.summary_rows), ("differences.csv", tables.difference_rows)):
        write_atomically(folder.path / name, as_csv([row for part in parts for row in rows_of(part)]))
    write_atomically(folder.path / "summary.tex", "\n".join(as_latex(tables.for_reading(part)) for part in parts))
    write_report(findings, on_test, folder.path)
    write_atomically(path, text)
    return findings, on_test


def _holds_all_of(new: str, old: str) -> bool:
    """A finished row may get another name, as when the grid gains a key."""
    new_rows = list(csv.DictReader(io.StringIO(new, newline="")))
    try:
        old_rows = list(csv.DictReader(io.StringIO(old, newline="")))
    except csv.Error:  # A person has saved something else there.
        return False
    by_id: dict[str | None, list[dict[str, str]]] = {}
    for row in new_rows:
        by_id.setdefault(row["id"], []).append(row)
    for row in old_rows:
        cells = {key: value for key, value in row.items() if key != "name" and value}
        is_kept = any(all(new.get(key) == cells[key] for key in cells) for new in by_id.get(row.get("id"), ()))
        if not is_kept and row.get("status") not in ("pending", "failed"):
            return False
    return True


def _set_aside(folder: StudyFolder) -> Path:
    """Copies them, so that a kill at any moment leaves one whole set."""
    places = (folder.path / "earlier" / str(number) for number in itertools.count(1))
    place = next(place for place in places if not place.exists())
    partial = folder.path / ".earlier.partial"
    buckets.remove_tree(partial)
    partial.mkdir()
    for entry in (folder.path / name for name in (_RESULTS, *_OTHERS)):
        if entry.is_dir():
            shutil.copytree(entry, partial / entry.name)
        elif entry.exists():
            shutil.copy2(entry, partial)
    write_atomically(partial / "config.json", json.dumps(folder.published_config(), indent=2) + "\n")
    buckets.move_tree(partial, place)
    return place
