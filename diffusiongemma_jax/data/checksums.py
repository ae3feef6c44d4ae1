"""Files of numbers with a CRC-32 for each block, so that a small read can be checked without the rest."""

import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

_BLOCK = 1 << 14
_CRC = np.dtype("<u4")


class DamagedError(OSError):
    """A file does not hold what was written."""


def seal(path: Path) -> None:
    """Writes the checksums of a finished file beside it."""
    np.fromiter(_checksums(path), _CRC).tofile(_beside(path))


def verify(path: Path) -> None:
    if np.fromiter(_checksums(path), _CRC).tobytes() != _beside(path).read_bytes():
        raise DamagedError(f"{path} does not match its checksums")


def read(path: Path, dtype: np.dtype, start: int, count: int) -> np.ndarray:
    """`count` items from the item `start`."""
    begin = int(start) * dtype.itemsize
    end = begin + int(count) * dtype.itemsize
    first, stop = begin // _BLOCK, -(-end // _BLOCK)
    content = _read_bytes(path, first * _BLOCK, stop * _BLOCK)
    found = [zlib.crc32(content[offset : offset + _BLOCK]) for offset in range(0, (stop - first) * _BLOCK, _BLOCK)]
    if np.array(found, _CRC).tobytes() != _read_bytes(_beside(path), first * _CRC.itemsize, stop * _CRC.itemsize):
        raise DamagedError(f"{path} does not match its checksums")
    return np.frombuffer(content, dtype, count, begin - first * _BLOCK)


def _read_bytes(path: Path, begin: int, end: int) -> bytes:
    with path.open("rb") as file:
        file.seek(begin)
        return file.read(end - begin)


def _checksums(path: Path) -> Iterator[int]:
    with path.open("rb", buffering=64 * _BLOCK) as file:
        while block := file.read(_BLOCK):
            yield zlib.crc32(block)


def _beside(path: Path) -> Path:
    return path.with_suffix(".crc")
