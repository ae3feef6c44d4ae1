"""Fills an empty folder so that, however the process ends, the folder is whole or the same command can start again."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.files import lack_of_room, write_atomically

_STAGING = "unfinished-export"
_MOVED = "moved.json"  # the entries that are being moved up into the folder
_LAST = ("config.json", "adapter_config.json")  # A folder that has either is whole.


def check_empty(target: Path) -> None:
    """What an unfinished export left does not count."""
    if not target.exists():
        return
    if not target.is_dir() or {entry.name for entry in target.iterdir()} - {_STAGING, *_half_moved(target)}:
        raise UsageError(f"{target} exists and is not an empty folder. Choose another, as nothing is overwritten.")


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Gives a folder to write in. Its entries move to `target` at the end."""
    staging = target / _STAGING
    try:
        with _hold(staging):
            check_empty(target)  # Another export may have finished since the first look.
            _clear(target)
            (staging / "files").mkdir()
            yield staging / "files"
            names = sorted((entry.name for entry in (staging / "files").iterdir()), key=lambda name: name in _LAST)
            write_atomically(staging / _MOVED, json.dumps(names))
            for name in names:
                (staging / "files" / name).rename(target / name)
    except Exception as error:
        cause = lack_of_room(error)
        if cause:
            raise OSError(f"Cannot write to {target}: {cause}. Make room, or choose another folder.") from error
        raise


@contextlib.contextmanager
def _hold(staging: Path) -> Iterator[None]:
    """The system frees a dead process's lock."""
    lock = filelock.FileLock(staging / ".lock", timeout=0)
    try:
        staging.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout as error:
        raise UsageError(f"Another process is exporting to {staging.parent}. Choose another folder.") from error
    except OSError as error:
        raise UsageError(f"Cannot write to {staging.parent}: {error.strerror}. Choose another folder.") from error
    try:
        yield
    finally:
        try:
            _clear(staging.parent)
        finally:
            lock.release()
        shutil.rmtree(staging, ignore_errors=True)


def _half_moved(target: Path) -> list[str]:
    moved = target / _STAGING / _MOVED
    is_whole = any((target / name).exists() for name in _LAST)
    return json.loads(moved.read_bytes()) if moved.exists() and not is_whole else []


def _clear(target: Path) -> None:
    names = _half_moved(target)
    for entry in [entry for entry in target.iterdir() if entry.name in names]:
        if entry.is_dir():
            shutil.rmtree(entry)
        else:
            entry.unlink()
    (target / _STAGING / _MOVED).unlink(missing_ok=True)
    shutil.rmtree(target / _STAGING / "files", ignore_errors=True)
