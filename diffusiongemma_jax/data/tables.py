"""What the rows of every format share, and the rows of JSON, each with the place where it starts."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.data import text_files

Row = tuple[str, dict[str, Any]]

_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")

AMBIGUOUS = object()  # The value of a key that a record gives twice. It is refused only if it is read.


class Number(str):
    """A JSON number as it was written, so that 1.50 stays "1.50"."""


def column_name(name: str) -> str:
    """Letter case does not tell columns apart, nor do spaces at the ends or in place of underscores."""
    return "_".join(name.split()).casefold()


class Named(dict[str, Any]):
    """Values by `column_name`."""

    __slots__ = ("pairs",)  # as they were written

    def __init__(self, pairs: Iterable[tuple[str, Any]]) -> None:
        self.pairs = pairs
        for name, value in pairs:
            if self.setdefault(key := column_name(name), value) is not value and self[key] != value:
                self[key] = AMBIGUOUS


def as_written(value: Any) -> Any:
    """A cell as `json.loads` would give it: numbers as numbers, and an object's keys in their own spelling."""
    if isinstance(value, Number):
        return int(value) if value.removeprefix("-").isdecimal() and len(value) < 4000 else float(value)
    if isinstance(value, dict):
        return {key: as_written(item) for key, item in (value.pairs if isinstance(value, Named) else value.items())}
    return list(map(as_written, value)) if isinstance(value, list) else value


JSON_DECODER = json.JSONDecoder(parse_int=Number, parse_float=Number, strict=False, object_pairs_hook=Named)


def json_rows(chunks: Iterator[str], file: str) -> Iterator[Row]:
    """The objects of JSONL or of JSON arrays, whichever the file's name promised."""
    text, start, line, in_array = "", 0, 1, False

    def read_more() -> bool:
        """At least doubles what is held, so that a long record is parsed only a few times."""
        nonlocal text, start
        text, start = text[start:], 0
        held = len(text)
        while len(text) <= 2 * held and (chunk := next(chunks, None)) is not None:
            text += chunk
        return len(text) > held

    while start < len(text) or read_more():
        end = _BETWEEN_RECORDS.match(text, start).end()  # type: ignore[union-attr]
        if end == start and text[start] == ("]" if in_array else "["):
            in_array, end = not in_array, start + 1
        elif end == start:
            place = f"{file}, line {line}"
            try:
                value, end = JSON_DECODER.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                # The record may only be incomplete. Then the error is near the end, or about an open string.
                reason = getattr(error, "msg", str(error))
                is_open = reason.startswith("Unterminated") or getattr(error, "pos", 0) > len(text) - 16
                if is_open and len(text) - start > text_files.MAX_RECORD_CHARACTERS:
                    raise text_files.too_large(place) from error
                if is_open and read_more():
                    continue
                hint = " Is the file truncated?" if is_open else ""
                raise UsageError(
                    f"{place}: this record is not valid JSON ({reason.removesuffix(' at')}).{hint}"
                ) from error
            if end - start > text_files.MAX_RECORD_CHARACTERS:
                raise text_files.too_large(place)
            if not isinstance(value, dict):
                raise UsageError(f'{place}: a record is a JSON object, such as {{"prompt": "…"}}.')
            yield place, value
        line, start = line + text.count("\n", start, end), end
    if in_array:
        raise UsageError(f"{file} opens a JSON array and does not end with ]. Is it truncated?")


def refuse_repeated(names: list[str], place: str) -> None:
    for name in filter(None, names):
        if names.count(name) > 1:
            raise UsageError(f"{place}: two columns are called {name!r}. Rename one.")
