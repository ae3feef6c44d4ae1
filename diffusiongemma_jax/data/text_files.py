"""Decodes a user's file piece by piece, however their editor or spreadsheet saved it."""

import codecs
import functools
import io
import itertools
import logging
import re
from collections.abc import Iterable, Iterator

from diffusiongemma_jax.core.errors import UsageError

MAX_RECORD_CHARACTERS = 16 << 20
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
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")  # what `surrogateescape` makes of a byte that is not UTF-8
_BEYOND_ASCII = re.compile("[^\x00-\x7f\udc80-\udcff]")
# An accented capital before a curly quote, as in CAFÉ”, happens to be valid UTF-8 for a character in this range.
_BY_CHANCE = re.compile("[\u0180-\u07ff]")
_NOT_WINDOWS_1252 = re.compile("[\udc81\udc8d\udc8f\udc90\udc9d]")

log = logging.getLogger(__name__)


class EmptyFileError(UsageError):
    """Among several files, an empty one is only counted."""


def too_large(place: str) -> UsageError:
    return UsageError(
        f"{place}: this record is larger than the limit of {MAX_RECORD_CHARACTERS:,} characters. "
        "Split it, or look for a quote or a bracket that is never closed."
    )


def text_chunks(stream: io.BufferedReader, file: str) -> Iterator[str]:
    """The text in pieces of bounded size, with "\\n" for every line ending."""
    first = stream.read(max(CHUNK_BYTES, 512))
    for signature, kind in _BINARY.items():
        if first.startswith(signature):
            raise UsageError(f"{file} is {kind}. Unpack it, or save it as JSONL, CSV, Parquet or plain text.")
    mark = next((mark for mark in _MARKS if first.startswith(mark)), b"")
    blocks = itertools.chain([first.removeprefix(mark)], iter(functools.partial(stream.read, CHUNK_BYTES), b""))
    is_blank, held = True, ""
    for text in _decode(blocks, _MARKS.get(mark) or _unmarked_utf16(first), file):
        if "\0" in text:
            raise UsageError(f"{file} is not text: it holds NUL bytes. Save it as UTF-8.")
        text = held + (text.lstrip("\ufeff") if is_blank else text)
        held = "\x1a" if text.endswith("\x1a") else ""  # DOS's end-of-file mark, unless more follows
        if text := text.removesuffix(held):
            is_blank = is_blank and text.isspace()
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


def _decode(blocks: Iterable[bytes], declared: str | None, file: str) -> Iterator[str]:
    """With no `declared` encoding, a file is UTF-8 or Windows-1252 throughout. Its first byte past ASCII says which."""
    encoding = declared or "utf-8"
    characters = codecs.getincrementaldecoder(encoding)("surrogateescape" if encoding == "utf-8" else "strict")
    decoder = io.IncrementalNewlineDecoder(characters, translate=True)
    line, is_windows = 1, False if declared else None

    def damaged(before: str) -> UsageError:
        place = line + before.count("\n")
        return UsageError(f"{file}, line {place}: this is not valid {encoding}. Save the file as UTF-8.")

    for block in itertools.chain(blocks, [None]):
        try:
            text = decoder.decode(block or b"", final=block is None)
        except UnicodeDecodeError as error:
            raise damaged(error.object[: error.start].decode(encoding, "ignore")) from error
        if not text.isascii():
            escaped = _ESCAPED_BYTE.search(text)
            if is_windows is None and (is_windows := bool(escaped) and not _sure_utf8(text)):
                log.warning(f"{file} is not UTF-8, so it is read as Windows-1252. If it is not that, save it as UTF-8.")
            # Windows-1252 text hardly ever holds valid UTF-8 beyond ASCII, so a file with both is damaged or mixed.
            if wrong := (_sure_utf8(text) or _NOT_WINDOWS_1252.search(text)) if is_windows else escaped:
                raise damaged(text[: wrong.start()])
            text = text.encode(errors="surrogateescape").decode("cp1252") if is_windows else text
        line += text.count("\n")
        yield text


def _sure_utf8(text: str) -> re.Match[str] | None:
    """The first character beyond ASCII, unless all could be chance pairs among more bytes that are not UTF-8."""
    valid = len(_BEYOND_ASCII.findall(text))
    by_chance = valid == len(_BY_CHANCE.findall(text)) and valid < len(_ESCAPED_BYTE.findall(text))
    return None if by_chance else _BEYOND_ASCII.search(text)


def _unmarked_utf16(data: bytes) -> str | None:
    even, odd = data[0:512:2], data[1:512:2]
    if odd.count(0) > len(odd) / 2 and 0 not in even:
        return "utf-16-le"
    return "utf-16-be" if even.count(0) > len(even) / 2 and 0 not in odd else None
