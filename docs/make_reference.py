"""Writes docs/reference.md from the docstrings of the names in each `__all__`. `python3 run.py docs` runs it.

It reads the source and imports nothing, so the page is the same under every version of JAX.
"""

import ast
import contextlib
import functools
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = "diffusiongemma_jax"
PAGE = ROOT / "docs" / "reference.md"
LINE_LENGTH = 100

INTRODUCTION = """\
# API reference

<!-- Made by `python3 run.py docs`. Edit the docstrings, and not this page. -->
<!-- fmt:off -->

These names are public and stable. [Python](python.md) shows how they fit together. A type such as
`Float[Array, "batch length"]` is a JAX array with those axes."""


class Definition(NamedTuple):
    """The statement that defines a public name: a class, a function or an assignment."""

    name: str
    module: str
    node: ast.stmt


@functools.cache
def source_of(module: str) -> str:
    path = ROOT.joinpath(*module.split("."))
    return (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text(encoding="utf-8")


@functools.cache
def tree_of(module: str) -> ast.Module:
    return ast.parse(source_of(module))


def name_of(node: ast.stmt) -> str | None:
    match node:
        case ast.ClassDef(name=name) | ast.FunctionDef(name=name):
            return name
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
    return None


def find(module: str, name: str) -> Definition:
    """Follows imports from `module` to the definition of `name`."""
    for node in reversed(tree_of(module).body):  # The last one, in case overloads come before it.
        if name_of(node) == name:
            return Definition(name, module, node)
    for imported in ast.walk(tree_of(module)):
        if isinstance(imported, ast.ImportFrom) and imported.module and imported.module.startswith(PACKAGE):
            for alias in imported.names:
                if (alias.asname or alias.name) == name:
                    return find(imported.module, alias.name)._replace(name=name)
    raise LookupError(f"{module} neither defines nor imports {name}.")


@functools.cache
def public_api() -> dict[str, list[Definition]]:
    """What each package with an `__all__` exports."""
    api = {}
    for folder in sorted(path.parent for path in (ROOT / PACKAGE).rglob("__init__.py")):
        package = ".".join(folder.relative_to(ROOT).parts)
        for node in tree_of(package).body:
            if isinstance(node, ast.Assign) and name_of(node) == "__all__":
                api[package] = [find(package, name) for name in ast.literal_eval(node.value)]
    return api


def docstring(definition: Definition) -> str:
    """An assignment's docstring is the string below it, or else the comment at the end of its line."""
    node = definition.node
    if isinstance(node, ast.ClassDef | ast.FunctionDef):
        return ast.get_docstring(node) or ""
    body = tree_of(definition.module).body
    match body[body.index(node) + 1 :]:
        case [ast.Expr(value=ast.Constant(value=str(text))), *_]:
            return "\n".join(line.strip() for line in text.strip().splitlines())
    return comments(definition.module, node)


def comments(module: str, node: ast.stmt) -> str:
    """Those on the lines just above a statement, and at the end of its last line."""
    lines = source_of(module).splitlines()
    found = [line.partition("  # ")[2] for line in lines[node.lineno - 1 : node.end_lineno]]
    for line in reversed(lines[: node.lineno - 1]):
        if not line.lstrip().startswith("# "):
            break
        found.insert(0, line.lstrip().removeprefix("# "))
    return " ".join(comment for comment in found if comment and not comment.startswith(("type: ", "noqa")))


def is_protocol(node: ast.stmt) -> bool:
    return isinstance(node, ast.ClassDef) and any(ast.unparse(base).startswith("Protocol") for base in node.bases)


@functools.cache
def protocol_methods() -> set[str]:
    """The names that a public protocol defines, or lists as optional in its docstring."""
    nodes = [definition.node for definitions in public_api().values() for definition in definitions]
    text = "\n".join(ast.unparse(node) for node in nodes if is_protocol(node))
    return set(re.findall(r"(?:def |`)(\w+)\(", text))


def inherited_names(definition: Definition) -> set[str | None]:
    """What a class's base classes in this package define."""
    names: set[str | None] = set()
    for base in getattr(definition.node, "bases", []):
        with contextlib.suppress(LookupError):  # It comes from another package.
            parent = find(definition.module, ast.unparse(base))
            names |= {*map(name_of, getattr(parent.node, "body", [])), *inherited_names(parent)}
    return names


def methods(definition: Definition) -> Iterator[Definition]:
    """A class's public methods and properties, but for overrides and implementations that have nothing to add."""
    described = inherited_names(definition) | protocol_methods()
    for node in definition.node.body if isinstance(definition.node, ast.ClassDef) else []:
        if not isinstance(node, ast.FunctionDef) or (node.name.startswith("_") and node.name != "__call__"):
            continue
        if is_protocol(definition.node) or ast.get_docstring(node) or node.name not in described:
            yield Definition(f"{definition.name}.{node.name}", definition.module, node)


def undocumented() -> Iterator[str]:
    """The public names that have no docstring. `__call__` needs none, since its class says what a call does."""
    for package, definitions in public_api().items():
        for definition in definitions:
            for member in (definition, *methods(definition)):
                if not docstring(member) and not member.name.endswith(".__call__"):
                    yield f"{package}.{member.name} ({member.module})"


def function_signature(name: str, node: ast.FunctionDef) -> str:
    returns = ast.unparse(node.returns) if node.returns else "None"
    if {"property", "functools.cached_property"} & set(map(ast.unparse, node.decorator_list)):
        return f"{name}: {returns}"
    arguments = [argument for argument in split_arguments(node.args) if argument not in ("self", "cls")]
    one_line = f"{name}({', '.join(arguments)}) -> {returns}"
    if len(one_line) <= LINE_LENGTH:
        return one_line
    return "\n".join([f"{name}(", *(f"    {argument}," for argument in arguments), f") -> {returns}"])


def split_arguments(arguments: ast.arguments) -> Iterator[str]:
    def written(argument: ast.arg, default: ast.expr | None) -> str:
        return ast.unparse(argument) + (f" = {ast.unparse(default)}" if default else "")

    positional = [*arguments.posonlyargs, *arguments.args]
    required = [None] * (len(positional) - len(arguments.defaults))
    yield from map(written, positional, [*required, *arguments.defaults])
    if arguments.vararg or arguments.kwonlyargs:
        yield "*" + (ast.unparse(arguments.vararg) if arguments.vararg else "")
    yield from map(written, arguments.kwonlyargs, arguments.kw_defaults)
    if arguments.kwarg:
        yield "**" + ast.unparse(arguments.kwarg)


def default_of(value: ast.expr | None) -> str | None:
    """A field's default, without the `field(...)` or `bounded(...)` around it."""
    if not isinstance(value, ast.Call) or not ast.unparse(value.func).endswith(("field", "bounded")):
        return ast.unparse(value) if value else None
    keywords = {keyword.arg: ast.unparse(keyword.value) for keyword in value.keywords}
    if "default_factory" in keywords:
        factory = keywords["default_factory"]
        return factory.removeprefix("lambda: ") if factory.startswith("lambda: ") else f"{factory}()"
    return ast.unparse(value.args[0]) if value.args else keywords.get("default")


def class_signature(module: str, node: ast.ClassDef) -> str:
    bases = ", ".join(map(ast.unparse, node.bases))
    lines = [f"class {node.name}({bases})" if bases else f"class {node.name}"]
    for field in node.body:
        if not isinstance(field, ast.Assign | ast.AnnAssign) or (name_of(field) or "_").startswith("_"):
            continue
        line = f"    {name_of(field)}"
        if isinstance(field, ast.AnnAssign):
            line += f": {ast.unparse(field.annotation)}"
        default = default_of(field.value)
        if default:
            line += f" = {default}"
        comment = comments(module, field)
        lines.append(f"{line}  # {comment}" if comment else line)
    return "\n".join(lines)


def signature(definition: Definition) -> str:
    node = definition.node
    if isinstance(node, ast.FunctionDef):
        return function_signature(definition.name, node)
    if isinstance(node, ast.ClassDef):
        return class_signature(definition.module, node)
    return ast.unparse(node)


def entry(definition: Definition) -> Iterator[str]:
    """The paragraphs for one name. A component's signature starts with the name that it is registered under."""
    decorators = map(ast.unparse, getattr(definition.node, "decorator_list", []))
    registered = "".join(f"@{decorator}\n" for decorator in decorators if "register(" in decorator)
    yield f"### {definition.name}"
    yield f"```python\n{registered}{signature(definition)}\n```"
    yield docstring(definition)
    for method in methods(definition):
        yield f"```python\n{signature(method)}\n```"
        yield docstring(method)


def page() -> str:
    api = public_api()
    contents = [f"- [`{package}`](#{package.replace('.', '')})" for package in api]
    paragraphs = [INTRODUCTION, "\n".join(contents)]
    first_in: dict[ast.stmt, str] = {}  # the package that describes each definition
    for package, definitions in api.items():
        paragraphs += [f"## {package}", ast.get_docstring(tree_of(package)) or ""]
        repeated = [f"`{first_in[one.node]}.{one.name}`" for one in definitions if one.node in first_in]
        if repeated:
            paragraphs.append(f"It also exports {', '.join(repeated)}.")
        for definition in definitions:
            if first_in.setdefault(definition.node, package) == package:
                paragraphs += entry(definition)
    return "\n\n".join(filter(None, paragraphs)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
    missing = list(undocumented())
    if missing:
        sys.exit("\n  ".join(["These public names have no docstring:", *missing]))
