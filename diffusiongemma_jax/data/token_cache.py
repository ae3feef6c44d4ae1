"""Each data file is tokenised once, onto disk. Training then reads any example of any file without holding the rest."""

import bisect
import contextlib
import dataclasses
import hashlib
import itertools
import json
import logging
import os
import shutil
import stat
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from diffusiongemma_jax.core import registry
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.files import file_digest, has_settled, user_path, write_atomically
from diffusiongemma_jax.core.identity import package_fingerprint
from diffusiongemma_jax.data import checksums
from diffusiongemma_jax.data.encoding import Encoder, Passage, Reply, document_hash
from diffusiongemma_jax.data.files import extension
from diffusiongemma_jax.data.images import by_content
from diffusiongemma_jax.data.notes import Notes
from diffusiongemma_jax.data.split import Hashes, Split
from diffusiongemma_jax.model.pictures import Placed

# One entry for each reply or document. A document's prompt is its first token.
ENTRY = np.dtype(
    [
        ("start", "<i8"),
        ("prompt", "<i8"),
        ("reply", "<i8"),
        ("key", "<u8"),  # These three are `Hashes`.
        ("question", "<u8"),
        ("follow_up", "<u8", 2),
    ]
)
_SUMMARY, _CHECKED = "summary", "checked-"
_FILES = ("tokens", "index", "images", "image_index")
_TOKEN = np.dtype("<i4")
_ENTRIES_AT_ONCE = 1 << 16
_SECONDS_BETWEEN_LINES, _TOKENS_WORTH_A_LINE = 20, 100_000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TokenFile:
    file: str
    folder: Path
    holds_documents: bool
    entries: int
    empty: int  # prompts or responses, which are kept, or documents, which are not
    highest_token: int
    fingerprint: str  # of the text that was read, however the file was saved
    notes: dict[str, int] = dataclasses.field(compare=False)
    images: int  # the most in one entry


class Tokens:
    """Several token files as one. Each read opens its file, so thousands of shards hold no descriptors."""

    def __init__(self, files: Sequence[TokenFile]) -> None:
        self.files = files
        self._firsts = [0, *itertools.accumulate(file.entries for file in files)]

    def __len__(self) -> int:
        return self._firsts[-1]

    def scan(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """All the entries with their numbers, some at a time."""
        for file, first in zip(self.files, self._firsts, strict=False):
            for offset in range(0, file.entries, _ENTRIES_AT_ONCE):
                entries = _read(file.folder / "index", ENTRY, offset, min(_ENTRIES_AT_ONCE, file.entries - offset))
                yield first + offset + np.arange(len(entries)), entries

    def locate(self, number: int) -> tuple[TokenFile, int]:
        index = bisect.bisect_right(self._firsts, number) - 1
        return self.files[index], number - self._firsts[index]

    def entry(self, number: int) -> Any:
        file, offset = self.locate(number)
        return _read(file.folder / "index", ENTRY, offset, 1)[0]

    def images(self, number: int) -> tuple[Placed, ...]:
        file, offset = self.locate(number)
        if not file.images:
            return ()
        start, size = _read(file.folder / "image_index", np.dtype("<i8"), 2 * offset, 2)
        listed = _read(file.folder / "images", np.dtype("u1"), start, size).tobytes()
        return tuple(Placed(*image) for image in json.loads(listed))

    def read(self, number: int, start: int, stop: int) -> np.ndarray:
        """Some of an entry's tokens, counted from the start of its prompt."""
        first, prompt, reply, *_ = self.entry(number)
        path = self.locate(number)[0].folder / "tokens"
        return _read(path, _TOKEN, first + start, min(stop, prompt + reply) - start)


class DiskArray:
    """Whole numbers in a nameless file: one for each entry would otherwise make memory grow with the data."""

    def __init__(self, parts: Iterable[np.ndarray], folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (it lives as long as the array)
        self._length = sum(self._file.write(part.astype("<i8").tobytes()) for part in parts) // 8
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> int:
        with self._lock:
            self._file.seek(8 * range(self._length)[index])
            return int.from_bytes(self._file.read(8), "little")

    def __del__(self) -> None:
        self._file.close()


def _read(path: Path, dtype: np.dtype, start: int, count: int) -> np.ndarray:
    try:
        return checksums.read(path, dtype, start, count)
    except checksums.DamagedError as error:  # A disk can decay without changing a file's times.
        for mark in path.parent.glob(_CHECKED + "*"):
            mark.unlink(missing_ok=True)
        raise OSError(f"The token cache is damaged: {error}. Run the same command again to rebuild it.") from error


def token_file(file: str, encoder: Encoder, split: Split, rules: str, cache: Path, task: str) -> TokenFile:
    """From `cache` if it is there. `rules` stands for all that `encoder` would do differently, with its `task`."""
    identity = [package_fingerprint(), rules, split.is_version_1, extension(file), _content_digest(file)]
    key = _digest(json.dumps(identity).encode())
    folder = cache / key
    with filelock.FileLock(cache / f"{key}.lock"):
        if not _is_whole(folder):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            try:
                _write(file, encoder, split, folder)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
        summary = json.loads((folder / _SUMMARY).read_text())
        if summary["images"] or registry.has_read_files("task", task):
            # Images and a task's own files can change under a file that has not. So this key finds nothing, and each
            # launch reads them.
            named = cache / _digest(json.dumps([key, summary["fingerprint"], summary["placed"]]).encode())
            if _is_whole(named):
                shutil.rmtree(folder)
            else:
                shutil.rmtree(named, ignore_errors=True)
                folder.rename(named)
            folder = named
    return TokenFile(file, folder, **{field.name: summary[field.name] for field in dataclasses.fields(TokenFile)[2:]})


def _is_whole(folder: Path) -> bool:
    """Checks every byte, unless no file has been written to since the last check. Each read checks its own too."""
    if not (folder / f"{_SUMMARY}.crc").exists():
        return False
    try:
        statuses = [(folder / f"{name}{suffix}").stat() for name in (*_FILES, _SUMMARY) for suffix in ("", ".crc")]
        mark = folder / (_CHECKED + _digest(ascii(list(map(_stamp, statuses))).encode()))
        is_settled = all(has_settled(status) for status in statuses)
        for name in [_SUMMARY] if mark.exists() else [_SUMMARY, *_FILES]:
            checksums.verify(folder / name)
    except (FileNotFoundError, checksums.DamagedError) as error:
        log.warning(f"The token cache is damaged, and is made again: {error}.")
        return False
    if is_settled:
        mark.touch()
    return True


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _content_digest(file: str) -> str:
    path = user_path(file)
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise UsageError(f"{file} is a pipe or a device, and a run must be able to read its data again. Save it.")
        return file_digest(path)
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}. Give a file, a folder or a quoted glob.") from error


def _write(file: str, encoder: Encoder, split: Split, folder: Path) -> None:
    content, entries, empty, highest = hashlib.sha256(), 0, 0, 0
    start, written, last_line, notes = 0, 0, time.monotonic(), Notes()
    images, placed = 0, hashlib.sha256()
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context((folder / name).open("wb")) for name in _FILES]
        tokens_file, index_file, images_file, image_index_file = streams
        for item in encoder.encode(file, notes):
            if isinstance(item, Reply):
                tokens, prompt, is_last = np.concatenate(item.example[:2]), len(item.example.prompt), True
                record = item.record
                hashes = split.hashes(record)
                problem = record.problem._replace(prompt=by_content(record.prompt))
                content.update(json.dumps(problem if record.thought is None else [problem, record.thought]).encode())
                listed, images = json.dumps(item.example.images).encode(), max(images, len(item.example.images))
                placed.update(listed + tokens.tobytes() if item.example.images else b"")
                image_index_file.write(np.array([images_file.tell(), images_file.write(listed)], "<i8").tobytes())
                empty += item.has_blank
            else:
                tokens, prompt, is_last = item.tokens, 1, item.is_last
                if is_last and written == start and (len(tokens) < 2 or not item.text.strip()):
                    empty += 1
                    continue
                if written == start:
                    document = document_hash(item.text)
                    hashes = Hashes(document, document, (document, document))
                content.update(json.dumps([item.text, is_last]).encode())
            tokens_file.write(tokens.astype(_TOKEN).tobytes())
            written, highest = written + len(tokens), max(highest, int(tokens.max(initial=0)))
            if is_last:
                entry = (start, prompt, written - start - prompt, *hashes)
                index_file.write(np.array(entry, ENTRY).tobytes())
                start, entries = written, entries + 1
            if time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                log.info(f"Tokenising {file}: {written:,} tokens so far.")
                last_line = time.monotonic()
        for stream in streams:
            stream.flush()
            os.fsync(stream.fileno())
    summary = {
        "holds_documents": isinstance(item, Passage),
        "entries": entries,
        "empty": empty,
        "highest_token": highest,
        "fingerprint": content.hexdigest(),
        "notes": notes,
        "images": images,
        "placed": placed.hexdigest(),
    }
    write_atomically(folder / _SUMMARY, json.dumps(summary))
    for name in (*_FILES, _SUMMARY):  # The summary is last: its checksums mark the folder as whole.
        checksums.seal(folder / name)
    if written >= _TOKENS_WORTH_A_LINE:
        log.info(f"Tokenised {file}: {written:,} tokens.")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
