"""A study's folder, which several processes may share. docs/formats.md has the layout."""

import contextlib
import dataclasses
import datetime
import hashlib
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from diffusiongemma_jax.core import checksums
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.files import json_lines, read_optional, write_atomically
from diffusiongemma_jax.studies.points import Point
from diffusiongemma_jax.studies.results import Measurement, Problems, Result, Training

FORMAT = "diffusiongemma-jax-study"
FORMAT_VERSION = 2

# The keys that only say which points there are, or how they are shown.
_OF_NO_POINT = ("grid", "points", "seeds", "ar", "hybrid", "report")

log = logging.getLogger(__name__)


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
        self._config: Mapping[str, Any] = saved.get("config", {})

    def config(self) -> dict[str, Any]:
        """The last one that was swept."""
        return dict(self._config)

    def begin(self, config: Mapping[str, Any], points: Sequence[Point] = ()) -> None:
        self._config = config
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with self.alone():
                self._update(config=config, listed=[one._asdict() for one in points], published=self.published_config())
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
        if replies:
            write_atomically(self._file("replies", f"{id}.jsonl"), json_lines(replies))
        text = checksums.sealed_json(dataclasses.asdict(measurement), indent=None)
        write_atomically(self._file("points", f"{id}.json"), text)

    def note_written(self, key: str) -> None:
        """Tells the other processes that the user's code writes the file that `key` stands for."""
        self._file(".written", key).touch()

    def was_written(self, key: str) -> bool:
        return (self.path / ".written" / key).exists()

    def note(self, result: Result) -> None:
        """Records how a point ended, for any process that writes the report."""
        outcome = dataclasses.asdict(dataclasses.replace(result, measurement=None))
        text = json.dumps({key: value for key, value in outcome.items() if key not in ("point", "measurement")})
        path = self._outcome_file(result.point)
        with self.alone():
            if not path.exists() or path.read_bytes() != text.encode():
                path.parent.mkdir(exist_ok=True)
                write_atomically(path, text)

    def failure(self, point: Point) -> str:
        return read_optional(self._outcome_file(point)).get("error", "")

    def results(self) -> list[Result]:
        """The last sweep's points, each as it was last measured."""
        listed = read_optional(self._marker).get("listed")
        if not listed:
            cause = "was swept by an earlier release. Sweep it again" if self._config else "holds no study. Sweep one"
            raise UsageError(f"{self.path} {cause} first.")
        return [self._result(Point(**point)) for point in listed]

    def _result(self, point: Point) -> Result:
        saved = read_optional(self._outcome_file(point))
        measurement = self.measurement(saved["id"]) if saved.get("id") else None
        if measurement is None:
            return Result(point, error=saved.get("error", ""))
        training = saved["training"] and Training(**saved["training"])
        return Result(point, saved["id"], measurement, "", Problems(**saved["problems"]), saved["checkpoint"], training)

    def _outcome_file(self, point: Point) -> Path:
        shared = {key: value for key, value in self._config.items() if key not in _OF_NO_POINT}
        return self.path / "outcomes" / f"{digest([shared, point.changes, point.seed])}.json"

    def _file(self, folder: str, name: str) -> Path:
        (self.path / folder).mkdir(exist_ok=True)
        return self.path / folder / name
