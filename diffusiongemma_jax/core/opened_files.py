"""The files that the user's own code has opened in this process, as Python's audit events report them.

A file's name may be computed, so the source cannot tell which files a component reads. Only running it can.
"""

import dataclasses
import os
import stat
import sys
import sysconfig
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from diffusiongemma_jax.core.files import file_digest

_PACKAGE = str(Path(__file__).parent.parent) + os.sep
_SYSTEM = ("/dev/", "/proc/", "/sys/", sysconfig.get_path("stdlib") + os.sep)
_SOURCE_READERS = ("<frozen importlib._bootstrap>", "linecache.py")  # Code has a fingerprint of its own.

Stamp = tuple[int, int, int] | None  # None where there is no file


class _Read(NamedTuple):
    stamp: Stamp
    is_on_our_call: bool


@dataclasses.dataclass
class _Opened:
    namespace: Mapping[str, Any]  # held, so that no other gets its id
    read: dict[str, _Read] = dataclasses.field(default_factory=dict)  # by the name as it was given; the last read
    written: set[str] = dataclasses.field(default_factory=set)  # absolute


_OPENED: dict[int, _Opened] = {}  # by the id of a module's globals


def read_by(namespace: Mapping[str, Any]) -> dict[str, Stamp]:
    """The files that the module with these globals has read or tried to, each as it then was."""
    return {name: read.stamp for name, read in _opened(namespace).read.copy().items()}


def written_by(namespace: Mapping[str, Any]) -> set[str]:
    """Only while this package was running it. A script that edits a file between two sweeps is the user at work."""
    return _opened(namespace).written.copy()


def is_outdated(namespace: Mapping[str, Any]) -> bool:
    """Whether the module may hold the old content of a file that it read while this package was running it."""
    opened = _opened(namespace)
    return any(
        read.is_on_our_call and os.path.abspath(name) not in opened.written and stamp(name) != read.stamp
        for name, read in opened.read.copy().items()
    )


def stamp(name: str) -> Stamp:
    """What any write changes. It is quick enough to take at every read."""
    try:
        status = os.stat(name)
    except (OSError, ValueError):
        return None
    return (status.st_size, status.st_mtime_ns, status.st_ctime_ns) if stat.S_ISREG(status.st_mode) else None


def content(name: str) -> str:
    """A hash of the file. Empty if there is none to read."""
    return file_digest(Path(name)) if stamp(name) and os.access(name, os.R_OK) else ""


def _opened(namespace: Mapping[str, Any]) -> _Opened:
    return _OPENED.setdefault(id(namespace), _Opened(namespace))


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        _note(arguments[0], is_write=bool(arguments[2] & (os.O_WRONLY | os.O_RDWR)))
    elif event == "os.rename":  # as when a cache is saved atomically
        _note(arguments[1], is_write=True)


def _note(file: Any, is_write: bool) -> None:
    if isinstance(file, int) or _is_installed(os.fsdecode(file)):
        return
    name = os.fsdecode(file)
    for frame in _outwards(sys._getframe(1).f_back):  # from the one that opened the file
        source = frame.f_code.co_filename
        if source.startswith(_PACKAGE) or source.endswith(_SOURCE_READERS):
            return
        if _is_installed(source):
            continue
        if not is_write:
            _opened(frame.f_globals).read[name] = _Read(stamp(name), _is_our_call(frame))
        elif _is_our_call(frame):
            _opened(frame.f_globals).written.add(os.path.abspath(name))


def _is_installed(path: str) -> bool:
    return path.startswith(_SYSTEM) or "site-packages" in path or "dist-packages" in path


def _is_our_call(frame: FrameType) -> bool:
    """A component may start threads, while the main one waits inside this package."""
    main = sys._current_frames().get(threading.main_thread().ident or 0)
    is_main = threading.current_thread() is threading.main_thread()
    callers = [*_outwards(frame), *_outwards(None if is_main else main)]
    return any(caller.f_code.co_filename.startswith(_PACKAGE) for caller in callers)


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


sys.addaudithook(_on_event)  # On import, because a script may read its files before it registers a component.
