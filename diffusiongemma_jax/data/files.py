"""Finds the files that a path means, and opens them, packed or not."""

import contextlib
import glob
import gzip
import io
import logging
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from diffusiongemma_jax.core.errors import UsageError, brief
from diffusiongemma_jax.core.files import user_path

JSON, DELIMITED = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
_READ_IN_FOLDERS = (*JSON, *DELIMITED, ".parquet", ".txt")
_PACKED = (".gz", ".zst", ".zstd")
_GZIP, _ZSTD = b"\x1f\x8b", re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|notice)(\..*)?|(dataset_(infos?|dict)|state)\.json", re.IGNORECASE)
_TRAINING, _HELD_OUT = (
    re.compile(rf"(?<![a-z])({names})(?![a-z])") for names in ("train|training", "test|val|valid|validation|dev|eval")
)

log = logging.getLogger(__name__)


def extension(file: str) -> str:
    """In lower case, and under any compression's."""
    name = Path(Path(file).name.strip().lower())
    return (Path(name.stem.strip()) if name.suffix in _PACKED else name).suffix.strip()


def find_files(pattern: str) -> list[str]:
    """A file; the data files in a folder and below it; or the files that a glob matches. They are sorted by path."""
    path = user_path(pattern)
    if path.is_dir():
        return _in_folder(path)
    if path.exists() or not re.search(r"[*?\[]", pattern):
        return [pattern]
    matches = sorted(match for match in glob.glob(str(path), recursive=True) if not os.path.isdir(match))
    if not matches:
        raise UsageError(f"No file matches {pattern}. Check the pattern; ** reaches into folders.")
    return matches


def _in_folder(folder: Path) -> list[str]:
    # As in a shell, the pattern passes over hidden files and folders.
    names = sorted(glob.glob("**", root_dir=folder, recursive=True))
    names = [name for name in names if not (folder / name).is_dir() and not re.search(r"__MACOSX|~\$", name)]
    read = [name for name in names if extension(name) in _READ_IN_FOLDERS]
    read = [name for name in read if not _ABOUT_THE_DATA.fullmatch(Path(name).name)]
    if not read:
        raise UsageError(f"{folder} holds no data files ({', '.join(_READ_IN_FOLDERS)}). For others, give a glob.")
    training, held_out = ({name for name in read if split.search(name.lower())} for split in (_TRAINING, _HELD_OUT))
    if training - held_out and held_out:
        raise UsageError(
            f"{folder} holds more than one split, such as {min(training - held_out)} and {min(held_out)}. "
            f"Choose the files with a glob, such as '{folder}/**/*train*'."
        )
    if skipped := sorted({*names} - {*read}):
        log.info(f"{folder}: {len(skipped):,} files are not read as data, such as {', '.join(skipped[:3])}.")
    return [str(folder / name) for name in read]


@contextlib.contextmanager
def open_bytes(file: str) -> Iterator[io.BufferedReader]:
    """The unpacked content. Compression is known by the first bytes, whatever the name says."""
    try:
        with contextlib.ExitStack() as stack:
            stream: Any = stack.enter_context(user_path(file).open("rb"))
            if stream.peek(4).startswith(_GZIP):
                stream = io.BufferedReader(stack.enter_context(gzip.open(stream)))
            elif _ZSTD.match(stream.peek(4)):
                import pyarrow

                stream = io.BufferedReader(stack.enter_context(pyarrow.CompressedInputStream(stream, "zstd")))
            yield stream
    except (OSError, EOFError, zlib.error) as error:
        if reason := getattr(error, "strerror", None):
            raise UsageError(f"Cannot read {file}: {reason}. Give a file, a folder or a quoted glob.") from error
        raise UsageError(f"{file} is truncated or damaged ({brief(error, 100)}). Fetch or copy it again.") from error
