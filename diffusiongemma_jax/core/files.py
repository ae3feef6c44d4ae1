"""Small file operations that every store needs to get right."""

import contextlib
import errno
import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from diffusiongemma_jax.core import buckets
from diffusiongemma_jax.core.errors import UsageError, brief

_BLOCK_BYTES = 16 << 20
_SETTLED_SECONDS = 2  # A file system's clock may be this coarse, so a newer file could change and keep its times.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def user_path(text: str | os.PathLike[str]) -> Path:
    """Expands `~`, which a shell leaves alone in `--flag=~/x`. Unlike pathlib, it lets an unknown user pass."""
    if re.match(r"[a-z][a-z0-9]+://", os.fspath(text)):
        raise UsageError(f"{text} is a URL, and only a run directory may be one, at gs://. Use a path on a disk.")
    return Path(os.path.expanduser(text))


def run_path(text: str | os.PathLike[str]) -> Path:
    """A run directory, on a disk or at gs://."""
    return buckets.bucket_path(text) if buckets.in_bucket(text) else user_path(text)


def cache_folder(name: str) -> Path:
    """One of this package's folders in the user's cache. It may not exist yet."""
    root = user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    if root.parts[:1] == ("~",):
        raise OSError(errno.ENOENT, "There is no home folder")
    return root / "diffusiongemma-jax" / name


def read_json_object(path: Path) -> dict[str, Any]:
    """Refuses a file that is missing or damaged, by its name."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path}: {brief(error)}. Restore it or fetch it again.") from error
    if not isinstance(value, dict):
        raise UsageError(f"{path} should hold a JSON object. Restore it or fetch it again.")
    return value


def json_lines(rows: Iterable[Any]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def write_atomically(path: Path, content: str | bytes) -> None:
    """Leaves either the old contents or the new, whenever the process dies."""
    data = content.encode() if isinstance(content, str) else content
    if buckets.in_bucket(path):
        path.write_bytes(data)  # An object appears whole or not at all.
        return
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:  # A failed write names no file.
        with contextlib.suppress(OSError):
            partial.unlink()
        raise OSError(error.errno, error.strerror, str(path)) from error
    partial.replace(path)


def lack_of_room(error: BaseException) -> str:
    """The system's words for a full disk, if `error` has them. TensorStore and safetensors only quote them."""
    return next((words for words in map(os.strerror, _NO_ROOM) if words in str(error)), "")


def file_digest(path: Path) -> str:
    """A hash of every byte of a file on a disk. It is taken on all the cores, and a large file's is `remembered`."""
    return remembered(_hash_blocks, path)


def _hash_blocks(path: Path) -> str:
    def hash_block(offset: int) -> bytes:
        (block,) = buckets.read_spans(path, [offset], _BLOCK_BYTES)
        return hashlib.sha256(block).digest()

    with ThreadPoolExecutor() as pool:
        blocks = pool.map(hash_block, range(0, path.stat().st_size, _BLOCK_BYTES))
        return hashlib.sha256(b"".join(blocks)).hexdigest()


def remembered(measure: Callable[[Path], str], path: Path) -> str:
    """`measure(path)`, kept in the user's cache until the file is next written. No program can set back its ctime."""
    if buckets.in_bucket(path):
        return measure(path)
    about = path.stat()
    has_settled = time.time() - about.st_ctime >= _SETTLED_SECONDS
    if about.st_size < _BLOCK_BYTES or not has_settled or os.name == "nt":  # There, ctime is the time of creation.
        return measure(path)
    key = measure.__name__, str(path.resolve()), about.st_ino, about.st_size, about.st_mtime_ns, about.st_ctime_ns
    name = hashlib.sha256(repr(key).encode()).hexdigest()
    with contextlib.suppress(OSError, ValueError):
        value, check = json.loads((cache_folder("digests") / name).read_bytes())
        if check == hashlib.sha256(str(value).encode()).hexdigest():
            return value
    value = measure(path)
    with contextlib.suppress(OSError):  # Without a cache, it is measured each time.
        cache_folder("digests").mkdir(parents=True, exist_ok=True)
        (cache_folder("digests") / name).write_text(json.dumps([value, hashlib.sha256(value.encode()).hexdigest()]))
    return value


def read_optional(path: Path) -> dict[str, Any]:
    """`read_json_object`, or nothing if there is no such file."""
    return read_json_object(path) if path.exists() else {}
