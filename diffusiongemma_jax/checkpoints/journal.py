"""An append-only file of finished replies, from which `sample` and `eval` resume. docs/formats.md has the layout."""

import json
import logging
import zlib
from pathlib import Path
from typing import Any

import filelock

from diffusiongemma_jax.core.files import write_atomically

log = logging.getLogger(__name__)


class Journal:
    """Lines of JSON, each after its CRC-32: a header, twice as all else depends on it, and an entry for each reply."""

    def __init__(self, path: Path) -> None:
        """Raises TimeoutError if another process has it."""
        self.path = path
        self.damaged = 0  # lines, at the last reading
        self._lock = filelock.FileLock(path.with_name(f".{path.name}.lock"), timeout=0)
        self._lock.acquire()

    def read(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """The header and the entries, without any that a crash cut short or that is damaged."""
        lines = self.path.read_bytes().split(b"\n") if self.path.exists() else [b""]
        whole = [json.loads(line[9:]) for line in lines if line[:9] == _checksum(line[9:])]
        self.damaged = sum(line[:9] != _checksum(line[9:]) for line in lines[:-1])
        if self.damaged:
            log.warning(f"{self.path} is damaged in {self.damaged:,} of its lines. What they held is made again.")
        header: dict[str, Any] = next((one for one in whole if "index" not in one), {})
        return header, [one for one in whole if header and "index" in one]

    def begin(self, header: dict[str, Any], entries: list[dict[str, Any]]) -> None:
        write_atomically(self.path, "".join(map(_line, [header, header, *entries])))

    def add(self, entry: dict[str, Any]) -> None:
        append(self.path, _line(entry))

    def close(self, delete: bool) -> None:
        if delete:
            self.path.unlink(missing_ok=True)
        self._lock.release()
        Path(self._lock.lock_file).unlink(missing_ok=True)


def append(path: Path, text: str) -> None:
    try:
        with path.open("ab") as file:
            file.write(text.encode())
    except OSError as error:  # A failed write names no file.
        raise OSError(error.errno, error.strerror, str(path)) from error


def _line(value: dict[str, Any]) -> str:
    text = json.dumps(value).encode()
    return (_checksum(text) + text).decode() + "\n"


def _checksum(text: bytes) -> bytes:
    return b"%08x " % zlib.crc32(text)
