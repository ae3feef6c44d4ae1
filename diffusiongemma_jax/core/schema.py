"""Turns plain dictionaries into frozen dataclasses, refusing unknown keys and bad values."""

import dataclasses
import math
import numbers
import operator
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from diffusiongemma_jax.core.errors import UsageError, unknown

T = TypeVar("T")

_LIMITS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}
_TYPE_NAMES = {int: "a whole number", float: "a finite number", bool: "true or false", str: "text"}
INT32_MAX = 2**31 - 1


def bounded(default: Any, static: bool = False, **limits: float) -> Any:
    """A numeric field with limits (`at_least`, `above`, `at_most`, `below`) that `parse` enforces.

    In a `flax.struct` dataclass, a `static` one is not traced.
    """
    return dataclasses.field(default=default, metadata={"limits": limits, "pytree_node": not static})


def parse(cls: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """Builds the dataclass `cls` from `values`. Messages name each key with `prefix` before it."""
    fields = {field.name: field for field in dataclasses.fields(cls) if field.init}  # type: ignore[arg-type]
    hints = typing.get_type_hints(cls)
    parsed = {}
    for name, value in values.items():
        if name not in fields:
            raise unknown("key", f"{prefix}{name}", (prefix + known for known in fields))
        parsed[name] = check(prefix + name, value, hints[name], **fields[name].metadata.get("limits", {}))
    for name, field in fields.items():
        if name not in parsed and field.default is field.default_factory is dataclasses.MISSING:
            raise UsageError(f"{prefix}{name} has no default: give it a value.")
    return cls(**parsed)


def check(key: str, value: Any, hint: Any, **limits: float) -> Any:
    """Returns `value` as the type `hint`, or says what `key` should have been."""
    value = _convert(key, value, hint)
    for name, limit in limits.items():
        if value is not None and not _LIMITS[name](value, limit):
            raise UsageError(f"{key} must be {name.replace('_', ' ')} {limit}, not {value!r}.")
    return value


def _convert(key: str, value: Any, hint: Any) -> Any:
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if origin in (types.UnionType, typing.Union) and arguments[1:] == (type(None),):
        return None if value is None else _convert(key, value, arguments[0])
    if origin is Literal:
        if value not in arguments:
            raise UsageError(f"{key} must be {' or '.join(map(str, arguments))}, not {value!r}.")
        return arguments[arguments.index(value)]
    if origin is tuple:
        if isinstance(value, str) and typing.get_origin(arguments[0]) is Literal:  # As in --flag=attention,mlp.
            value = [word.strip() for word in value.split(",") if word.strip()]
        if not isinstance(value, list | tuple):
            raise UsageError(f"{key} must be a list, not {value!r}.")
        return tuple(_convert(key, item, arguments[0]) for item in value)
    if origin is dict or dataclasses.is_dataclass(hint):
        if not isinstance(value, Mapping):
            raise UsageError(f"{key} is a group of keys, not {value!r}. Set one of them, as in {key}.NAME=VALUE.")
        return dict(value) if origin is dict else parse(hint, value, key + ".")  # type: ignore[arg-type]
    return _scalar(key, value, hint) if hint in _TYPE_NAMES else value


def _scalar(key: str, value: Any, hint: type) -> Any:
    if hint in (bool, str):
        if isinstance(value, hint):
            return value
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        if hint is int and INT32_MAX < abs(value) < math.inf:  # type: ignore[operator]
            raise UsageError(f"{key} must fit in 32 bits (at most {INT32_MAX}), not {value!r}.")
        if abs(value) < 3e38 and (hint is float or value == math.floor(value)):  # type: ignore[operator]
            return hint(value)
    raise UsageError(f"{key} must be {_TYPE_NAMES[hint]}, not {value!r}.")


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested dictionaries as one, with dotted keys."""
    flat = {}
    for name, value in tree.items():
        flat.update(flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value})
    return flat
