"""The tools and the tool calls in users' files."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from diffusiongemma_jax.core.errors import UsageError, brief
from diffusiongemma_jax.data import files
from diffusiongemma_jax.data.tables import AMBIGUOUS, Named, as_written
from diffusiongemma_jax.text.tools import ToolCall, checked_calls, checked_tools


def read_tools(file: str) -> list[dict[str, Any]]:
    """A file that holds one JSON list."""
    text = ""
    with files.open_bytes(file) as stream:
        for chunk in files.text_chunks(stream, file, ""):
            text += chunk
            files.check_size(len(text), file)
    tools = tools_in(file, text)
    if not tools:
        raise UsageError(f"{file} lists no tools. Add one, or leave the file out.")
    return tools


def tools_in(place: str, cell: Any) -> list[dict[str, Any]]:
    """The cell of a `tools` column."""
    listed = _listed(place, "tools", cell)
    with _at(place):
        return checked_tools(listed)


def calls_in(place: str, cell: Any) -> list[ToolCall]:
    """A message's `tool_calls`."""
    listed = _listed(place, "tool_calls", cell)
    with _at(place):
        return checked_calls(listed)


def json_in(place: str, name: str, cell: Any) -> Any:
    """A nested cell as it was written."""
    if cell is AMBIGUOUS:
        raise UsageError(f"{place}: {name} has two values. Remove one.")
    if isinstance(cell, list):
        return [json_in(place, name, item) for item in cell]
    if isinstance(cell, dict) and not isinstance(cell, Named):
        # In Parquet, each object has the keys of all the others, with no value.
        return {key: json_in(place, name, item) for key, item in cell.items() if item is not None}
    return as_written(cell)


def _listed(place: str, name: str, cell: Any) -> Any:
    """Since schemas differ from row to row, tables often hold the list, or each of its items, as JSON text."""

    def parsed(value: Any) -> Any:
        return json.loads(value.strip() or "null") if isinstance(value, str) else value

    try:
        listed = parsed(json_in(place, name, cell)) or []
        return list(map(parsed, listed)) if isinstance(listed, list) else listed
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(f"{place}: {name} must be a JSON list of functions ({brief(error, 80)}).") from error


@contextlib.contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from error
