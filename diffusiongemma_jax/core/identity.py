"""Fingerprints of the code that a result depends on: this package's, and the user's own."""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import json
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

from diffusiongemma_jax.core import user_modules
from diffusiongemma_jax.core.user_modules import Module

_ROOT = Path(__file__).resolve().parent.parent
# A config counts through the settings that it gives. These two are in the package only once it is installed.
_LEFT_OUT = ("configs", "launch")


@functools.cache
def package_fingerprint() -> str:
    """A hash of this package's source files, wherever it is installed."""
    files = {path.relative_to(_ROOT).as_posix(): path for path in _ROOT.rglob("*.py") if path.name[0] != "."}
    hashes = {
        name: _hash(path.read_bytes().replace(b"\r\n", b"\n"))
        for name, path in files.items()
        if name.partition("/")[0].removesuffix(".py") not in _LEFT_OUT
    }
    return _hash(json.dumps(hashes, sort_keys=True).encode())


def own_fingerprint(component: Any, namespace: Mapping[str, Any]) -> str | None:
    """A hash of the file that defines `component`, whose globals are `namespace`. In a notebook, of its own code."""
    module = user_modules.of_namespace(namespace)
    if module:
        return _hash_of(module)
    code = _own_code(component)
    return _hash(code.encode()) if code else None


def fingerprint(component: Any, namespaces: Sequence[Mapping[str, Any]]) -> str | None:
    """`own_fingerprint`, with all of the user's other code that it can reach. With none, the two are equal."""
    own = own_fingerprint(component, namespaces[0])
    modules, others = reached_by(component, namespaces)
    for module in modules:
        if _hash_of(module) != own:
            others.add(f"{_short_name(module)} {_hash_of(module)}")
    return _hash(json.dumps([own, sorted(others)]).encode()) if others else own


def reached_by(component: Any, namespaces: Sequence[Mapping[str, Any]]) -> tuple[list[Module], set[str]]:
    """The user's modules that `component` can reach, and as text what it uses from a notebook's other cells."""
    modules = [user_modules.of_namespace(namespace) for namespace in namespaces]
    roots = [module for module in modules if module]
    others: set[str] = set()
    if len(roots) < len(modules):
        for used in _used_in_notebook(component, namespaces[-1], seen=set()):
            if isinstance(used, Module):
                roots.append(used)
            else:
                others.add(used)
    return user_modules.reachable(roots), others


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _hash_of(module: Module) -> str:
    return _hash(user_modules.without_config(module.source))


def _short_name(module: Module) -> str:
    """The same wherever the files are. A file that the user ran, and did not import, may also be renamed."""
    return "" if module.spec.name.startswith(("__main__", "_user_")) else module.spec.name


def _functions_of(component: Any) -> list[Any]:
    members = vars(component).values() if isinstance(component, type) else [component]
    return [member for member in members if inspect.isfunction(member) and member.__module__ == component.__module__]


def _source_of(function: Any) -> str:
    with contextlib.suppress(OSError):  # as for what `dataclass` writes
        return inspect.getsource(function)
    return ""


def _own_code(component: Any) -> str:
    """Python can find a function's source in a notebook's cell, and not a class's."""
    code = "".join(map(_source_of, _functions_of(component)))
    defaults = (
        [repr(field.default) for field in dataclasses.fields(component)] if dataclasses.is_dataclass(component) else []
    )
    return code and code + "".join(default for default in defaults if " at 0x" not in default)


def _used_in_notebook(component: Any, namespace: Mapping[str, Any], seen: set[int]) -> Iterator[Module | str]:
    """The user's modules that `component` uses, and as text the functions, classes and constants of other cells."""
    if id(component) in seen:
        return
    seen.add(id(component))
    values: list[tuple[str, Any]] = []
    if isinstance(component, functools.partial):
        values += [("func", component.func), ("args", component.args), *component.keywords.items()]
    elif isinstance(component, type):
        values += [("base", base) for base in component.__bases__]
    for function in filter(_source_of, _functions_of(component)):
        yield from user_modules.imported_by(textwrap.dedent(_source_of(function)), "", Path.cwd())
        values += [(name, namespace[name]) for name in _names_in(function.__code__) if name in namespace]
    for name, value in values:
        if _is_constant(value):
            yield f"{name} = {value!r}"
        elif callable(value) and getattr(value, "__module__", None) == namespace.get("__name__"):
            inner = value if isinstance(value, type) else inspect.unwrap(value)
            if id(inner) not in seen:
                yield _own_code(inner)
                yield from _used_in_notebook(inner, namespace, seen)
        else:
            yield from user_modules.defining([value])


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _is_constant(value: Any) -> bool:
    """A list or a dictionary may be a cache or a log, which changes as the component runs."""
    return all(map(_is_constant, value)) if type(value) is tuple else type(value) in (bool, int, float, str, bytes)
