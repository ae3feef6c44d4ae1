"""Decodes a user's file, however their editor or spreadsheet saved it."""

import codecs
import logging
import re

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.files import user_path

MAX_FILE_BYTES = 256 << 20

# UTF-32's marks start with UTF-16's, so they come first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_BINARY = {
    b"\x1f\x8b": "compressed with gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"PK\x03\x04": "a zip archive or a workbook",
    b"PAR1\x15": "a Parquet file",
    b"%PDF-": "a PDF",
}

log = logging.getLogger(__name__)


def read_text(file: str) -> str:
    """The text of `file`, with "\\n" for every line ending."""
    path = user_path(file)
    try:
        with path.open("rb") as stream:
            too_large = path.stat().st_size > MAX_FILE_BYTES
            data = b"" if too_large else stream.read(MAX_FILE_BYTES + 1)  # A pipe has no size.
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}. Give the path of one file.") from error
    if too_large or len(data) > MAX_FILE_BYTES:
        raise UsageError(f"{file} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB. Use a part of it.")
    for signature, kind in _BINARY.items():
        if data.startswith(signature):
            raise UsageError(f"{file} is {kind}. Unpack it, or save it as JSONL, CSV or plain text.")
    text = _decode(data, file).lstrip("\ufeff").removesuffix("\x1a")
    if "\0" in text:
        raise UsageError(f"{file} is not text: it holds NUL bytes. Save it as UTF-8.")
    if not text.strip():
        raise UsageError(f"{file} is empty.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decode(data: bytes, file: str) -> str:
    declared = next((encoding for mark, encoding in _MARKS.items() if data.startswith(mark)), _unmarked_utf16(data))
    try:
        return data.decode(declared or "utf-8")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        damaged = UsageError(f"{file}, line {line}: this is not valid {declared or 'utf-8'}. Save the file as UTF-8.")
    # Windows-1252 text hardly ever contains valid UTF-8 beyond ASCII, so a file that does is damaged or mixed.
    if declared or not data.decode(errors="ignore").isascii() or re.search(rb"[\x81\x8d\x8f\x90\x9d]", data):
        raise damaged
    log.warning(f"{file} is not UTF-8, so it is read as Windows-1252. If it is something else, save it as UTF-8.")
    return data.decode("cp1252")


def _unmarked_utf16(data: bytes) -> str | None:
    even, odd = data[0:512:2], data[1:512:2]
    if odd.count(0) > len(odd) / 2 and 0 not in even:
        return "utf-16-le"
    return "utf-16-be" if even.count(0) > len(even) / 2 and 0 not in odd else None
