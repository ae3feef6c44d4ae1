"""Decodes a user's file piece by piece: as its byte order mark says, or as the user says, or as UTF-8."""

import codecs
import functools
import io
import itertools
from collections.abc import Iterable, Iterator

from diffusiongemma_jax.core.errors import UsageError

MAX_RECORD_CHARACTERS = 1 << 28  # LiveCodeBench keeps tens of megabytes of tests beside a question.
CHUNK_BYTES = 1 << 18

# UTF-32's marks start with UTF-16's, so they come first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_BINARY = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"\xd0\xcf\x11\xe0": "an Office document",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"%PDF-": "a PDF",
}
_ADVICE = "Save it as UTF-8, or name its encoding, such as cp1252, in data.encoding (--encoding in sample and eval)."


class EmptyFileError(UsageError):
    """Among several files, an empty one is only counted."""


def too_large(place: str) -> UsageError:
    return UsageError(
        f"{place}: this record is larger than the limit of {MAX_RECORD_CHARACTERS:,} characters. "
        "Split it, or look for a quote or a bracket that is never closed."
    )


def check_encoding(name: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), name or "utf-8")
    except LookupError as error:
        raise UsageError(
            f"Unknown encoding {name!r}. Use Python's name for it, such as cp1252 or utf-16-le."
        ) from error


def text_chunks(stream: io.BufferedReader, file: str, encoding: str) -> Iterator[str]:
    """The text in pieces of bounded size, with "\\n" for every line ending."""
    first = stream.read(max(CHUNK_BYTES, 8))
    for signature, kind in _BINARY.items():
        if first.startswith(signature):
            raise UsageError(f"{file} is {kind}. Unpack it, or save it as JSONL, CSV, Parquet or plain text.")
    mark = next((mark for mark in _MARKS if first.startswith(mark)), b"")
    encoding = _MARKS.get(mark) or encoding or "utf-8"
    blocks = itertools.chain([first], iter(functools.partial(stream.read, CHUNK_BYTES), b""), [b""])
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    line = 1
    is_blank = True
    for block in blocks:
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeError as error:
            before = getattr(error, "object", b"")[: getattr(error, "start", 0)]
            line += before.decode(encoding, "ignore").count("\n")
            raise UsageError(f"{file}, line {line}: this is not valid {encoding}. {_ADVICE}") from error
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise UsageError(f"{file}, line {line}: this holds NUL bytes, and so is not {encoding} text. {_ADVICE}")
        line += text.count("\n")
        if is_blank:
            text = text.lstrip("\ufeff")
            is_blank = not text.strip()
        if text:
            yield text
    if is_blank:
        raise EmptyFileError(f"{file} is empty.")


def lines(chunks: Iterable[str], file: str) -> Iterator[str]:
    """Each line with its ending."""
    rest, number = "", 1
    for chunk in chunks:
        *whole, rest = (rest + chunk).split("\n")
        if max(len(rest), *map(len, whole[:1] or [""])) > MAX_RECORD_CHARACTERS:
            raise too_large(f"{file}, line {number}")
        yield from (line + "\n" for line in whole)
        number += len(whole)
    if rest:
        yield rest
