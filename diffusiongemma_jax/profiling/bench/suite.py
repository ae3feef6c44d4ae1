"""`bench --suite`: every check and timing, most important first, for a GPU that is only briefly at hand.

Each stage is a process of its own, so one that crashes or hangs takes no other with it. This one never loads JAX,
which would take the GPU's memory.
"""

import json
import logging
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# In order, with the seconds after which each is taken to have hung.
STAGES = {"checks": 900, "sampling": 900, "training": 900, "transformers": 300}
FIGURES = "figures.jsonl"

log = logging.getLogger(__name__)


class Record:
    """Writes each figure as it comes, to the folder and to standard output."""

    def __init__(self, folder: Path, as_json: bool) -> None:
        self.folder = folder
        self._as_json = as_json

    def __call__(self, name: str, **figures: Any) -> None:
        line = json.dumps({"name": name, **figures})
        with (self.folder / FIGURES).open("a") as file:
            print(line, file=file)
        shown = ", ".join(f"{key} {_short(value)}" for key, value in figures.items() if not isinstance(value, list))
        print(line if self._as_json else f"{name}: {shown}", flush=True)

    def read(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (self.folder / FIGURES).read_text().splitlines()]


def _short(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def run_suite(folder: Path, stages: Sequence[str], size: str | None, as_json: bool) -> list[str]:
    """Runs `stages`, and returns the names of what failed."""
    record = Record(folder, as_json)
    began = time.monotonic()
    (folder / FIGURES).touch()
    for stage in stages:
        log.info(f"Stage {stage}, after {time.monotonic() - began:.0f} s…")
        arguments = [stage, str(folder), size or "", "json" if as_json else "text"]
        limit = STAGES[stage]
        try:
            subprocess.run([sys.executable, "-m", f"{__package__}.stages", *arguments], timeout=limit, check=True)
        except subprocess.TimeoutExpired:
            record(stage, error=f"it passed its limit of {limit} s")
        except subprocess.CalledProcessError as error:
            record(stage, error=f"its process ended with code {error.returncode}")
    record("suite", seconds=time.monotonic() - began)
    return [figure["name"] for figure in record.read() if "error" in figure]
