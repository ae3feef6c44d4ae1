"""Components, registered by name. A run stores a component's name and arguments, never its code."""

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

Component = TypeVar("Component", bound=Callable[..., Any])
Named = Iterable[tuple[str, str | None]]  # components, each as its kind and its name

_KINDS = "objective advantage policy_loss sampler accept stop family"
_KINDS += " schedule times corruption loss optimizer task reward writer"
_COMPONENTS: dict[str, dict[str, Any]] = {kind: {} for kind in _KINDS.split()}
# A stored run may have a user's own component under one of these built-in names.
_REPLACEABLE = {("task", "math"), ("accept", "psi"), ("accept", "remasking")}
_DEFINED_IN: dict[tuple[str, str], list[Mapping[str, Any]]] = {}  # the globals of the modules that made a user's


class UserFile(NamedTuple):
    """What another process needs to repeat a file's effects, even if it has been edited since."""

    path: str
    source: bytes
    config_arguments: Sequence[str] | None = None  # of `get_config`, if that was called


_USER_FILES: dict[str, UserFile] = {}  # by the name of the module


def register(kind: str, name: str) -> Callable[[Component], Component]:
    """A decorator that lets configs and flags choose a component by `name`.

    `kind` is `objective`, `advantage`, `policy_loss`, `sampler`, `accept`, `stop`, `family`, `schedule`, `times`,
    `corruption`, `loss`, `optimizer`, `task`, `reward` or `writer`. A reward is a function. Any other component is a
    dataclass, whose fields are its arguments.
    """
    if kind not in _COMPONENTS:
        raise unknown("kind of component", kind, _COMPONENTS)

    def add(component: Component) -> Component:
        if kind == "reward":
            if isinstance(component, type) or not callable(component) or "." in name:
                raise UsageError(f"The reward {name!r} must be a function, with no dot in its name.")
        elif not dataclasses.is_dataclass(component):
            raise UsageError(f"The {kind} {name!r} must be a dataclass. Put @register above its dataclass decorator.")
        # A user may define their own again, as in a notebook, but a built-in name keeps its meaning.
        is_taken = name in _COMPONENTS[kind] and (is_built_in(component) or is_built_in(_COMPONENTS[kind][name]))
        if is_taken and (kind, name) not in _REPLACEABLE:
            raise UsageError(f"The {kind} name {name!r} is built in. Register yours under another.")
        if not is_built_in(component):
            namespaces = _defining_namespaces(component, caller=sys._getframe(1).f_globals)
            user_modules.import_from_source()
            identity.fingerprint(component, namespaces)  # This reads its sources before they can be edited.
            _DEFINED_IN[kind, name] = namespaces
        _COMPONENTS[kind][name] = component
        return component

    return add


def names(kind: str) -> list[str]:
    """The registered names of one kind."""
    return sorted(_COMPONENTS[kind])


def lookup(kind: str, name: str) -> Any:
    """The registered class or function. A task can be named as a reward, unless a reward has its name."""
    known = _COMPONENTS["task"] | _COMPONENTS[kind] if kind == "reward" else _COMPONENTS[kind]
    if name not in known:
        raise unknown(kind, name, known, "A component of your own needs --plugin=FILE.py.")
    return known[name]


def build(kind: str, name: str, arguments: Mapping[str, Any], key: str) -> Any:
    """The component `name`, made from `arguments`. `key` is where the user gave them, for messages."""
    return parse(lookup(kind, name), arguments, key + ".")


def source_fingerprint(kind: str, name: str, alone: bool = False) -> str | None:
    """A hash of the file that defines a user's component, and of their modules that it imports. None if built in.

    `alone` leaves out those modules, as runs of format version 1 did.
    """
    component = lookup(kind, name)
    if is_built_in(component):
        return None
    namespaces = _defined_in(kind, name)
    return identity.own_fingerprint(component, namespaces[0]) if alone else identity.fingerprint(component, namespaces)


def source_fingerprints(components: Named, alone: bool = False) -> dict[str, str]:
    """The `source_fingerprint` of each of `components` that is the user's."""
    sources = {f"the {kind} {name!r}": source_fingerprint(kind, name, alone) for kind, name in components if name}
    return {label: source for label, source in sources.items() if source}


class Reach(NamedTuple):
    """The user's code that some components can run."""

    paths: list[str]  # of its files
    namespaces: list[Mapping[str, Any]]  # the globals of what has been loaded, a notebook's too


def reach(components: Named) -> Reach:
    """The user's code that `components` can run."""
    paths: set[str] = set()
    namespaces: list[Mapping[str, Any]] = []
    for kind, name in components:
        if name and not is_built_in(lookup(kind, name)):
            modules, _ = identity.reached_by(lookup(kind, name), _defined_in(kind, name))
            paths.update(os.path.realpath(str(module.spec.origin)) for module in modules)
            namespaces += _defined_in(kind, name)
            namespaces += [module.namespace for module in modules if module.namespace]
    return Reach(sorted(paths), list({id(namespace): namespace for namespace in namespaces}.values()))


def has_read_files(kind: str, name: str | None) -> bool:
    """Whether a user's component has read any in this process, so that its source does not say all that it does."""
    return any(map(opened_files.read_by, reach([(kind, name)]).namespaces))


def _defined_in(kind: str, name: str) -> list[Mapping[str, Any]]:
    return _DEFINED_IN[kind if name in _COMPONENTS[kind] else "task", name]


def is_built_in(component: Any) -> bool:
    """Whether this package defines it. An instance counts as its class does."""
    return _module_of(component).startswith("diffusiongemma_jax.")


def _module_of(component: Any) -> str:
    return _module_of(component.func) if isinstance(component, functools.partial) else component.__module__


def _defining_namespaces(component: Any, caller: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """A partial, a closure or a callable object gets its arguments from the module that registers it."""
    own = getattr(sys.modules.get(_module_of(component)), "__dict__", {})
    stands_alone = "<locals>" not in getattr(component, "__qualname__", "<locals>")
    return [own] if stands_alone or caller is own else [own, caller]


def user_files(components: Iterable[Any]) -> list[UserFile]:
    """The files that `run_user_file` ran to define `components`."""
    return [_USER_FILES[module] for module in sorted(_USER_FILES.keys() & set(map(_module_of, components)))]


def note_config_call(module: ModuleType, arguments: Sequence[str]) -> None:
    """Remembers how a user's `get_config` was called, so that a worker can repeat the call."""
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
    _USER_FILES[name] = UserFile(str(path), code)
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
