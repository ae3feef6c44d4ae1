"""Swappable parts, registered by name. A run stores a part's name and arguments, never its code."""

import ast
import contextlib
import dataclasses
import functools
import hashlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

from diffusiongemma_jax.core.errors import UsageError, brief, unknown
from diffusiongemma_jax.core.files import user_path
from diffusiongemma_jax.core.schema import parse

Part = TypeVar("Part", bound=Callable[..., Any])

_KINDS = ("schedule", "times", "corruption", "loss", "optimizer", "accept", "stop", "task", "reward")
_PARTS: dict[str, dict[str, Any]] = {kind: {} for kind in _KINDS}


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
        if name in _PARTS[kind] and (_is_built_in(part) or _is_built_in(_PARTS[kind][name])):
            raise UsageError(f"The {kind} name {name!r} is built in. Register yours under another.")
        _PARTS[kind][name] = part
        return part

    return add


def names(kind: str) -> list[str]:
    return sorted(_PARTS[kind])


def lookup(kind: str, name: str) -> Any:
    if name not in _PARTS[kind]:
        raise unknown(kind, name, _PARTS[kind], "A part of your own needs --plugin=FILE.py.")
    return _PARTS[kind][name]


def build(kind: str, name: str, arguments: Mapping[str, Any], key: str) -> Any:
    """The part `name`, made from `arguments`. `key` is where the user gave them, for messages."""
    return parse(lookup(kind, name), arguments, key + ".")


def source_fingerprint(kind: str, name: str) -> str | None:
    """A hash of the file that defines a user's part, or in a notebook of its own code; None for a built-in one."""
    part = lookup(kind, name)
    file = getattr(sys.modules.get(_module_of(part)), "__file__", None)
    if _is_built_in(part):
        return None
    if file is None or not Path(file).is_file():
        return hashlib.sha256(code.encode()).hexdigest() if (code := _own_code(part)) else None
    return hashlib.sha256(_without_config(Path(file).read_bytes().replace(b"\r\n", b"\n"))).hexdigest()


def source_fingerprints(parts: Iterable[tuple[str, str | None]]) -> dict[str, str]:
    """Of those among `parts`, each a kind and a name, that are the user's."""
    sources = {f"the {kind} {name!r}": source_fingerprint(kind, name) for kind, name in parts if name}
    return {part: source for part, source in sources.items() if source}


def _own_code(part: Any) -> str:
    """Python can find a function's source in a notebook's cell, and not a class's."""
    texts = []
    for member in vars(part).values() if isinstance(part, type) else [part]:
        if inspect.isfunction(member) and member.__module__ == _module_of(part):
            with contextlib.suppress(OSError):  # as for what `dataclass` writes
                texts.append(inspect.getsource(member))
    defaults = [repr(field.default) for field in dataclasses.fields(part)] if dataclasses.is_dataclass(part) else []
    return "".join(texts and texts + [default for default in defaults if " at 0x" not in default])


def _without_config(source: bytes) -> bytes:
    """Leaves out a `get_config` that cannot affect a part, so that adding a seed to a study repeats nothing."""
    try:
        statements = ast.parse(source).body
    except SyntaxError:
        return source
    function = next((one for one in statements if isinstance(one, ast.FunctionDef) and one.name == "get_config"), None)
    if function is None:
        return source
    elsewhere = [node for one in statements if one is not function for node in ast.walk(one)]
    defined = {node.name for node in statements if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    defined |= {node.id for node in elsewhere if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    inside = list(ast.walk(function))[1:]
    read = {node.id for node in inside if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    own = {node.id for node in inside if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    defines = any(isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Lambda | ast.Global) for node in inside)
    is_called = any(isinstance(node, ast.Name) and node.id == "get_config" for node in elsewhere)
    if defines or is_called or (read - own) & (defined | {"globals"}):
        return source
    lines = source.split(b"\n")
    return b"\n".join(lines[: function.lineno - 1] + lines[function.end_lineno :])


def _is_built_in(part: Any) -> bool:
    return _module_of(part).startswith("diffusiongemma_jax.")


def _module_of(part: Any) -> str:
    return _module_of(part.func) if isinstance(part, functools.partial) else part.__module__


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
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    code = call_user_code(path.read_bytes, file) if source is None else source
    _USER_FILES[name] = UserFile(str(path), code.hex())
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
