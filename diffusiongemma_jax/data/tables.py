"""Rows of JSON, delimited text and Parquet, one at a time, each with the place where it starts."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from diffusiongemma_jax.core.errors import UsageError, brief
from diffusiongemma_jax.data import text_files
from diffusiongemma_jax.data.files import extension
from diffusiongemma_jax.data.notes import Notes

Row = tuple[str, dict[str, Any]]

_HEADER_SEARCH_ROWS = 20
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")
_PARQUET_BATCH_ROWS = 64

AMBIGUOUS = object()  # The value of a key that a record gives twice. It is refused only if it is read.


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
    """Letter case does not tell columns apart, nor do spaces at the ends or in place of underscores."""
    return "_".join(name.split()).casefold()


class _Named(dict[str, Any]):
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
        return {key: as_written(item) for key, item in (value.pairs if isinstance(value, _Named) else value.items())}
    return list(map(as_written, value)) if isinstance(value, list) else value


JSON_DECODER = json.JSONDecoder(parse_int=Number, parse_float=Number, strict=False, object_pairs_hook=_Named)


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


def parquet_rows(stream: io.BufferedReader, file: str, is_wanted: Callable[[str], bool]) -> Iterator[Row]:
    """Only wanted columns are read. The others are there by name, with no value."""
    import pyarrow
    import pyarrow.parquet

    number = 0
    try:
        # With a buffer, pages are read as they are needed. Without one, a whole row group would be.
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        names = [column_name(name) for name in table.schema_arrow.names]
        wanted = [name for name in table.schema_arrow.names if is_wanted(column_name(name))]
        _refuse_repeated([column_name(name) for name in wanted], file)
        for batch in table.iter_batches(_PARQUET_BATCH_ROWS, columns=wanted or None, use_threads=False):
            # Through text, a float32 0.1 stays 0.1 and does not become 0.10000000149.
            columns = [one.cast("string").cast("double") if one.type == "float32" else one for one in batch.columns]
            for row in pyarrow.record_batch(columns, batch.schema.names).to_pylist():
                number += 1
                if _characters(row) > text_files.MAX_RECORD_CHARACTERS:
                    raise text_files.too_large(f"{file}, row {number}")
                yield f"{file}, row {number}", dict.fromkeys(names) | _Named(row.items())
    except UsageError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UsageError(
            f"{file}, row {number + 1}: cannot read this Parquet file ({brief(error, 120)}). "
            "If it is truncated, fetch it again; if it is compressed as a whole, unpack it."
        ) from error


def _characters(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else 1


def _refuse_repeated(names: list[str], place: str) -> None:
    for name in filter(None, names):
        if names.count(name) > 1:
            raise UsageError(f"{place}: two columns are called {name!r}. Rename one.")


def delimited_rows(
    lines: Iterator[str], file: str, is_header: Callable[[Iterable[str]], bool], notes: Notes
) -> Iterator[Row] | str:
    """The rows under the first line that `is_header` accepts. If the top has no such line, the first that it has."""
    csv.field_size_limit(max(csv.field_size_limit(), text_files.MAX_RECORD_CHARACTERS))
    top = list(itertools.islice(lines, _HEADER_SEARCH_ROWS))
    candidates = []
    for number, line in enumerate(top, 1):
        for delimiter in "\t,;|" if extension(file) == ".tsv" else ",;\t|":  # The first settles a tie.
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if is_header(names := [column_name(cell) for cell in cells]):
                candidates.append(_Header(number, names, delimiter, f"{delimiter} " in line))
    if not candidates:
        return "".join(top).strip().partition("\n")[0]
    # The first wins, or a table inside a cell could pass for the header. But a lone word may be only a title, if a
    # wider header follows with nothing but blank lines between.
    header = max((one for one in candidates if one.line == candidates[0].line), key=_Header.columns)
    if header.columns() == 1:
        below = enumerate(top[header.line :], header.line + 1)
        following = next((number for number, line in below if line.strip(' \n,;\t|"')), 0)
        header = max([header, *(one for one in candidates if one.line == following)], key=_Header.columns)
    return _rows_under(itertools.chain(top[header.line :], lines), file, header, notes)


def _rows_under(lines: Iterator[str], file: str, header: _Header, notes: Notes) -> Iterator[Row]:
    header_line, names, delimiter, padded = header
    _refuse_repeated(names, f"{file}, line {header_line}")
    place, size = f"{file}, line {header_line + 1}", 0

    def bounded() -> Iterator[str]:
        nonlocal size
        for line in lines:
            if (size := size + len(line)) > text_files.MAX_RECORD_CHARACTERS:
                raise text_files.too_large(place)
            yield line

    reader = csv.reader(bounded(), delimiter=delimiter, skipinitialspace=padded, strict=True)
    width, first_places = max(column for column, name in enumerate(names) if name) + 1, dict[int, str]()
    try:
        for cells in reader:
            if sorted(spelt := [column_name(cell.lstrip("\ufeff")) for cell in cells]) == sorted(names):
                names = spelt  # Joined files repeat their header, and not always in the same order.
            elif any(cell.strip() for cell in cells):
                # Spare empty cells are harmless if every row has them. In one row, they mean that its cells shifted.
                first_places.setdefault(max(len(cells), len(names)), place)
                if len(first_places) > 1 or any(cell.strip() for cell in cells[width:]):
                    widest = first_places[max(first_places)] if len(first_places) > 1 else place
                    raise UsageError(f"{widest}: more cells than the header has. Quote any that hold {delimiter!r}.")
                if delimiter == "\t" and any("\n" in cell and "\t" in cell for cell in cells):
                    notes.add("a quoted cell holds tabs and line breaks, and may be rows that a stray quote has joined")
                yield place, dict(zip(names, cells, strict=False))
            place, size = f"{file}, line {header_line + reader.line_num + 1}", 0
    except csv.Error as error:
        raise UsageError(f"{place}: {error}. A quote inside a cell must be doubled, and the cell quoted.") from error
