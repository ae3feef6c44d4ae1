"""The one reader of users' files. Whatever a record holds is used, or named as unused, or refused."""

import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.files import user_path
from diffusiongemma_jax.data import files, hub, tables
from diffusiongemma_jax.data.cells import as_text, holds_turns, parsed_turns
from diffusiongemma_jax.data.columns import CONVERSATIONS, SPLITS, TOOLS, Cells, Columns, Found, nested_cell
from diffusiongemma_jax.data.delimited import delimited_rows, refuse_fence
from diffusiongemma_jax.data.images import interleaved
from diffusiongemma_jax.data.notes import Notes
from diffusiongemma_jax.data.records import Document, Record, RowParser
from diffusiongemma_jax.data.tools import tools_in
from diffusiongemma_jax.tasks import ExactMatch, Gsm8k, Math, MultipleChoice, Task
from diffusiongemma_jax.text.messages import images_in, text_of

_TITLE_LINES = 2
_SENTENCE = re.compile(r"[^_]+(_[^_]+){2,}[.?!]")  # as `column_name` spells one
_OTHER_RECORDS = (".yaml", ".yml", ".toml", ".xml")
_IMAGE = "\ufffc"  # holds an image's place while a task rewrites the text around it
_HINTS = dict.fromkeys(("thought", "thinking", "reasoning"), " unless thought_column names one")
_HINTS |= dict.fromkeys(("image", "images"), " unless image_column names one")

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Reader:
    """`pairs` and `text` read documents, or records with their responses. The other jobs read a prompt
    from each record, or from each line of plain text."""

    job: Literal["pairs", "prompts", "sample", "eval", "text"]
    columns: Columns = Columns()  # noqa: RUF009 (it is frozen)
    encoding: str = ""
    task: Task | None = None  # checks each record, and puts it in the form that the model gets
    keep_rows: bool = False  # for rewards, which may read any column

    def __post_init__(self) -> None:
        files.check_encoding(self.encoding)

    def read(self, path: str, notes: Notes) -> Iterator[Record | Document]:
        """Streams a file, a folder, a glob or a hub data set. `notes` gathers what is not used."""
        return self.each_file(path, lambda file: self.read_file(file, notes), notes)

    def records(self, path: str, notes: Notes) -> Iterator[Record]:
        """`read`, for the jobs that have no documents."""
        return (item for item in self.read(path, notes) if isinstance(item, Record))

    def all_records(self, path: str) -> list[Record]:
        """Also reports what is not used."""
        notes = Notes()
        records = list(self.records(path, notes))
        notes.report(path)
        return records

    def each_file(self, path: str, read: Callable[[str], Iterable[_Item]], notes: Notes) -> Iterator[_Item]:
        """What `read` gives for each file that `path` means. Empty files are refused only if there is no other."""
        if hub.is_hub_path(path):
            names = hub.fetch_files(path, self._trains)
        else:
            names = files.find_files(path, notes, self._trains)
        empty = 0
        for name in names:
            try:
                yield from read(name)
            except files.EmptyFileError:
                empty += 1
                if empty == len(names):
                    raise
                notes.add("a file with nothing to read is skipped")

    def read_file(self, file: str, notes: Notes) -> Iterator[Record | Document]:
        """Streams one file, which holds records or documents and never both."""
        kind = files.extension(file)
        with files.open_bytes(file) as stream:
            if tables.arrow_format(stream, file):
                yield from self._from_rows(tables.arrow_rows(stream, file, self._may_read), file, notes)
                return
            if kind in _OTHER_RECORDS:
                raise UsageError(f"{file}: records in {kind} are not read. Save them as JSONL, or plain text as .txt.")
            chunks = files.text_chunks(stream, file, self.encoding)
            start = next(chunks)
            chunks = itertools.chain([start], chunks)
            if kind in files.JSON or self._looks_like_json_records(start):
                yield from self._from_rows(tables.json_rows(chunks, file), file, notes)
            elif kind in files.DELIMITED or self._looks_like_a_table(start):
                rows = delimited_rows(files.lines(chunks, file), file, self.columns, self._needs_response)
                yield from self._from_rows(rows, file, notes)
            elif self.columns.named:
                name = self.columns.named[0]
                raise UsageError(f"{file} is plain text, and so has no column {name!r}. Give records, as CSV or JSON.")
            elif self._needs_response:
                yield Document(file, chunks)
            else:
                yield from self._from_lines(chunks, file)

    @property
    def _trains(self) -> bool:
        return self.job in ("pairs", "prompts")

    @property
    def _needs_response(self) -> bool:
        return self.job in ("pairs", "text")

    def _find(self, names: Iterable[str]) -> Found | None:
        return self.columns.find(names, self._needs_response)

    def _may_read(self, name: str) -> bool:
        task_reads_rows = hasattr(self.task, "read_row") or hasattr(self.task, "question_in")
        return self.keep_rows or task_reads_rows or self.columns.may_read(name)

    def _looks_like_json_records(self, start: str) -> bool:
        """Under another name, such as `pairs.jsonl.txt`, they would pass for plain text."""
        if start.startswith("```"):  # As pasted from a chat. The JSON reader then refuses the fence.
            start = start.partition("\n")[2]
        try:
            first, _ = tables.JSON_DECODER.raw_decode(start.lstrip("[ \n\t"))
        except (ValueError, RecursionError):
            return False
        return isinstance(first, dict) and (self._find(first) or Columns().find(first, False)) is not None

    def _looks_like_a_table(self, start: str) -> bool:
        """A column is named, or a spreadsheet's `.txt` has its header on top or under a title."""
        top = [line for line in start[:4000].split("\n") if line.strip(' \t,;"')]
        for number, line in enumerate(top[: _TITLE_LINES + 1], 1):
            # A Markdown table with prose after it is part of a document.
            for mark in "\t,;" + "|" * all("|" in row for row in top[number:]):
                names = [tables.column_name(cell.strip(' "')) for cell in line.split(mark)]
                found = None if _SENTENCE.fullmatch(names[-1]) else Columns().find(names, True)
                if found and (found.prompt or (found.conversation and "[{" in "".join(top[number : number + 1]))):
                    return True
        return bool(self.columns.prompt or self.columns.response or self.columns.text)

    def _from_lines(self, chunks: Iterator[str], file: str) -> Iterator[Record]:
        for number, line in enumerate(files.lines(chunks, file), 1):
            place = f"{file}, line {number}"
            prompt = line.rstrip("\n").lstrip("\ufeff")  # Joined files keep their marks.
            refuse_fence(place, prompt)
            if prompt.strip():
                yield self._for_task(Record(place, prompt, None, prompt), None)

    def _from_rows(self, rows: Iterator[tables.TableRow], file: str, notes: Notes) -> Iterator[Record | Document]:
        first_places: dict[str, str] = {}  # by the column of the prompt
        unseen = set(self.columns.named)
        folder = os.path.dirname(user_path(file))
        splits: set[str] = set()
        for place, row in rows:
            read: set[str] = set()
            split = _split_of(row, read)
            splits.add(split)
            if self._trains and split == "test":
                notes.add("a record is left out of training, as it is marked as test or validation data")
                continue
            if self.job in ("eval", "text") and splits >= {"train", "test"}:
                raise UsageError(f"{place}: the records are marked as training and as test data. Separate them.")
            row = self._with_question(place, row, read)
            cells = self._cells(place, row, read)
            found = self._layout(place, row, cells, first_places)
            unseen -= cells.keys()
            if found.text:
                text = cells[found.text]
                items: list[Any] = [Document(place, ["" if text is None else as_text(place, found.text, text)])]
            else:
                parser = RowParser(place, cells, found, self.columns, folder, notes)
                items = self._records(parser, row)
                if self.job != "sample":
                    parser.refuse_lost_choices(items[-1].prompt)
            for name in sorted(cells.keys() - read - {""}):
                unused = "are seen only by rewards and scores" if self.keep_rows else "are not read"
                notes.add_name(f"these columns {unused}{_HINTS.get(name, '')}", name)
            yield from items
        if not first_places:
            reason = "only records that are marked as test or validation data" if splits else "no records"
            raise files.EmptyFileError(f"{file} holds {reason}.")
        if unseen:
            raise UsageError(f"{file}: no record with a prompt has the column {min(unseen)!r}. Check its name.")

    def _with_question(self, place: str, row: dict[str, Any], read: set[str]) -> dict[str, Any]:
        """A task may know how to ask a record that has no prompt."""
        if not hasattr(self.task, "question_in") or self.columns.prompt or Columns().find(row, False):
            return row
        try:
            question = self.task.question_in(Cells(_whole(place, row), read))  # type: ignore[union-attr]
        except ValueError as error:
            raise UsageError(f"{place}: {error}.") from error
        return row if question is None else row | {"prompt": question}

    def _layout(self, place: str, row: dict[str, Any], cells: Cells, first_places: dict[str, str]) -> Found:
        """The row's columns, checked against those of the rows before it."""
        # In a table of mixed records, a pair has an empty cell for its conversation.
        found = self._find(name for name in row if name not in CONVERSATIONS or row[name]) or self._find(row)
        # A prompt column that the user named, with no response beside it, must hold conversations.
        is_named = found and found.conversation not in ("", *CONVERSATIONS)
        if found is None or (is_named and not holds_turns(parsed_turns(cells[found.conversation]))):
            raise self.columns.missing(place, ", ".join(row) or "none", self._needs_response)
        if found.text and found.prompt:
            raise UsageError(
                f"{place}: beside {found.prompt}, {found.text} could be its response or a whole document. "
                f"Say which, with data.response_column={found.text} or data.text_column={found.text}."
            )
        first_places.setdefault(found.prompt or found.conversation, place)
        if "" in first_places and len(first_places) > 1:
            raise UsageError(f"{first_places['']}: this record has only text, and others have a prompt and a response.")
        if {"instruction", "input"} <= first_places.keys():
            raise UsageError(f"{first_places['input']}: this record lacks the instruction that others have.")
        return found

    def _cells(self, place: str, row: dict[str, Any], read: set[str]) -> Cells:
        """With a cell for each nested column that is named, and an empty one for each key beside it."""
        cells = Cells(row, read)
        for name in self.columns.named:
            root = name.partition(".")[0]
            if name not in row and root in row:
                value, beside = nested_cell(place, row, name)
                cells.update(dict.fromkeys(set(beside) - cells.keys()) | {name: value})
                read.add(root)
        return cells

    def _records(self, parser: RowParser, row: dict[str, Any]) -> list[Record]:
        records = list(parser.supervised()) if self._needs_response else [parser.question()]
        if self._trains and TOOLS not in self.columns.named:
            tools = tools_in(parser.place, parser.cells.get(TOOLS))
            records = [record._replace(tools=tools) for record in records]
        is_scored = self.task is not None or self.job in ("eval", "text")
        if is_scored and any(record.tool_calls for record in records):
            raise UsageError(
                f"{parser.place}: the response is a tool call, and only text is scored. Remove the record."
            )
        if self.job == "sample":
            parser.cells.read.discard(parser.found.response)
        if not (self.keep_rows or hasattr(self.task, "read_row")):
            return [self._for_task(record, None) for record in records]
        whole = _whole(parser.place, row)
        read_by_task: set[str] = set()
        records = [self._for_task(record, Cells(whole, read_by_task)) for record in records]
        parser.cells.read.update(name for name in parser.cells if {name, name.partition(".")[0]} & read_by_task)
        return [record._replace(row=whole) for record in records] if self.keep_rows else records

    def _for_task(self, record: Record, row: Cells | None) -> Record:
        task = self.task
        if task is None and self.job == "sample":
            return record
        is_chat = holds_turns(record.prompt)
        if isinstance(task, Gsm8k | Math | MultipleChoice) and is_chat:
            return self._last_turn_for_task(record, row)
        if not isinstance(record.prompt, str) and not (is_chat and isinstance(task, ExactMatch | None)):
            raise UsageError(f"{record.place}: the prompt must be text here, and not ids, images or a conversation.")
        problem = record.problem
        try:
            if row is not None and hasattr(task, "read_row"):
                problem = task.read_row(problem, row)  # type: ignore[union-attr]
            problem = problem if task is None else task.read(problem)
        except ValueError as error:
            raise UsageError(f"{record.place}: {error}.") from error
        as_asked = task.canonical(problem) if hasattr(task, "canonical") else record.as_asked  # type: ignore[union-attr]
        return record._replace(prompt=problem.prompt, response=problem.answer, as_asked=as_asked)

    def _last_turn_for_task(self, record: Record, row: Cells | None) -> Record:
        """The task rewrites the text of the last turn, and its images stay where they were."""
        *before, last = record.prompt
        rewritten = self._for_task(record._replace(prompt=text_of(last["content"], _IMAGE)), row)
        images = images_in([last])
        if not images:
            return rewritten._replace(prompt=[*before, {**last, "content": rewritten.prompt}])
        pieces = rewritten.prompt.split(_IMAGE)
        if len(pieces) != len(images) + 1:
            raise UsageError(f"{record.place}: the text holds U+FFFC, which stands for a lost picture. Remove it.")
        return rewritten._replace(prompt=[*before, {**last, "content": interleaved(pieces, images)}])


def _split_of(row: dict[str, Any], read: set[str]) -> str:
    """`train`, `test` or empty, as the record's own columns say. verl keeps that in `extra_info`."""
    extra = row.get("extra_info")
    cells = {name: row.get(name) for name in SPLITS} | {"": extra.get("split") if isinstance(extra, dict) else None}
    for name, cell in cells.items():
        # A `subset` is often a subject, such as unit_tests.
        is_a_name = isinstance(cell, str) and (name == "split" or cell.strip().isalpha())
        split = files.split_named(str(cell)) if is_a_name else ""
        if split:
            read.add(name)
            return split
    return ""


def _whole(place: str, row: dict[str, Any]) -> dict[str, Any]:
    for name, value in row.items():
        if value is tables.AMBIGUOUS:
            raise UsageError(f"{place}: {name} has two values. Remove one.")
    return {name: tables.as_written(value) for name, value in row.items() if name}
