"""Rows of JSON and of delimited text, each with the line that it starts on."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.data.text_files import MAX_FILE_BYTES

Row = tuple[int, dict[str, Any]]

_HEADER_SEARCH_ROWS = 20
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")


class Number(str):
    """A JSON number as it was written, so that 1.50 stays "1.50"."""


class _Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    padded: bool  # with a space after each delimiter

    def columns(self) -> int:
        return sum(map(bool, self.names))


def column_name(name: str) -> str:
    """Letter case, and spaces at the ends, do not tell columns apart."""
    return name.strip().casefold()


def json_rows(text: str, file: str) -> Iterator[Row]:
    """The objects of JSONL or of one JSON array, whichever the file's name promised."""
    decoder = json.JSONDecoder(parse_int=Number, parse_float=Number, strict=False, object_pairs_hook=_named)
    text = text.rstrip()
    place, end, line, counted = len(text) - len(text.lstrip()), len(text), 1, 0
    if text[place] == "[":
        if not text.endswith("]"):
            raise UsageError(f"{file} opens a JSON array and does not end with ]. Is it truncated?")
        place, end = place + 1, end - 1
    while (place := _BETWEEN_RECORDS.match(text, place).end()) < end:  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, place), place
        try:
            value, place = decoder.raw_decode(text, place)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{file}, line {line}: this record is not valid JSON ({error}).") from error
        if not isinstance(value, dict):
            raise UsageError(f'{file}, line {line}: a record is a JSON object, such as {{"prompt": "…"}}.')
        yield line, value


def _named(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for name, value in pairs:
        if named.setdefault(column_name(name), value) != value:
            raise ValueError(f"the key {name!r} has two values")
    return named


def delimited_rows(text: str, file: str, is_header: Callable[[Iterable[str]], bool]) -> Iterator[Row] | None:
    """The rows under the first line that `is_header` accepts, or None if the top of the file has no such line."""
    csv.field_size_limit(MAX_FILE_BYTES)
    top = itertools.islice(io.StringIO(text[: 1 << 20]), _HEADER_SEARCH_ROWS)
    candidates = []
    for number, line in enumerate(top, 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if is_header(names := [column_name(cell) for cell in cells]):
                candidates.append(_Header(number, names, delimiter, f"{delimiter} " in line))
    if not candidates:
        return None
    # The first wins, or a table inside a cell could pass for the header. But a lone word may be only a title, if a
    # wider header follows with nothing but blank lines between.
    header = max((one for one in candidates if one.line == candidates[0].line), key=_Header.columns)
    if header.columns() == 1:
        lines = itertools.islice(enumerate(io.StringIO(text), 1), header.line, None)
        following = next((number for number, line in lines if line.strip(' \n,;\t|"')), 0)
        header = max([header, *(one for one in candidates if one.line == following)], key=_Header.columns)
    return _rows_under(text, file, *header)


def _rows_under(
    text: str, file: str, header_line: int, names: list[str], delimiter: str, padded: bool
) -> Iterator[Row]:
    for name in filter(None, names):
        if names.count(name) > 1:
            raise UsageError(f"{file}, line {header_line}: two columns are called {name!r}. Rename one.")
    lines = itertools.islice(io.StringIO(text), header_line, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=padded, strict=True)
    width = max(place for place, name in enumerate(names) if name) + 1
    line = header_line + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[width:]):
                raise UsageError(
                    f"{file}, line {line}: more cells than the header has. Quote any that hold {delimiter!r}."
                )
            # Joined files repeat their header.
            if any(cell.strip() for cell in cells) and [column_name(cell.lstrip("\ufeff")) for cell in cells] != names:
                yield line, dict(zip(names, cells, strict=False))
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"{file}, line {line}: {error}. A quote inside a cell must be doubled, and the cell quoted."
        ) from error
