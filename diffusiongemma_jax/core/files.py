"""Small file operations that every store needs to get right."""

import errno
import hashlib
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from diffusiongemma_jax.core import buckets
from diffusiongemma_jax.core.errors import UsageError, brief

_SAMPLE_BYTES = 1 << 16
_SAMPLES = 1024


def user_path(text: str | os.PathLike[str]) -> Path:
    """Expands `~`, which a shell leaves alone in `--flag=~/x`. Unlike pathlib, it lets an unknown user pass."""
    if re.match(r"[a-z][a-z0-9]+://", os.fspath(text)):
        raise UsageError(f"{text} is a URL, and only a run directory may be one, at gs://. Use a path on a disk.")
    return Path(os.path.expanduser(text))


def run_path(text: str | os.PathLike[str]) -> Path:
    return buckets.bucket_path(text) if buckets.in_bucket(text) else user_path(text)


def cache_folder(name: str) -> Path:
    root = user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    if root.parts[0] == "~":
        raise OSError(errno.ENOENT, "There is no home folder")
    return root / "diffusiongemma-jax" / name


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path}: {brief(error)}. Restore it or fetch it again.") from error
    if not isinstance(value, dict):
        raise UsageError(f"{path} should hold a JSON object. Restore it or fetch it again.")
    return value


def json_lines(rows: Iterable[Any]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def write_atomically(path: Path, text: str) -> None:
    """Leaves either the old contents or the new, whenever the process dies."""
    if buckets.in_bucket(path):
        path.write_bytes(text.encode())  # An object appears whole or not at all.
        return
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("w", encoding="utf-8", newline="") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def fingerprint_weights(paths: Iterable[Path]) -> str:
    """Hashes files whole up to 64 MiB, and larger ones at 1,024 evenly spaced places: checkpoints are 50 GB."""
    digest = hashlib.sha256()
    for path in sorted(paths):
        size = buckets.size_of(path)
        digest.update(size.to_bytes(8, "little"))
        for span in buckets.read_spans(path, range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)), _SAMPLE_BYTES):
            digest.update(span)
    return digest.hexdigest()


def read_optional(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.exists() else {}
