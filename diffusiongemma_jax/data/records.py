"""Prompts with their responses, conversations and documents, from a user's files."""

import itertools
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.files import user_path
from diffusiongemma_jax.data import files, tables, text_files
from diffusiongemma_jax.data.cells import Turn, as_text, as_turns, holds_turns, parsed_turns
from diffusiongemma_jax.data.images import illustrated
from diffusiongemma_jax.data.notes import Notes
from diffusiongemma_jax.data.tables import AMBIGUOUS, Number, Row, as_written, column_name
from diffusiongemma_jax.hub.messages import images_in, text_of
from diffusiongemma_jax.tasks import ExactMatch, Gsm8k, MultipleChoice, Problem, Task

# In order of preference.
_PROMPTS = ("prompt", "question", "puzzle", "instruction", "input")
_RESPONSES = ("response", "completion", "answer", "solution", "output")
_CONVERSATIONS = ("messages", "conversations", "conversation")
_SYSTEM = ("system", "system_prompt")
_TEXT = "text"
_TITLE_LINES = 2
_IMAGE = "\ufffc"  # holds an image's place while a task rewrites the text around it
_HINTS = dict.fromkeys(("thought", "thinking", "reasoning"), " unless thought_column names it")
_HINTS |= dict.fromkeys(("image", "images"), " unless image_column names it")

_Item = TypeVar("_Item")


class Record(NamedTuple):
    """One reply. A conversation gives a record for each of the assistant's turns."""

    place: str  # the file and line, for messages
    prompt: Any  # text, or a list of messages; for sampling, also a list of token ids
    response: str | None
    row: dict[str, Any] | None = None  # every column, if `Columns.keep_rows`
    thought: str | None = None  # Empty says that thinking is off, and None says nothing.

    def problem(self, task: Task | None) -> Problem:
        """The record, checked and tidied by `task` if there is one."""
        if isinstance(task, Gsm8k | MultipleChoice) and holds_turns(self.prompt) and images_in(self.prompt[-1:]):
            *before, last = self.prompt
            text = self._replace(prompt=text_of(last["content"], _IMAGE)).problem(task)
            if len(pieces := text.prompt.split(_IMAGE)) != len(images := images_in([last])) + 1:
                raise UsageError(f"{self.place}: the text holds U+FFFC, which stands for a lost picture. Remove it.")
            parts = [{"type": "text", "text": pieces[0]}]
            for image, piece in zip(images, pieces[1:], strict=True):
                parts += [{"type": "image", "image": image}, {"type": "text", "text": piece}]
            content = [part for part in parts if part.get("text") != ""]
            return self._replace(prompt=[*before, {**last, "content": content}], response=text.answer).problem(None)
        if not isinstance(self.prompt, str) and not (holds_turns(self.prompt) and isinstance(task, ExactMatch | None)):
            raise UsageError(f"{self.place}: the prompt must be text here, and not ids, images or a conversation.")
        problem = Problem(self.prompt, self.response)
        try:
            if self.row is not None and hasattr(task, "read_row"):
                problem = task.read_row(problem, self.row)  # type: ignore[union-attr]
            return problem if task is None else task.read(problem)
        except ValueError as error:
            raise UsageError(f"{self.place}: {error}.") from error


class Document(NamedTuple):
    place: str
    chunks: Iterable[str]  # A plain text file is one document, of any size. Read it before asking for the next.


class _Found(NamedTuple):
    prompt: str = ""
    response: str = ""
    conversation: str = ""
    text: str = ""


@dataclass(frozen=True)
class Columns:
    """Which columns to read. One that is not named is recognised by its usual names."""

    prompt: str = ""
    response: str = ""
    needs_response: bool = False  # for training, which also takes documents
    text: str = ""
    keep_rows: bool = False  # for rewards, which may read any column
    # These two are read only if they are named.
    thought: str = ""
    image: str = ""

    def find(self, names: Iterable[str]) -> _Found | None:
        present = set(names)

        def first(named: str, usual: Collection[str]) -> str:
            return next((name for name in ([column_name(named)] if named else usual) if name in present), "")

        if self.text:
            return _Found(text=text) if (text := first(self.text, ())) else None
        prompt, response = first(self.prompt, _PROMPTS), first(self.response, _RESPONSES)
        conversation = first("", _CONVERSATIONS)
        if conversation and not self.response and (not self.prompt or prompt == conversation):
            return _Found(response=response, conversation=conversation)
        if prompt and (response or not (self.needs_response or self.response)):
            return _Found(prompt, response)
        if prompt and self.prompt and not self.response:
            return _Found(conversation=prompt)
        is_document = self.needs_response and _TEXT in present and not (response or self.prompt or self.response)
        return _Found(text=_TEXT) if is_document else None

    def may_read(self, name: str) -> bool:
        named = map(column_name, (self.prompt, self.response, self.text, self.thought, self.image))
        return self.keep_rows or name in (*named, *_PROMPTS, *_RESPONSES, *_CONVERSATIONS, *_SYSTEM, _TEXT)

    def missing(self, place: str, found: str) -> UsageError:
        wanted = f"a prompt column ({self.prompt or ', '.join(_PROMPTS)})"
        if self.needs_response or self.response:
            wanted += f" and a response column ({self.response or ', '.join(_RESPONSES)})"
        if not (self.prompt or self.response):
            wanted += ", or messages" + (", or text" if self.needs_response else "")
        keys = "data.prompt_column and data.response_column, or data.text_column"
        return UsageError(
            f"{place}: expected {f'the column {self.text}' if self.text else wanted}, but found {found[:120]}. "
            f"Rename them, or set {keys if self.needs_response else 'prompt_column and response_column'}."
        )


def read_file(file: str, columns: Columns, notes: Notes) -> Iterator[Record | Document]:
    """Streams one file, which holds records or documents and never both."""
    with files.open_bytes(file) as stream:
        rows: Iterator[Row] | str
        if stream.peek(5).startswith(b"PAR1\x15") or files.extension(file) == ".parquet":
            rows = tables.parquet_rows(stream, file, columns.may_read)
        else:
            chunks = text_files.text_chunks(stream, file)
            start = next(chunks)
            chunks = itertools.chain([start], chunks)
            if files.extension(file) in files.JSON or _looks_like_json_records(start, columns):
                rows = tables.json_rows(chunks, file)
            elif files.extension(file) in files.DELIMITED or _looks_like_a_table(start, columns):
                lines = text_files.lines(chunks, file)
                rows = tables.delimited_rows(lines, file, lambda names: bool(columns.find(names)), notes)
            elif named := columns.image or columns.thought:
                raise UsageError(f"{file} is plain text, and so has no column {named!r}. Give records, as CSV or JSON.")
            else:
                yield Document(file, chunks)
                return
        if isinstance(rows, str):
            raise columns.missing(file, f"the header {rows!r}")
        yield from _from_rows(rows, file, columns, notes)


def from_each_file(path: str, read: Callable[[str], Iterable[_Item]], notes: Notes) -> Iterator[_Item]:
    """What `read` gives for each file that `path` means. Empty files are refused only if there is no other."""
    names, empty = files.find_files(path), 0
    for name in names:
        try:
            yield from read(name)
        except text_files.EmptyFileError:
            if (empty := empty + 1) == len(names):
                raise
            notes.add("an empty file is skipped")


def stream_prompts(path: str, columns: Columns) -> Iterator[Record]:
    """Records, or text with one prompt a line. Blank lines are skipped."""
    notes = Notes()
    for item in from_each_file(path, lambda file: read_file(file, columns, notes), notes):
        if isinstance(item, Record):
            yield item
        else:
            lines = enumerate(text_files.lines(item.chunks, item.place), 1)
            yield from (Record(f"{item.place}, line {n}", line.rstrip("\n"), None) for n, line in lines if line.strip())
    notes.report(path)


def read_prompts(path: str, columns: Columns) -> list[Record]:
    return list(stream_prompts(path, columns))


def read_problems(path: str, task: Task, columns: Columns) -> list[Problem]:
    return [record.problem(task) for record in read_prompts(path, columns)]


def _looks_like_json_records(start: str, columns: Columns) -> bool:
    """Under another name, such as `pairs.jsonl.txt`, they would pass for plain text."""
    try:
        first, _ = tables.JSON_DECODER.raw_decode(start.lstrip("[ \n\t"))
    except (ValueError, RecursionError):
        return False
    return isinstance(first, dict) and columns.find(first) is not None


def _looks_like_a_table(start: str, columns: Columns) -> bool:
    """A column is named, or a spreadsheet's `.txt` has its header on top or under a title."""
    top = [line for line in start[:4000].split("\n") if line.strip(' \t,;"')]
    for number, line in enumerate(top[: _TITLE_LINES + 1], 1):
        for mark in "\t,;":
            found = Columns(needs_response=True).find(column_name(cell.strip(' "')) for cell in line.split(mark))
            if found and (found.prompt or (found.conversation and "[{" in "".join(top[number : number + 1]))):
                return True
    return bool(columns.prompt or columns.response or columns.text)


def _from_rows(rows: Iterator[Row], file: str, columns: Columns, notes: Notes) -> Iterator[Record | Document]:
    first_places, folder = dict[str, str](), os.path.dirname(user_path(file))
    unseen = set(named := {column_name(name) for name in (columns.thought, columns.image) if name})
    for place, row in rows:
        # In a table of mixed records, a pair has an empty cell for its conversation.
        found = columns.find(name for name in row if name not in _CONVERSATIONS or row[name]) or columns.find(row)
        # A prompt column that the user named, with no response beside it, must hold conversations.
        if found is None or (found.conversation not in ("", *_CONVERSATIONS) and not _is_chat(row[found.conversation])):
            raise columns.missing(place, ", ".join(row) or "none")
        first_places.setdefault(found.prompt or found.conversation, place)
        if "" in first_places and len(first_places) > 1:
            raise UsageError(f"{first_places['']}: this record has only text, and others have a prompt and a response.")
        if {"instruction", "input"} <= first_places.keys():
            raise UsageError(f"{first_places['input']}: this record lacks the instruction that others have.")
        if found.text:  # A corpus's other columns are about its documents, and are not missed.
            yield Document(place, ["" if (text := row[found.text]) is None else as_text(place, found.text, text)])
            continue
        read = {*found, *_SYSTEM, *(["input"] if found.prompt == "instruction" and not columns.prompt else [])}
        read |= named
        unseen -= row.keys()
        records = _records(place, {name: row[name] for name in read & row.keys()}, found, columns, folder)
        if columns.keep_rows:
            yield from (record._replace(row=_whole(place, row)) for record in records)
            continue
        for name in sorted(row.keys() - read - {""}):
            notes.add(f"the column {name[:60]!r} is not read" + _HINTS.get(name, ""))
        yield from records
    if not first_places:
        raise text_files.EmptyFileError(f"{file} holds no records.")
    if unseen:
        raise UsageError(f"{file}: no record with a prompt has the column {min(unseen)!r}. Check its name.")


def _whole(place: str, row: dict[str, Any]) -> dict[str, Any]:
    if repeated := [name for name, value in row.items() if value is AMBIGUOUS]:
        raise UsageError(f"{place}: {repeated[0]} has two values. Remove one.")
    return {name: as_written(value) for name, value in row.items() if name}


def _is_chat(cell: Any) -> bool:
    return holds_turns(parsed_turns(cell))


def _records(place: str, row: dict[str, Any], found: _Found, columns: Columns, folder: str) -> Iterator[Record]:
    """Training takes each of the assistant's turns after the turns before it. Sampling takes only the last."""
    prompt, response = parsed_turns(row[found.prompt or found.conversation]), row.get(found.response)
    training = columns.needs_response
    if found.conversation or holds_turns(prompt):
        turns, response = as_turns(place, found.prompt or found.conversation, prompt), parsed_turns(response)
        if columns.response and turns[-1].role == "assistant" and len(turns) > 1:
            turns.pop()  # A response that the user named takes its place.
    elif isinstance(prompt, list):
        if columns.image and row.get(column_name(columns.image)):
            raise UsageError(f"{place}: token ids are used as given, and take no image. Give the prompt as text.")
        yield Record(place, [int(id) if isinstance(id, Number) and id.isdecimal() else id for id in prompt], None)
        return
    else:
        more = found.prompt == "instruction" and row.get("input") not in (None, "")
        text = as_text(place, found.prompt, prompt) + ("\n\n" + as_text(place, "input", row["input"]) if more else "")
        turns = [Turn("user", text)]
    if turns[0].role != "system":
        turns = [Turn("system", as_text(place, name, row[name])) for name in _SYSTEM if row.get(name)][:1] + turns
    if found.response and turns[-1].role != "assistant":
        turns = [turn._replace(supervised=False) for turn in turns]  # They are the prompt.
        if holds_turns(response):
            turns += as_turns(place, found.response, response)
        elif training or isinstance(response, str | int | float):
            turns.append(Turn("assistant", as_text(place, found.response, response), supervised=True))
    turns = illustrated(place, turns, (row.get(column_name(columns.image)) or []) if columns.image else None, folder)
    last = max((index for index, turn in enumerate(turns) if turn.role == "assistant"), default=-1)
    if columns.thought and turns[last].thought is None:
        thought = row.get(column_name(columns.thought))
        turns[last] = turns[last]._replace(thought="" if thought is None else as_text(place, columns.thought, thought))
    if not training:
        answered = turns[-1].role == "assistant" and len(turns) > 1
        yield Record(place, _prompt(turns[:-1] if answered else turns), turns[-1].content if answered else None)
        return
    # An opening line by the assistant answers nothing, and generation never starts there.
    first_question = next((index for index, turn in enumerate(turns) if turn.role == "user"), len(turns))
    replies = [index for index, turn in enumerate(turns) if turn.supervised and index > first_question]
    if not replies:
        raise UsageError(f"{place}: this conversation has no reply by the assistant to train on. Mend or remove it.")
    for index in replies:
        yield Record(place, _prompt(turns[:index]), turns[index].content, thought=turns[index].thought)


def _prompt(turns: list[Turn]) -> str | list[dict[str, Any]]:
    """Earlier turns lose their thoughts, as they do in generation."""
    if [turn.role for turn in turns] == ["user"] and isinstance(turns[0].content, str):
        return turns[0].content
    return [{"role": turn.role, "content": turn.content} for turn in turns]
