"""What the rows of every format share, and the rows of JSON, Parquet and Arrow, each with the place where it starts."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from diffusiongemma_jax.core.errors import UsageError, brief
from diffusiongemma_jax.data.files import ARROW, check_size, extension

TableRow = tuple[str, dict[str, Any]]  # its place, and its cells by `column_name`

_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")
_ROWS_AT_ONCE = 64
_PARQUET = b"PAR1\x15"
_ARROW_FILE = b"ARROW1\0\0"
_ARROW_STREAM = b"\xff\xff\xff\xff"

AMBIGUOUS = object()  # The value of a key that a record gives twice. It is refused only if it is read.


class JsonNumber(str):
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
            key = column_name(name)
            if self.setdefault(key, value) is not value and self[key] != value:
                self[key] = AMBIGUOUS


def as_written(value: Any) -> Any:
    """A cell as `json.loads` would give it: numbers as numbers, and an object's keys in their own spelling."""
    if isinstance(value, JsonNumber):
        return int(value) if value.removeprefix("-").isdecimal() and len(value) < 4000 else float(value)
    if isinstance(value, dict):
        return {key: as_written(item) for key, item in (value.pairs if isinstance(value, Named) else value.items())}
    return list(map(as_written, value)) if isinstance(value, list) else value


JSON_DECODER = json.JSONDecoder(parse_int=JsonNumber, parse_float=JsonNumber, strict=False, object_pairs_hook=Named)


def json_rows(chunks: Iterator[str], file: str) -> Iterator[TableRow]:
    """The objects of JSONL or of JSON arrays, whichever the file's name promised."""
    text = ""
    start = 0  # of what has not been parsed
    line = 1
    in_array = False

    def read_more() -> bool:
        """At least doubles what is held, so that a long record is parsed only a few times."""
        nonlocal text, start
        held = len(text) - start
        text = text[start:]
        start = 0
        while len(text) <= 2 * held and (chunk := next(chunks, "")):
            text += chunk
        return len(text) > held

    while start < len(text) or read_more():
        end = _BETWEEN_RECORDS.match(text, start).end()  # type: ignore[union-attr]
        if end == start and text[start] == ("]" if in_array else "["):
            in_array = not in_array
            end += 1
        elif end == start:
            place = f"{file}, line {line}"
            try:
                value, end = JSON_DECODER.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                # The record may only be incomplete. Then the error is near the end, or about an open string.
                reason = getattr(error, "msg", str(error)).removesuffix(" at")
                is_open = reason.startswith("Unterminated") or getattr(error, "pos", 0) > len(text) - 16
                if is_open:
                    check_size(len(text) - start, place)
                    if read_more():
                        continue
                hint = " Is the file truncated?" if is_open else ""
                raise UsageError(f"{place}: this record is not valid JSON ({reason}).{hint}") from error
            check_size(end - start, place)
            if not isinstance(value, dict):
                raise UsageError(f'{place}: a record is a JSON object, such as {{"prompt": "…"}}.')
            yield place, value
        line += text.count("\n", start, end)
        start = end
    if in_array:
        raise UsageError(f"{file} opens a JSON array and does not end with ]. Is it truncated?")


def refuse_repeated(names: list[str], place: str) -> None:
    """Refuses a header that has a name twice."""
    for name in filter(None, names):
        if names.count(name) > 1:
            raise UsageError(f"{place}: two columns are called {name!r}. Rename one.")


def arrow_format(stream: io.BufferedReader, file: str) -> str:
    """`Parquet` or `Arrow`, or empty for a file that is neither."""
    if stream.peek(8).startswith(_PARQUET) or extension(file) == ".parquet":
        return "Parquet"
    return "Arrow" if stream.peek(8).startswith((_ARROW_FILE, _ARROW_STREAM)) or extension(file) in ARROW else ""


def arrow_rows(stream: io.BufferedReader, file: str, is_wanted: Callable[[str], bool]) -> Iterator[TableRow]:
    """Of a file that `arrow_format` has recognised. A column that is not wanted is there by name, with no value."""
    import pyarrow

    kind = arrow_format(stream, file)
    number = 0
    try:
        names, batches = _names_and_batches(stream, kind, is_wanted)
        wanted = [name for name in names if is_wanted(column_name(name))]
        refuse_repeated([column_name(name) for name in wanted], file)
        empty = dict.fromkeys(map(column_name, names))
        for batch in batches:
            for row in _as_python(batch.select(wanted or batch.schema.names)):
                number += 1
                check_size(_characters(row), f"{file}, row {number}")
                yield f"{file}, row {number}", empty | Named(row.items())
    except UsageError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UsageError(
            f"{file}, row {number + 1}: cannot read this {kind} file ({brief(error, 120)}). "
            "If it is truncated, fetch it again; if it is compressed as a whole, unpack it."
        ) from error


def _names_and_batches(stream: io.BufferedReader, kind: str, is_wanted: Callable[[str], bool]) -> tuple[list[str], Any]:
    from pyarrow import ipc, parquet

    if kind == "Parquet":
        # With a buffer, pages are read as they are needed. Without one, a whole row group would be.
        file = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
        wanted = [name for name in file.schema_arrow.names if is_wanted(column_name(name))]
        return file.schema_arrow.names, file.iter_batches(_ROWS_AT_ONCE, columns=wanted or None, use_threads=False)
    if stream.peek(8).startswith(_ARROW_FILE):  # Feather
        file = ipc.open_file(stream)
        return file.schema.names, map(file.get_batch, range(file.num_record_batches))
    batches = ipc.open_stream(stream)  # as the `datasets` library writes
    return batches.schema.names, batches


def _as_python(batch: Any) -> Iterator[dict[str, Any]]:
    import pyarrow

    batch.validate(full=True)  # An Arrow file's offsets are used as they are stored.
    # Through text, a float32 0.1 stays 0.1 and does not become 0.10000000149.
    columns = [one.cast("string").cast("double") if one.type == "float32" else one for one in batch.columns]
    batch = pyarrow.record_batch(columns, batch.schema.names)
    for first in range(0, len(batch), _ROWS_AT_ONCE):
        yield from batch.slice(first, _ROWS_AT_ONCE).to_pylist()


def _characters(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else 1
