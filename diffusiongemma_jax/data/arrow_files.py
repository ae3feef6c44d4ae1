"""Rows of Parquet and Arrow files. Only wanted columns are read; the others are there by name, with no value."""

import io
from collections.abc import Callable, Iterator
from typing import Any

from diffusiongemma_jax.core.errors import UsageError, brief
from diffusiongemma_jax.data import text_files
from diffusiongemma_jax.data.files import ARROW, extension
from diffusiongemma_jax.data.tables import Named, Row, column_name, refuse_repeated

_ROWS_AT_ONCE = 64
_PARQUET = b"PAR1\x15"
_ARROW_FILE = b"ARROW1\0\0"
_ARROW_STREAM = b"\xff\xff\xff\xff"


def arrow_format(stream: io.BufferedReader, file: str) -> str:
    """`Parquet` or `Arrow`, or empty for a file that is neither."""
    if stream.peek(8).startswith(_PARQUET) or extension(file) == ".parquet":
        return "Parquet"
    return "Arrow" if stream.peek(8).startswith((_ARROW_FILE, _ARROW_STREAM)) or extension(file) in ARROW else ""


def arrow_rows(stream: io.BufferedReader, file: str, is_wanted: Callable[[str], bool]) -> Iterator[Row]:
    import pyarrow

    kind = arrow_format(stream, file)
    number = 0
    try:
        names, batches = _parquet(stream, is_wanted) if kind == "Parquet" else _arrow(stream)
        wanted = [name for name in names if is_wanted(column_name(name))]
        refuse_repeated([column_name(name) for name in wanted], file)
        empty = dict.fromkeys(map(column_name, names))
        for batch in batches:
            for row in _as_python(batch.select(wanted or batch.schema.names)):
                number += 1
                if _characters(row) > text_files.MAX_RECORD_CHARACTERS:
                    raise text_files.too_large(f"{file}, row {number}")
                yield f"{file}, row {number}", empty | Named(row.items())
    except UsageError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UsageError(
            f"{file}, row {number + 1}: cannot read this {kind} file ({brief(error, 120)}). "
            "If it is truncated, fetch it again; if it is compressed as a whole, unpack it."
        ) from error


def _parquet(stream: io.BufferedReader, is_wanted: Callable[[str], bool]) -> tuple[list[str], Iterator[Any]]:
    import pyarrow.parquet

    # With a buffer, pages are read as they are needed. Without one, a whole row group would be.
    table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
    names = table.schema_arrow.names
    wanted = [name for name in names if is_wanted(column_name(name))]
    return names, table.iter_batches(_ROWS_AT_ONCE, columns=wanted or None, use_threads=False)


def _arrow(stream: io.BufferedReader) -> tuple[list[str], Iterator[Any]]:
    """Arrow has two layouts. The `datasets` library writes the stream, and Feather is the file."""
    import pyarrow.ipc

    if not stream.peek(8).startswith(_ARROW_FILE):
        reader = pyarrow.ipc.open_stream(stream)
        return reader.schema.names, iter(reader)
    table = pyarrow.ipc.open_file(stream)
    return table.schema.names, map(table.get_batch, range(table.num_record_batches))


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
