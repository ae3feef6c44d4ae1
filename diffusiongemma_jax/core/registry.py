"""Swappable parts, registered by name. A run stores a part's name and arguments, never its code."""

import dataclasses
import hashlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from diffusiongemma_jax.core.errors import UsageError, brief, unknown
from diffusiongemma_jax.core.files import user_path
from diffusiongemma_jax.core.schema import parse

Part = TypeVar("Part", bound=type)

_PARTS: dict[str, dict[str, type]] = {kind: {} for kind in ("schedule", "times", "optimizer", "accept", "stop", "task")}


def register(kind: str, name: str) -> Callable[[Part], Part]:
    """A class decorator that lets configs and flags choose a dataclass by `name`. Its fields are its arguments."""
    if kind not in _PARTS:
        raise unknown("kind of part", kind, _PARTS)

    def add(part: Part) -> Part:
        if not dataclasses.is_dataclass(part):
            raise UsageError(f"The {kind} {name!r} must be a dataclass. Put @register above @flax.struct.dataclass.")
        # A user may define their own part again, as in a notebook, but a built-in name keeps its meaning.
        if name in _PARTS[kind] and (_is_built_in(part) or _is_built_in(_PARTS[kind][name])):
            raise UsageError(f"The {kind} name {name!r} is built in. Register yours under another.")
        _PARTS[kind][name] = part
        return part  # type: ignore[return-value]

    return add


def names(kind: str) -> list[str]:
    return sorted(_PARTS[kind])


def lookup(kind: str, name: str) -> type:
    if name not in _PARTS[kind]:
        raise unknown(kind, name, _PARTS[kind], "A part of your own needs --plugin=FILE.py.")
    return _PARTS[kind][name]


def build(kind: str, name: str, arguments: Mapping[str, Any], key: str) -> Any:
    """The part `name`, made from `arguments`. `key` is where the user gave them, for messages."""
    return parse(lookup(kind, name), arguments, key + ".")


def source_fingerprint(kind: str, name: str) -> str | None:
    """A hash of the file that defines a user's part; None for a built-in one, or one with no file."""
    part = lookup(kind, name)
    file = getattr(sys.modules.get(part.__module__), "__file__", None)
    if _is_built_in(part) or file is None or not Path(file).is_file():
        return None
    return hashlib.sha256(Path(file).read_bytes().replace(b"\r\n", b"\n")).hexdigest()


def _is_built_in(part: type) -> bool:
    return part.__module__.startswith("diffusiongemma_jax.")


def run_user_file(file: str) -> ModuleType:
    """Imports a config or plugin that the user named. No other code is ever run."""
    path = user_path(file).resolve()
    name = "_user_" + hashlib.sha256(bytes(path)).hexdigest()[:12]
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None:
        raise UsageError(f"There is no Python file at {file}.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # Compiled here, because cached bytecode misses an edit that keeps the file's size within the same second.
    call_user_code(lambda: exec(compile(path.read_bytes(), path, "exec"), module.__dict__), file)
    return module


def call_user_code(function: Callable[[], Any], file: str) -> Any:
    """Calls into a user's `file`, and reports a failure by its line there."""
    try:
        return function()
    except Exception as error:
        path = str(user_path(file).resolve())
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
        place = f"{file}, line {lines[-1]}" if lines else file
        raise UsageError(f"{place}: {type(error).__name__}: {brief(error, 300)}") from error
