"""Checksums of what is stored: CRC-32C, which no single changed byte escapes.

It runs at the speed of memory, and Cloud Storage keeps one for each object, so a bucket's files need not be fetched.
"""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import google_crc32c

from diffusiongemma_jax.core import buckets
from diffusiongemma_jax.core.errors import brief
from diffusiongemma_jax.core.files import remembered, write_atomically

MANIFEST = "checksums.json"
_CHUNK_BYTES = 1 << 20  # From this size on, the library lets other threads run.
_LARGE_BYTES = 16 << 20

Checksums = dict[str, str]  # by a file's path in its folder


class Damage(Exception):
    """Says which file differs from what was stored, and how."""


def of_bytes(content: bytes) -> str:
    """The CRC and the size."""
    return _written(google_crc32c.value(content), len(content))


def of_file(path: Path) -> str:
    """As `of_bytes`."""
    stored = buckets.stored_crc(path) if buckets.in_bucket(path) else None
    if stored:
        return _written(*stored)
    crc = size = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            crc = google_crc32c.extend(crc, chunk)
            size += len(chunk)
    return _written(crc, size)


def _written(crc: int, size: int) -> str:
    return f"{crc:08x} {size}"


def of_files(folder: Path, names: Iterable[str], remember: bool = False) -> Checksums:
    """Several at once. `remember` trusts a file that has not been written to, and so misses a disk's decay."""

    def measure(name: str) -> str:
        try:
            return remembered(of_file, folder / name) if remember else of_file(folder / name)
        except FileNotFoundError as error:
            raise Damage(f"{name} is missing") from error

    ordered = sorted(names)
    with ThreadPoolExecutor() as pool:
        return dict(zip(ordered, pool.map(measure, ordered), strict=True))


def names_in(folder: Path) -> list[str]:
    """Of the files at any depth, without the hidden ones that a file manager leaves."""
    paths = (path for path in buckets.file_sizes(folder) if not path.name.startswith("."))
    return sorted(str(path.relative_to(folder).as_posix()) for path in paths)


def seal(folder: Path, to_come: Mapping[str, bytes] | None = None) -> None:
    """Writes the manifest of the files in `folder`, and of those that are `to_come`."""
    files = of_files(folder, names_in(folder)) | {name: of_bytes(content) for name, content in (to_come or {}).items()}
    write_manifest(folder / MANIFEST, files)


def write_manifest(path: Path, files: Checksums) -> None:
    """A manifest has a checksum of its own too."""
    write_atomically(path, sealed_json({"files": files}))


def read_manifest(path: Path) -> Checksums | None:
    """None where there is none, as in format version 1."""
    return read_sealed_json(path)["files"] if path.exists() else None


def check(folder: Path, expected: Checksums, remember: bool = False) -> None:
    """Raises `Damage` for the first file that is not as `expected`."""
    for name, found in of_files(folder, expected, remember).items():
        if found != expected[name]:
            raise Damage(f"{name} does not match its checksum")


@contextlib.contextmanager
def checking(folder: Path, expected: Checksums, share: Callable[[int], range] = range) -> Iterator[None]:
    """`check` around a read of the same files. Small ones go first, and a `share` of the large ones alongside."""
    large = sorted(name for name, checksum in expected.items() if int(checksum.split()[1]) >= _LARGE_BYTES)
    check(folder, {name: checksum for name, checksum in expected.items() if name not in large})
    own = [large[index] for index in share(len(large))]
    with ThreadPoolExecutor(1) as pool:
        checked = pool.submit(check, folder, {name: expected[name] for name in own})
        try:
            yield
        finally:
            checked.result()  # If the read failed too, this is why.


def check_folder(folder: Path) -> None:
    """All that `seal` found there."""
    check(folder, read_manifest(folder / MANIFEST) or {})


def sealed_json(value: Mapping[str, Any], indent: int | None = 2) -> str:
    """The JSON of `value`, with a last key `checksum`."""
    return json.dumps({**value, "checksum": of_bytes(json.dumps(value).encode())}, indent=indent) + "\n"


def read_sealed_json(path: Path, indent: int | None = 2) -> dict[str, Any]:
    """What `sealed_json` was given. Raises `Damage` unless every byte is as it wrote it."""
    content = path.read_bytes()
    try:
        value = {key: item for key, item in json.loads(content).items() if key != "checksum"}
    except (AttributeError, ValueError) as error:
        raise Damage(f"{path.name} cannot be read: {brief(error, 60)}") from error
    if sealed_json(value, indent).encode() != content:
        raise Damage(f"{path.name} does not match its checksum")
    return value
