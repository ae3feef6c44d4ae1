"""Rows of CSV, TSV and Markdown tables. What is under the header and is no record is refused."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.data import files
from diffusiongemma_jax.data.columns import Columns
from diffusiongemma_jax.data.tables import TableRow, column_name, refuse_repeated

_HEADER_SEARCH_ROWS = 20
_FENCE = re.compile(r"\s*(```|~~~)[\w+-]*\s*")
_RULE = re.compile(r"\s*:?-+:?\s*")  # a cell of the line under a Markdown table's header
_TOTAL = re.compile(r"\W*((grand|sub)\W?)?(totals?|sum|average)\W*", re.IGNORECASE)
_SPREADSHEET_ERROR = re.compile(r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!|SPILL!|CALC!|ERROR!)")


class _Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    padded: bool  # with a space after each delimiter

    def columns(self) -> int:
        return sum(map(bool, self.names))


class ErrorValue(str):
    """What a spreadsheet saves for a formula that failed. It is refused only if it is read."""


def refuse_fence(place: str, line: str) -> None:
    """Refuses the line that opens or closes a Markdown code block, as in data pasted from a chat."""
    if _FENCE.fullmatch(line):
        raise UsageError(f"{place}: this is a Markdown code fence, and not data. Remove it, or save records as JSONL.")


def delimited_rows(lines: Iterator[str], file: str, columns: Columns, needs_response: bool) -> Iterator[TableRow]:
    """The rows under the first line whose cells name the columns of a record."""
    csv.field_size_limit(max(csv.field_size_limit(), files.MAX_RECORD_CHARACTERS))
    top = list(itertools.islice(lines, _HEADER_SEARCH_ROWS))
    candidates = []
    for number, line in enumerate(top, 1):
        for delimiter in "\t,;|" if files.extension(file) == ".tsv" else ",;\t|":  # The first settles a tie.
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [column_name(cell) for cell in cells]
            if columns.find(names, needs_response):
                candidates.append(_Header(number, names, delimiter, f"{delimiter} " in line))
    if not candidates:
        raise columns.missing(f"{file}, header", "".join(top).strip().partition("\n")[0], needs_response)
    # The first wins, or a table inside a cell could pass for the header. But a lone word may be only a title, if a
    # wider header follows with nothing but blank lines between.
    header = max((one for one in candidates if one.line == candidates[0].line), key=_Header.columns)
    if header.columns() == 1:
        below = enumerate(top[header.line :], header.line + 1)
        following = next((number for number, line in below if line.strip(' \n,;\t|"')), 0)
        header = max([header, *(one for one in candidates if one.line == following)], key=_Header.columns)
    refuse_repeated(header.names, f"{file}, line {header.line}")
    below_header = itertools.chain(top[header.line :], lines)
    rule = top[header.line].strip().strip("|").split("|") if len(top) > header.line else []
    if header.delimiter == "|" and rule and all(map(_RULE.fullmatch, rule)):
        return _records(_markdown_cells(below_header, file, header), header)
    return _records(_quoted_cells(below_header, file, header), header)


def _quoted_cells(lines: Iterator[str], file: str, header: _Header) -> Iterator[tuple[str, list[str]]]:
    place = f"{file}, line {header.line + 1}"
    raw: list[str] = []  # the lines of the row that is being read
    size = 0

    def bounded() -> Iterator[str]:
        nonlocal size
        for line in lines:
            raw.append(line)
            size += len(line)
            files.check_size(size, place)
            yield line

    reader = csv.reader(bounded(), delimiter=header.delimiter, skipinitialspace=header.padded, strict=True)
    try:
        for cells in reader:
            if header.delimiter == "\t" and _are_rows_too(raw, len(header.names)):
                raise UsageError(
                    f"{place}: a quote joins {len(raw)} lines into one row, and each is also a whole row by itself. "
                    "Save the table as CSV or JSONL, where a quote has one meaning."
                )
            yield place, cells
            place = f"{file}, line {header.line + reader.line_num + 1}"
            raw.clear()
            size = 0
    except csv.Error as error:
        raise UsageError(f"{place}: {error}. A quote inside a cell must be doubled, and the cell quoted.") from error


def _are_rows_too(lines: list[str], columns: int) -> bool:
    """Many programs write TSV with no quoting, so that a quote is only text."""
    lines = [line for line in lines if line.strip()]
    return len(lines) > 1 and columns > 1 and all(line.count("\t") == columns - 1 for line in lines)


def _markdown_cells(lines: Iterator[str], file: str, header: _Header) -> Iterator[tuple[str, list[str]]]:
    next(lines)  # the rule
    for number, line in enumerate(lines, header.line + 2):
        yield f"{file}, line {number}", [cell.strip().replace("\\|", "|") for cell in re.split(r"(?<!\\)\|", line)]


def _records(rows: Iterator[tuple[str, list[str]]], header: _Header) -> Iterator[TableRow]:
    names = header.names
    width = max(column for column, name in enumerate(names) if name) + 1
    first_places: dict[int, str] = {}  # by the number of cells
    total = ""  # the place of the latest row, if it looks like a total
    for place, cells in rows:
        spelt = [column_name(cell[:200].lstrip("\ufeff")) for cell in cells]
        if sorted(spelt) == sorted(names):
            names = spelt  # Joined files repeat their header, and not always in the same order.
            continue
        filled = [cell for cell in cells if cell.strip()]
        if not filled:
            continue
        if len(filled) == 1:
            refuse_fence(place, cells[0])
        if len(cells) == 1 < width:
            raise UsageError(f"{place}: expected {width} cells, and found one. Remove the line if it is no record.")
        # Spare empty cells are harmless if every row has them. In one row, they mean that its cells shifted.
        first_places.setdefault(max(len(cells), len(names)), place)
        if len(first_places) > 1 or any(cell.strip() for cell in cells[width:]):
            widest = first_places[max(first_places)] if len(first_places) > 1 else place
            raise UsageError(f"{widest}: more cells than the header has. Quote any that hold {header.delimiter!r}.")
        total = place if _is_total(filled) else ""
        values = (ErrorValue(cell) if _SPREADSHEET_ERROR.fullmatch(cell) else cell for cell in cells)
        yield place, dict(zip(names, values, strict=False))
    if total:
        raise UsageError(f"{total}: the last row looks like a total. Remove it, or move it up if it is a record.")


def _is_total(filled: list[str]) -> bool:
    label, *figures = filled
    has_words = any(character.isalpha() for cell in figures if not cell.startswith("=") for character in cell)
    return bool(_TOTAL.fullmatch(label[:40])) and not has_words
