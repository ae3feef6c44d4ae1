"""Swappable parts, registered by name. A run stores a part's name and arguments, never its code."""

import dataclasses
import functools
import hashlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

from diffusiongemma_jax.core import identity, opened_files, user_modules
from diffusiongemma_jax.core.errors import UsageError, brief, unknown
from diffusiongemma_jax.core.files import user_path
from diffusiongemma_jax.core.schema import parse

Part = TypeVar("Part", bound=Callable[..., Any])

_KINDS = ("schedule", "times", "corruption", "loss", "optimizer", "accept", "stop", "task", "reward")
_PARTS: dict[str, dict[str, Any]] = {kind: {} for kind in _KINDS}
_YIELDING = {("task", "math")}  # A stored run may have a user's own part under this built-in name.
_DEFINED_IN: dict[tuple[str, str], list[dict[str, Any]]] = {}  # the globals of the modules that made a user's part


class UserFile(NamedTuple):
    """What another process needs to repeat a file's effects, even if it has been edited since."""

    path: str
    source: str  # in hexadecimal
    config_arguments: Sequence[str] | None = None  # of `get_config`, if that was called


_USER_FILES: dict[str, UserFile] = {}  # by the name of the module


def register(kind: str, name: str) -> Callable[[Part], Part]:
    """A decorator that lets configs and flags choose a part by `name`.

    A reward is a function. Any other part is a dataclass, whose fields are its arguments.
    """
    if kind not in _PARTS:
        raise unknown("kind of part", kind, _PARTS)

    def add(part: Part) -> Part:
        if kind == "reward":
            if isinstance(part, type) or not callable(part) or "." in name:
                raise UsageError(f"The reward {name!r} must be a function, with no dot in its name.")
        elif not dataclasses.is_dataclass(part):
            raise UsageError(f"The {kind} {name!r} must be a dataclass. Put @register above @flax.struct.dataclass.")
        # A user may define their own part again, as in a notebook, but a built-in name keeps its meaning.
        is_taken = name in _PARTS[kind] and (_is_built_in(part) or _is_built_in(_PARTS[kind][name]))
        if is_taken and (kind, name) not in _YIELDING:
            raise UsageError(f"The {kind} name {name!r} is built in. Register yours under another.")
        if not _is_built_in(part):
            _DEFINED_IN[kind, name] = _defining_namespaces(part, caller=sys._getframe(1).f_globals)
            user_modules.import_from_source()
            identity.part_fingerprint(part, _DEFINED_IN[kind, name])  # Its sources are read before they can be edited.
        _PARTS[kind][name] = part
        return part

    return add


def names(kind: str) -> list[str]:
    return sorted(_PARTS[kind])


def lookup(kind: str, name: str) -> Any:
    """Any task can be named as a reward. That gives its class, unless a reward has the name."""
    parts = _PARTS["task"] | _PARTS[kind] if kind == "reward" else _PARTS[kind]
    if name not in parts:
        raise unknown(kind, name, parts, "A part of your own needs --plugin=FILE.py.")
    return parts[name]


def build(kind: str, name: str, arguments: Mapping[str, Any], key: str) -> Any:
    """The part `name`, made from `arguments`. `key` is where the user gave them, for messages."""
    return parse(lookup(kind, name), arguments, key + ".")


def source_fingerprint(kind: str, name: str, alone: bool = False) -> str | None:
    """A hash of the file that defines a user's part, and of their own modules that it imports. None for a built-in one.

    `alone` leaves out those modules, as runs of format version 1 did.
    """
    part = lookup(kind, name)
    if _is_built_in(part):
        return None
    namespaces = _defined_in(kind, name)
    return identity.own_fingerprint(part, namespaces[0]) if alone else identity.part_fingerprint(part, namespaces)


def source_fingerprints(parts: Iterable[tuple[str, str | None]], alone: bool = False) -> dict[str, str]:
    """Of those among `parts`, each a kind and a name, that are the user's."""
    sources = {f"the {kind} {name!r}": source_fingerprint(kind, name, alone) for kind, name in parts if name}
    return {part: source for part, source in sources.items() if source}


class Reach(NamedTuple):
    """The user's code that some parts can run."""

    paths: list[str]  # of its files
    namespaces: list[Mapping[str, Any]]  # the globals of what has been loaded, a notebook's too


def reach(parts: Iterable[tuple[str, str | None]]) -> Reach:
    """Of those among `parts`, each a kind and a name, that are the user's."""
    paths: set[str] = set()
    namespaces: list[Mapping[str, Any]] = []
    for kind, name in parts:
        if name and not _is_built_in(lookup(kind, name)):
            modules, _ = identity.reached_by(lookup(kind, name), _defined_in(kind, name))
            paths.update(os.path.realpath(str(module.spec.origin)) for module in modules)
            namespaces += _defined_in(kind, name)
            namespaces += [module.namespace for module in modules if module.namespace]
    return Reach(sorted(paths), list({id(namespace): namespace for namespace in namespaces}.values()))


def has_read_files(kind: str, name: str | None) -> bool:
    """Whether a user's part has read any in this process, so that its source does not say all that it does."""
    return any(map(opened_files.read_by, reach([(kind, name)]).namespaces))


def _defined_in(kind: str, name: str) -> list[dict[str, Any]]:
    return _DEFINED_IN.get((kind if name in _PARTS[kind] else "task", name)) or [_namespace_of(lookup(kind, name))]


def _is_built_in(part: Any) -> bool:
    return _module_of(part).startswith("diffusiongemma_jax.")


def _module_of(part: Any) -> str:
    return _module_of(part.func) if isinstance(part, functools.partial) else part.__module__


def _namespace_of(part: Any) -> dict[str, Any]:
    return getattr(sys.modules.get(_module_of(part)), "__dict__", {})


def _defining_namespaces(part: Any, caller: dict[str, Any]) -> list[dict[str, Any]]:
    """A partial, a closure or a callable object gets its arguments from the module that registers it."""
    own = _namespace_of(part)
    stands_alone = "<locals>" not in getattr(part, "__qualname__", "<locals>")
    return [own] if stands_alone or caller is own else [own, caller]


def user_files(parts: Iterable[Any]) -> list[UserFile]:
    """The files that `run_user_file` ran to define `parts`."""
    return [_USER_FILES[module] for module in sorted(_USER_FILES.keys() & set(map(_module_of, parts)))]


def note_config_call(module: ModuleType, arguments: Sequence[str]) -> None:
    _USER_FILES[module.__name__] = _USER_FILES[module.__name__]._replace(config_arguments=arguments)


def run_user_file(file: str, source: bytes | None = None) -> ModuleType:
    """Imports a config or plugin that the user named. No other code is ever run."""
    path = user_path(file).resolve()
    name = "_user_" + hashlib.sha256(bytes(path)).hexdigest()[:12]
    spec = importlib.util.spec_from_file_location(name, path)
    if (source is None and not path.is_file()) or spec is None:
        raise UsageError(f"There is no Python file at {file}.")
    user_modules.forget_edited()
    user_modules.import_from_source()
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    code = call_user_code(path.read_bytes, file) if source is None else source
    _USER_FILES[name] = UserFile(str(path), code.hex())
    user_modules.remember(spec, code)
    # Compiled here, because cached bytecode misses an edit that keeps the file's size within the same second.
    call_user_code(lambda: exec(compile(code, path, "exec"), module.__dict__), file)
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
