"""A study's folder, which several processes may share. docs/formats.md has the layout."""

import contextlib
import dataclasses
import datetime
import hashlib
import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from diffusiongemma_jax.core import checksums
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.files import json_lines, read_optional, write_atomically
from diffusiongemma_jax.studies.points import Point

FORMAT = "diffusiongemma-jax-study"
FORMAT_VERSION = 2

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Measurement:
    scores: dict[str, Any]
    metric: str  # the score that measures quality; empty if there is none
    each: list[float]  # one value a problem, whose mean is that score
    problems: str  # Measurements that agree on this met the same ones.
    budget: int | None  # max_steps; None in AR mode
    steps: dict[str, int]  # how many canvases took each number
    replay: dict[str, Any] | None
    is_hybrid: bool = False
    weights: str = ""  # their fingerprint; a run that is trained again keeps its name
    inputs: dict[str, Any] = dataclasses.field(default_factory=dict)  # the files that the user's components read


@dataclasses.dataclass(frozen=True)
class Result:
    """With neither a measurement nor an error, another process is still at work on the point."""

    point: Point
    id: str = ""
    measurement: Measurement | None = None
    error: str = ""
    curves: Sequence[Mapping[str, float]] = ()  # the metrics of the run that trained its model


def digest(identity: Any) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True, default=repr).encode()).hexdigest()[:16]


class StudyFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._marker = path / "study.json"
        self._damaged: set[str] = set()
        if path.exists() and not path.is_dir():
            raise UsageError(f"{path} is a file. Choose another --workdir.")
        saved = {}
        if path.exists() and any(not entry.name.startswith(".") for entry in path.iterdir()):
            saved = read_optional(self._marker)
            if saved.get("format") != FORMAT:
                raise UsageError(f"{path} is not a study's folder, and is not empty. Choose another --workdir.")
            version = saved.get("format_version")
            if version not in (1, FORMAT_VERSION):
                raise UsageError(
                    f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
                    "Upgrade diffusiongemma-jax."
                )
        # For chat templates that write one. It is the day of the first sweep, so that the next day repeats nothing.
        self.date: str = saved.get("date") or datetime.date.today().isoformat()

    def begin(self, config: Mapping[str, Any]) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with self.alone():
                self._update(config=config, published=self.published_config())
        except OSError as error:
            raise UsageError(f"Cannot write to {self.path}: {error.strerror}. Choose another --workdir.") from error

    def published_config(self) -> Any:
        """The one that the tables are of."""
        saved = read_optional(self._marker)
        return saved.get("published", saved.get("config"))  # Version 1 had only the second.

    def note_published(self, config: Mapping[str, Any]) -> None:
        """Call it while `alone`."""
        self._update(published=config)

    def _update(self, **changes: Any) -> None:
        saved = {"format": FORMAT, "date": self.date, **read_optional(self._marker), "format_version": FORMAT_VERSION}
        write_atomically(self._marker, json.dumps(saved | changes, indent=2) + "\n")

    def alone(self) -> filelock.BaseFileLock:
        """For the files that every process writes."""
        return filelock.FileLock(self.path / ".lock")

    @contextlib.contextmanager
    def claim(self, id: str) -> Iterator[bool]:
        """Whether this process got the work. The system frees a dead process's locks."""
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(filelock.FileLock(self._file(".claims", id), timeout=0))
            except filelock.Timeout:
                claimed = False
            else:
                claimed = True
            yield claimed

    def run(self, id: str) -> Path:
        return self.path / "runs" / id

    def measurement(self, id: str, weights: str | None = None) -> Measurement | None:
        """None if it is yet to be made, is damaged, or was made with other `weights`."""
        path = self.path / "points" / f"{id}.json"
        try:
            found = Measurement(**checksums.read_sealed_json(path, indent=None))
        except FileNotFoundError:
            return None
        except checksums.Damage:
            if id not in self._damaged:
                log.warning(f"{path} is damaged, so its point is measured again.")
            self._damaged.add(id)
            return None
        return found if weights in (None, found.weights) else None

    def save(self, id: str, measurement: Measurement, replies: Sequence[Mapping[str, Any]]) -> None:
        write_atomically(self._file("replies", f"{id}.jsonl"), json_lines(replies))
        text = checksums.sealed_json(dataclasses.asdict(measurement), indent=None)
        write_atomically(self._file("points", f"{id}.json"), text)

    def note_written(self, key: str) -> None:
        """Tells the other processes that the user's code writes the file that `key` stands for."""
        self._file(".written", key).touch()

    def was_written(self, key: str) -> bool:
        return (self.path / ".written" / key).exists()

    def failure(self, point: Point) -> str:
        """Call it while `alone`."""
        path = self._failure_file(point)
        return json.loads(path.read_bytes()) if path.exists() else ""

    def note_failures(self, results: Iterable[Result]) -> None:
        """For the report, which another process may be the last to write."""
        with self.alone():
            for result in results:
                if result.error:
                    write_atomically(self._failure_file(result.point), json.dumps(result.error))
                elif result.measurement:
                    self._failure_file(result.point).unlink(missing_ok=True)

    def _failure_file(self, point: Point) -> Path:
        return self._file(".failures", digest([point.changes, point.seed]))

    def _file(self, folder: str, name: str) -> Path:
        (self.path / folder).mkdir(exist_ok=True)
        return self.path / folder / name
