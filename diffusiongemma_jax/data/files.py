"""Finds the files that a path means, unpacks them, and decodes their text piece by piece."""

import codecs
import contextlib
import glob
import gzip
import io
import itertools
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from diffusiongemma_jax.core.errors import UsageError, brief
from diffusiongemma_jax.core.files import read_optional, user_path
from diffusiongemma_jax.data.notes import Notes, some_of

MAX_RECORD_CHARACTERS = 1 << 28  # LiveCodeBench keeps tens of megabytes of tests beside a question.
CHUNK_CHARACTERS = 1 << 18
JSON = (".jsonl", ".ndjson", ".json")
DELIMITED = (".csv", ".tsv")
ARROW = (".arrow", ".feather")
_RECORDS = (*JSON, *DELIMITED, *ARROW, ".parquet")
_MARKDOWN = (".md", ".markdown")
_PACKED = (".gz", ".zst", ".zstd")
_GZIP = b"\x1f\x8b"
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")
_WILDCARD = re.compile(r"[*?\[]")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|notice)(\..*)?|(dataset_(infos?|dict)|state)\.json", re.IGNORECASE)
_SPLIT_NAME = re.compile(
    r"(?<![a-z])(?:mini|dev)?"
    r"(train(?:ing)?|test(?:s|ing)?|val(?:id|idate|idation)?|dev|eval(?:s|uation)?|h[eo]ld[-_ ]?out)"
    r"(?:set|data|split|mini)?(?![a-z])"
)
# UTF-32's marks start with UTF-16's, so they come first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
# How zip, Office, xz, bzip2 and PDF files start.
_BINARY = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\xfd7zXZ", b"BZh91AY", b"%PDF-")
_ADVICE = "Save it as UTF-8, or name its encoding, such as cp1252, in data.encoding (--encoding in sample and eval)."

# A byte that cannot be decoded becomes NUL, which no text holds, so that its line can be named.
codecs.register_error("as_nul", lambda error: ("\0", error.end))  # type: ignore[attr-defined]


class EmptyFileError(UsageError):
    """Among several files, an empty one is only counted."""


def extension(file: str) -> str:
    """In lower case, and under any compression's."""
    name = Path(Path(file).name.strip().lower())
    return (Path(name.stem.strip()) if name.suffix in _PACKED else name).suffix.strip()


def split_named(name: str) -> str:
    """`train` or `test`, which stands for any held-out split, or empty. The last word decides: test_data/train.csv."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|(?=[A-Z][a-z])", " ", name).lower()
    splits = _SPLIT_NAME.findall(words)
    if not splits:
        return ""
    return "train" if splits[-1].startswith("train") else "test"


def find_files(pattern: str, notes: Notes, for_training: bool) -> list[str]:
    """A file; the data files in a folder and below it; or the files that a glob matches. They are sorted by path.

    Training leaves out the test and validation files that `pattern` does not itself ask for.
    """
    path = user_path(pattern)
    if path.is_dir():
        folder = path
        names = _in_folder(path, notes)
    elif path.exists() or not _WILDCARD.search(pattern):
        return [pattern]
    else:
        folder = Path(*itertools.takewhile(lambda part: not _WILDCARD.search(part), path.parts))
        matches = [match for match in glob.glob(str(path), recursive=True) if not os.path.isdir(match)]
        names = sorted(os.path.relpath(match, folder) for match in matches)
        if not names:
            raise UsageError(f"No file matches {pattern}. Check the pattern; ** reaches into folders.")
    is_asked_for = split_named(os.path.relpath(path, folder)) == "test"
    return [str(folder / name) for name in _of_one_split(pattern, names, is_asked_for, notes, for_training)]


def _of_one_split(pattern: str, names: list[str], is_asked_for: bool, notes: Notes, for_training: bool) -> list[str]:
    training = [name for name in names if split_named(name) == "train"]
    held_out = [name for name in names if split_named(name) == "test"]
    if is_asked_for and not training:
        return names
    if not for_training:
        if held_out and training:
            raise UsageError(
                f"{pattern} holds more than one split, such as {training[0]} and {held_out[0]}. "
                "Choose the files with a glob, such as '*test*'."
            )
        return names
    if len(held_out) == len(names):
        raise UsageError(
            f"{pattern} holds only test or validation data, going by names such as {held_out[0]}. "
            "To train on it even so, name the file, or its split in a glob."
        )
    if held_out:
        notes.add(f"left out of training, as test or validation data: {some_of(held_out)}")
    return sorted(set(names) - set(held_out))


def _in_folder(folder: Path, notes: Notes) -> list[str]:
    # As in a shell, the pattern passes over hidden files and folders.
    names = sorted(glob.glob("**", root_dir=folder, recursive=True))
    names = [name for name in names if not (folder / name).is_dir() and not re.search(r"__MACOSX|~\$", name)]
    names = [name for name in names if not _ABOUT_THE_DATA.fullmatch(Path(name).name)]
    # Beside records, Markdown is about the data. Beside text, it is more text.
    has_records = any(extension(name) in _RECORDS for name in names)
    kinds = (*_RECORDS, ".txt", *(() if has_records else _MARKDOWN))
    read = [name for name in names if extension(name) in kinds and not _is_leftover(folder / name)]
    if not read:
        raise UsageError(f"{folder} holds no data files ({', '.join(kinds)}). For others, give a glob.")
    skipped = sorted({*names} - {*read})
    if skipped:
        notes.add(f"not read as data: {some_of(skipped)}")
    return read


def _is_leftover(file: Path) -> bool:
    """`save_to_disk` lists its shards in state.json. `map` and `filter` then leave copies of them in the folder."""
    if file.suffix != ".arrow":
        return False
    shards = read_optional(file.with_name("state.json")).get("_data_files")
    return isinstance(shards, list) and {"filename": file.name} not in shards


@contextlib.contextmanager
def open_bytes(file: str) -> Iterator[io.BufferedReader]:
    """The unpacked content. Compression is known by the first bytes, whatever the name says."""
    try:
        with contextlib.ExitStack() as stack:
            stream: Any = stack.enter_context(user_path(file).open("rb"))
            if stream.peek(4).startswith(_GZIP):
                stream = io.BufferedReader(stack.enter_context(gzip.open(stream)))
            elif _ZSTD.match(stream.peek(4)):
                import pyarrow

                stream = io.BufferedReader(stack.enter_context(pyarrow.CompressedInputStream(stream, "zstd")))
            yield stream
    except UnicodeError as error:  # as when the encoding utf-16 finds no byte order mark
        raise UsageError(f"Cannot decode {file}: {brief(error)}. Name another encoding, such as utf-16-le.") from error
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None)
        if reason:
            raise UsageError(f"Cannot read {file}: {reason}. Give a file, a folder or a quoted glob.") from error
        raise UsageError(f"{file} is truncated or damaged ({brief(error, 100)}). Fetch or copy it again.") from error


def check_size(characters: int, place: str) -> None:
    """Refuses a record that would take too much memory."""
    if characters > MAX_RECORD_CHARACTERS:
        raise UsageError(
            f"{place}: this record is larger than the limit of {MAX_RECORD_CHARACTERS:,} characters. "
            "Split it, or look for a quote or a bracket that is never closed."
        )


def check_encoding(name: str) -> None:
    """Refuses what is not the name of a text encoding. Empty is UTF-8."""
    try:
        io.TextIOWrapper(io.BytesIO(), name or "utf-8")
    except LookupError as error:
        raise UsageError(f"Unknown encoding {name!r}. Use Python's name, such as cp1252 or utf-16-le.") from error


def text_chunks(stream: io.BufferedReader, file: str, encoding: str) -> Iterator[str]:
    """Decodes as the byte order mark says, or else as `encoding` or UTF-8. Every line ending becomes "\\n"."""
    start = stream.peek(8)
    if start.startswith(_BINARY):
        raise UsageError(f"{file} is an archive, a workbook or a PDF. Unpack it, or save it as JSONL, CSV or text.")
    encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), encoding or "utf-8")
    line = 1
    is_blank = True
    with io.TextIOWrapper(stream, encoding, errors="as_nul") as decoded:
        while text := decoded.read(CHUNK_CHARACTERS):
            line += text.partition("\0")[0].count("\n")
            if "\0" in text:
                raise UsageError(f"{file}, line {line}: this is not valid {encoding}, or holds NUL bytes. {_ADVICE}")
            if is_blank:
                text = text.lstrip("\ufeff")
                is_blank = not text.strip()
            if text:
                yield text
    if is_blank:
        raise EmptyFileError(f"{file} is empty.")


def lines(chunks: Iterable[str], file: str) -> Iterator[str]:
    """Each line with its ending."""
    rest = ""
    number = 1
    for chunk in chunks:
        *whole, rest = (rest + chunk).split("\n")
        check_size(max(map(len, [rest, *whole[:1]])), f"{file}, line {number}")
        yield from (line + "\n" for line in whole)
        number += len(whole)
    if rest:
        yield rest
