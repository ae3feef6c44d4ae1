"""Turns a JSON schema or a regular expression into llguidance's Lark syntax, if it can be enforced in full."""

import json
import re
from collections.abc import Mapping
from typing import Any

import llguidance

from diffusiongemma_jax.core.errors import UsageError, brief

MOST_CHARACTERS = 1 << 18
_LARGEST_INTEGER = 1 << 53  # llguidance holds numbers as doubles.
# One line, with at most one space after each comma and colon. A model that may write any white space can do so forever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def json_rule(schema: Any) -> str:
    """The right side of a rule for the JSON that `schema` allows."""
    if not isinstance(schema, Mapping):
        raise UsageError(
            f'json_schema must be a dict, such as {{"type": "object"}}, not a {type(schema).__name__}. '
            "For a pydantic model, pass Model.model_json_schema()."
        )
    if "x-guidance" in schema:
        raise UsageError("json_schema: x-guidance is not supported, as its options can make replies invalid.")
    try:
        text = json.dumps({**schema, "x-guidance": _LAYOUT}, allow_nan=False)
        _check_size("json_schema", text)
        json.loads(text, object_hook=_check_object, parse_int=_check_integer)
    except UsageError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"json_schema is not JSON: {brief(error)}.") from error
    return f"%json {text}"


def regex_terminal(regex: Any) -> str:
    """A terminal for the texts that match `regex` whole. `\\d`, `\\w` and `\\s` are ASCII."""
    if not isinstance(regex, str):
        raise UsageError(f"regex must be a string, not a {type(regex).__name__}.")
    _check_size("regex", regex)
    if re.search(r"[\ud800-\udfff]", regex):
        raise UsageError("regex is not valid Unicode.")
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance would drop it.
        raise UsageError("regex ends in a lone backslash.")
    return f"/{llguidance.regex_to_lark(regex, 'dws')}/"


def _check_size(name: str, text: str) -> None:
    if len(text) > MOST_CHARACTERS:
        raise UsageError(f"{name} is too large: {len(text):,} characters, for a limit of {MOST_CHARACTERS:,}.")


def _check_object(keys: dict[str, Any]) -> dict[str, Any]:
    least = keys.get("minProperties")
    required = keys.get("required")
    if isinstance(least, int | float) and least > max(1, len(required) if isinstance(required, list) else 0):
        raise UsageError("json_schema: minProperties cannot be enforced, as a reply could repeat a key. Use required.")
    return keys


def _check_integer(digits: str) -> int:
    if abs(int(digits)) > _LARGEST_INTEGER:
        raise UsageError(f"json_schema: the integer {digits[:40]} cannot be enforced exactly. The limit is ±2**53.")
    return int(digits)
