"""The user's own modules: which ones a file imports, and the source that this process runs for each.

That source can differ from the file's. A module stays loaded after an edit, and Python's cached bytecode misses an
edit that keeps a file's size within the same second.
"""

import ast
import contextlib
import functools
import importlib.util
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from diffusiongemma_jax.core import opened_files
from diffusiongemma_jax.core.errors import UsageError

_PACKAGE = __name__.partition(".")[0]
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_LOADED: dict[int, tuple[ModuleSpec, bytes]] = {}  # by the id of the spec, which `importlib.reload` makes anew


class Module(NamedTuple):
    """A module that has been loaded, or that an import inside a function would load."""

    spec: ModuleSpec
    source: bytes
    namespace: Mapping[str, Any]  # empty until it is loaded


class _FromSource(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        source = self.get_data(self.path)
        spec = _loaded_spec(fullname)
        if spec is not None:
            remember(spec, source)
        return self.source_to_code(source, self.path)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec and spec.origin and type(spec.loader) is SourceFileLoader and is_own(spec):
            spec.loader = _FromSource(name, spec.origin)
        return spec


def import_from_source() -> None:
    """From here on, the user's modules are compiled from their files, and the source of each is remembered."""
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)


def remember(spec: ModuleSpec, source: bytes) -> None:
    """Notes what was run for a module."""
    _LOADED[id(spec)] = spec, source


def forget_edited() -> None:
    """Unloads the user's modules that have been edited, and those that import them, so that importing runs the edit."""
    loaded = [vars(sys.modules[spec.name]) for spec, _ in list(_LOADED.values()) if _loaded_spec(spec.name) is spec]
    modules = list(filter(None, map(of_namespace, loaded)))
    if not any(map(_is_edited, modules)):
        return
    stale = {module.spec.name.partition(".")[0] for module in modules if any(map(_is_edited, reachable([module])))}
    for name in list(sys.modules):
        if name.partition(".")[0] in stale and not name.startswith(("__main__", "_user_")):
            del sys.modules[name]
    importlib.invalidate_caches()


def _loaded_spec(name: str) -> ModuleSpec | None:
    return getattr(sys.modules.get(name), "__spec__", None)


def _is_edited(module: Module) -> bool:
    """An edit to a file that it has read counts too."""
    path = Path(str(module.spec.origin))
    return not path.is_file() or path.read_bytes() != module.source or opened_files.is_outdated(module.namespace)


def is_own(spec: ModuleSpec) -> bool:
    """Whether it is a file outside the standard library, the installed packages and this one."""
    if not spec.origin or not spec.has_location or spec.name.partition(".")[0] == _PACKAGE:
        return False
    path = Path(spec.origin)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    is_standard = spec.name.partition(".")[0] in sys.stdlib_module_names and path.is_relative_to(_STANDARD_LIBRARY)
    return not (is_installed or is_standard)


def of_namespace(namespace: Mapping[str, Any]) -> Module | None:
    """The loaded module that has these globals. None if it has no file, as in a notebook."""
    spec = namespace.get("__spec__") or _script_spec(namespace.get("__name__"), namespace.get("__file__"))
    if spec is None:
        return None
    if id(spec) not in _LOADED:
        if not spec.origin or not Path(spec.origin).is_file():
            return None
        source = Path(spec.origin).read_bytes()
        _refuse_old_bytecode(spec, source)
        remember(spec, source)
    return Module(spec, _LOADED[id(spec)][1], namespace)


@functools.cache
def _script_spec(name: str, file: str | None) -> ModuleSpec | None:
    return importlib.util.spec_from_file_location(name, file, loader=_FromSource(name, file)) if file else None


def _refuse_old_bytecode(spec: ModuleSpec, source: bytes) -> None:
    """For a module that was imported before `import_from_source`."""
    loader = spec.loader
    if type(loader) is not SourceFileLoader or not spec.cached or not Path(spec.cached).exists():
        return
    with contextlib.suppress(SyntaxError):
        if loader.get_code(loader.name) != loader.source_to_code(source, loader.path):
            raise UsageError(f"Python ran {spec.cached}, which predates the last edit of {spec.origin}. Delete it.")


def reachable(roots: Iterable[Module]) -> list[Module]:
    """`roots`, and the user's modules that they import, directly or not. Nothing is run to find them."""
    found: dict[tuple[str | None, bytes], Module] = {}
    waiting = list(roots)
    while waiting:
        module = waiting.pop()
        key = module.spec.origin, module.source
        if key not in found:
            found[key] = module
            folder = Path(str(module.spec.origin)).parent
            waiting += imported_by(without_config(module.source), module.spec.parent or "", folder)
            waiting += defining(_globals_of(module))
    return list(found.values())


def _globals_of(module: Module) -> list[Any]:
    """They show an import whose name was computed. A package's submodules are there whoever imported them."""
    prefix = module.spec.name + "."
    values = list(module.namespace.values())
    return [value for value in values if not (type(value) is ModuleType and value.__name__.startswith(prefix))]


def defining(values: Iterable[Any]) -> Iterator[Module]:
    """The user's modules that are among `values`, or that define the functions and classes among them."""
    for value in values:
        kind = type(value)  # `isinstance` would wake a lazy proxy.
        if issubclass(kind, ModuleType):
            namespace = vars(value)
        elif kind is FunctionType:
            namespace = getattr(inspect.unwrap(value), "__globals__", {})
        elif issubclass(kind, type):
            namespace = getattr(sys.modules.get(value.__module__), "__dict__", {})
        else:
            continue
        spec = namespace.get("__spec__")
        if spec and is_own(spec):
            yield from filter(None, [of_namespace(namespace)])


def imported_by(source: bytes | str, package: str, folder: Path) -> Iterator[Module]:
    """The user's modules that `source` imports anywhere. It may put its own `folder` on the path when it runs."""
    for name in _imported_names(source, package):
        spec = None
        parts = name.split(".")
        for depth in range(1, len(parts) + 1):
            spec = _find(".".join(parts[:depth]), spec, folder)
            if spec is None or (spec.has_location and not is_own(spec)):
                break
            if not is_own(spec):  # A namespace package has no file.
                continue
            if _loaded_spec(spec.name) is spec:
                yield from filter(None, [of_namespace(vars(sys.modules[spec.name]))])
            else:
                yield Module(spec, Path(str(spec.origin)).read_bytes(), {})


def _find(name: str, parent: ModuleSpec | None, folder: Path) -> ModuleSpec | None:
    """Unlike `importlib.util.find_spec`, it does not import the parent."""
    if name in sys.modules:
        return _loaded_spec(name)
    if parent is None:
        return importlib.util.find_spec(name) or PathFinder.find_spec(name, [str(folder)])
    # By its last word, because a namespace package with a dotted name looks for its parent in `sys.modules`.
    spec = PathFinder.find_spec(name.rpartition(".")[2], list(parent.submodule_search_locations or ()))
    if spec is not None:
        spec.name = name
    return spec


def _imported_names(source: bytes | str, package: str) -> Iterator[str]:
    """With every name in `from a import b`, since `b` may be a module."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # as for a compiled extension
        return
    for node in ast.walk(tree):
        names: list[str] = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parent = "." * node.level + (f"{node.module}." if node.module else "")
            names = [parent + alias.name for alias in node.names]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            names = [str(argument.value) for argument in node.args[:1] if isinstance(argument, ast.Constant)]
        for name in filter(None, names):
            with contextlib.suppress(ImportError):  # a relative import outside a package
                yield importlib.util.resolve_name(name, package)


def without_config(source: bytes) -> bytes:
    """Leaves out a `get_config` that cannot affect a component, so that adding a seed to a study repeats nothing."""
    source = source.replace(b"\r\n", b"\n")
    try:
        statements = ast.parse(source).body
    except (SyntaxError, ValueError):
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
