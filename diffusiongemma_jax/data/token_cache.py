"""Each data file is tokenised once, onto disk. Training then reads any example of any file without holding the rest.

A data file's folder holds three flat arrays: `tokens`, an `index` of entries, and `details`, which is the JSON of what
else an entry needs. Each has a CRC-32 for every block, so that a small read is checked without the rest.
"""

import bisect
import contextlib
import hashlib
import itertools
import json
import logging
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import numpy as np

from diffusiongemma_jax.core import checksums, registry
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.files import file_digest, user_path
from diffusiongemma_jax.core.identity import package_fingerprint
from diffusiongemma_jax.data.batches import Example
from diffusiongemma_jax.data.encoding import Encoder, Tokenised
from diffusiongemma_jax.data.files import extension, open_bytes
from diffusiongemma_jax.data.notes import Notes
from diffusiongemma_jax.tasks import Problem
from diffusiongemma_jax.text.images import PromptImage

# One entry for each record or document: where its tokens and its details are, and its `Hashes`.
_SPANS = [(name, "<i8") for name in ("start", "prompt", "reply", "details_start", "details_size")]
_ENTRY = np.dtype([*_SPANS, ("key", "<u8"), ("question", "<u8"), ("follow_up", "<u8", 2)])
_ARRAYS = {"tokens": np.dtype("<i4"), "index": _ENTRY, "details": np.dtype("u1")}
_BLOCK_BYTES = 1 << 14
_ENTRIES_AT_ONCE = 1 << 16
_SECONDS_BETWEEN_LINES = 20
_TOKENS_WORTH_A_LINE = 100_000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TokenFile:
    """One data file's folder in the cache, and its summary."""

    file: str
    folder: Path
    holds_documents: bool
    entries: int
    empty: int  # prompts or responses, which are kept, or documents, which are not
    highest_token: int
    images: int  # the most in one entry
    fingerprint: str  # of the text that was read, however the file was saved
    notes: dict[str, int]

    def read(self, name: str, start: int, count: int) -> np.ndarray:
        """`count` items of one of the arrays. Each read opens its file, so thousands of shards hold no descriptors."""
        dtype = _ARRAYS[name]
        begin = int(start) * dtype.itemsize
        first_block = begin // _BLOCK_BYTES
        blocks = -(-(begin + int(count) * dtype.itemsize) // _BLOCK_BYTES) - first_block
        with (self.folder / name).open("rb") as array, (self.folder / f"{name}.crc").open("rb") as crcs:
            array.seek(first_block * _BLOCK_BYTES)
            crcs.seek(4 * first_block)
            content = [array.read(_BLOCK_BYTES) for _ in range(blocks)]
            is_whole = b"".join(map(_crc, content)) == crcs.read(4 * blocks)
        if not is_whole:  # A disk can decay without changing a file's times, and a launch does not notice that.
            (self.folder / checksums.MANIFEST).unlink(missing_ok=True)
            raise OSError(f"The token cache is damaged at {array.name}. Run the same command again to rebuild it.")
        return np.frombuffer(b"".join(content), dtype, count, begin % _BLOCK_BYTES)


class TokenStore:
    """A source's token files as one, with their entries numbered from 0."""

    def __init__(self, files: Sequence[TokenFile]) -> None:
        self.files = files
        self._firsts = [0, *itertools.accumulate(file.entries for file in files)]

    def __len__(self) -> int:
        return self._firsts[-1]

    def scan(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """All the entries with their numbers, some at a time."""
        for file, first in zip(self.files, self._firsts, strict=False):
            for offset in range(0, file.entries, _ENTRIES_AT_ONCE):
                entries = file.read("index", offset, min(_ENTRIES_AT_ONCE, file.entries - offset))
                yield first + offset + np.arange(len(entries)), entries

    def entry(self, number: int) -> tuple[TokenFile, Any]:
        """The file that holds an entry, and its line of the index."""
        index = bisect.bisect_right(self._firsts, number) - 1
        return self.files[index], self.files[index].read("index", number - self._firsts[index], 1)[0]

    def tokens(self, number: int, start: int, stop: int) -> np.ndarray:
        """Some of an entry's tokens, counted from the start of its prompt."""
        file, entry = self.entry(number)
        return file.read("tokens", entry["start"] + start, min(stop, entry["prompt"] + entry["reply"]) - start)

    def record(self, number: int, reply_tokens: int) -> Tokenised:
        """A record's entry, with its reply cut at `reply_tokens`."""
        file, entry = self.entry(number)
        tokens = file.read("tokens", entry["start"], entry["prompt"] + min(entry["reply"], reply_tokens))
        details = file.read("details", entry["details_start"], entry["details_size"])
        line, images, problem, for_rewards = json.loads(details.tobytes())
        prompt, reply = np.split(tokens, [entry["prompt"]])
        example = Example(prompt, reply, tuple(PromptImage(*image) for image in images))
        return Tokenised(file.file + line, example, problem and Problem(*problem), for_rewards)


def on_disk(pieces: Iterable[np.ndarray], folder: Path) -> np.ndarray:
    """Whole numbers, mapped from a nameless file: one for each entry would otherwise make memory grow with the data."""
    with tempfile.TemporaryFile(dir=folder) as file:
        file.writelines(piece.astype(np.int64).tobytes() for piece in pieces)
        file.flush()
        return np.memmap(file, np.int64, "r") if file.tell() else np.zeros(0, np.int64)


def token_file(file: str, encoder: Encoder, rules: str, cache: Path, task: str) -> TokenFile:
    """From `cache` if it is there. `rules` stands for all that `encoder` would do differently, with its `task`."""
    key = digest([package_fingerprint(), rules, extension(file), _content_digest(file)])
    folder = cache / key
    with filelock.FileLock(cache / f"{key}.lock"):
        if not _is_whole(folder):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            try:
                _write(file, encoder, folder)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
        summary = json.loads((folder / "summary").read_text())
        if summary["images"] or registry.has_read_files("task", task):
            # Images and a task's own files can change under a file that has not. So the folder is named for what it
            # holds, where `key` finds nothing, and each launch reads them.
            named = cache / digest([key, summary, *(file_digest(folder / name) for name in _ARRAYS)])
            if _is_whole(named):
                shutil.rmtree(folder)
            else:
                shutil.rmtree(named, ignore_errors=True)
                folder.rename(named)
            folder = named
    return TokenFile(file, folder, **summary)


def _is_whole(folder: Path) -> bool:
    """Checks every byte, except of large files that have not been written to since the last check."""
    try:
        manifest = checksums.read_manifest(folder / checksums.MANIFEST)
        checksums.check(folder, manifest or {}, remember=True)
    except checksums.Damage as error:
        log.warning(f"The token cache is damaged, and is made again: in {folder}, {error}.")
        return False
    return manifest is not None


def _content_digest(file: str) -> str:
    path = user_path(file)
    if path.exists() and not path.is_file():
        raise UsageError(f"{file} is a pipe or a device, and a run must be able to read its data again. Save it.")
    with open_bytes(file):  # It refuses a file that cannot be read.
        return file_digest(path)


def _write(file: str, encoder: Encoder, folder: Path) -> None:
    """The manifest comes last, and marks the folder as whole."""
    with contextlib.ExitStack() as stack:
        arrays = {name: stack.enter_context((folder / name).open("wb")) for name in _ARRAYS}
        summary = _write_arrays(file, encoder, **arrays)
    (folder / "summary").write_text(json.dumps(summary))
    for name in _ARRAYS:
        with (folder / name).open("rb") as array, (folder / f"{name}.crc").open("wb") as crcs:
            while block := array.read(_BLOCK_BYTES):
                crcs.write(_crc(block))
    checksums.seal(folder)


def _write_arrays(file: str, encoder: Encoder, tokens: BinaryIO, index: BinaryIO, details: BinaryIO) -> dict[str, Any]:
    """Returns the fields of the `TokenFile`."""
    summary = {"holds_documents": False, "entries": 0, "empty": 0, "highest_token": 0, "images": 0}
    notes = Notes()
    content = hashlib.sha256()
    start = written = 0  # in tokens
    last_line = time.monotonic()
    for item in encoder.encode(file, notes):
        summary["holds_documents"] = item.is_document
        summary["empty"] += item.is_blank
        if item.is_document and item.is_blank:
            continue
        place, example, problem, for_rewards = item.tokenised
        if written == start:  # The entry's first piece.
            prompt_tokens = 1 if item.is_document else len(example.prompt)
            hashes = item.hashes
        ids = np.concatenate([example.prompt, example.reply]).astype(_ARRAYS["tokens"])
        tokens.write(ids.tobytes())
        written += len(ids)
        content.update(item.content.encode(errors="surrogatepass"))
        summary["highest_token"] = max(summary["highest_token"], int(ids.max(initial=0)))
        summary["images"] = max(summary["images"], len(example.images))
        if item.is_last:
            rest = json.dumps([place.removeprefix(file), example.images, problem, for_rewards]).encode()
            entry = (start, prompt_tokens, written - start - prompt_tokens, details.tell(), len(rest), *hashes)
            index.write(np.array(entry, _ENTRY).tobytes())
            details.write(rest)
            summary["entries"] += 1
            start = written
        if time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            log.info(f"Tokenising {file}: {written:,} tokens so far.")
            last_line = time.monotonic()
    if written >= _TOKENS_WORTH_A_LINE:
        log.info(f"Tokenised {file}: {written:,} tokens.")
    return {**summary, "fingerprint": content.hexdigest(), "notes": notes}


def _crc(block: bytes) -> bytes:
    return zlib.crc32(block).to_bytes(4, "little")


def digest(value: object) -> str:
    """The SHA-256 of a value's JSON."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
