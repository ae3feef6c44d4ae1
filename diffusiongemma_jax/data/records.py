"""Prompts with their responses, conversations and documents, from a user's files."""

import itertools
import logging
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.data import files, tables, text_files
from diffusiongemma_jax.data.cells import Turn, as_text, as_turns, holds_turns
from diffusiongemma_jax.data.tables import Number, Row, column_name
from diffusiongemma_jax.tasks import ExactMatch, Problem, Task

# In order of preference.
_PROMPTS = ("prompt", "question", "puzzle", "instruction", "input")
_RESPONSES = ("response", "completion", "answer", "solution", "output")
_CONVERSATIONS = ("messages", "conversations", "conversation")
_SYSTEM = ("system", "system_prompt")
_TEXT = "text"

log = logging.getLogger(__name__)


class Record(NamedTuple):
    """One reply. A conversation gives a record for each of the assistant's turns."""

    place: str  # the file and line, for messages
    prompt: Any  # text, or a list of messages; for sampling, also a list of token ids
    response: str | None

    def problem(self, task: Task | None) -> Problem:
        """The record, checked and tidied by `task` if there is one."""
        if not isinstance(self.prompt, str) and not (holds_turns(self.prompt) and isinstance(task, ExactMatch | None)):
            raise UsageError(f"{self.place}: the prompt must be text here, and not token ids or a conversation.")
        problem = Problem(self.prompt, self.response)
        try:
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
        is_document = self.needs_response and _TEXT in present and not (response or self.prompt or self.response)
        return _Found(text=_TEXT) if is_document else None

    def may_read(self, name: str) -> bool:
        named = map(column_name, (self.prompt, self.response, self.text))
        return name in (*named, *_PROMPTS, *_RESPONSES, *_CONVERSATIONS, *_SYSTEM, _TEXT)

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


def read_file(file: str, columns: Columns) -> Iterator[Record | Document]:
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
                rows = tables.delimited_rows(
                    text_files.lines(chunks, file), file, lambda names: bool(columns.find(names))
                )
            else:
                yield Document(file, chunks)
                return
        if isinstance(rows, str):
            raise columns.missing(file, f"the header {rows!r}")
        yield from _from_rows(rows, file, columns)


def read_prompts(path: str, columns: Columns) -> list[Record]:
    """Records, or text with one prompt a line. Blank lines are skipped."""
    records = []
    for item in itertools.chain.from_iterable(read_file(file, columns) for file in files.find_files(path)):
        if isinstance(item, Record):
            records.append(item)
        else:
            lines = enumerate(text_files.lines(item.chunks, item.place), 1)
            records += [Record(f"{item.place}, line {n}", line.rstrip("\n"), None) for n, line in lines if line.strip()]
    return records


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
    """A column is named, or the first line is the header of a spreadsheet's `.txt`."""
    first_line = start[:1000].lstrip("\n").partition("\n")[0]
    headers = ([column_name(cell.strip(' "')) for cell in first_line.split(mark)] for mark in "\t,;")
    found = (Columns(needs_response=True).find(header) for header in headers)
    return bool(columns.prompt or columns.response or columns.text) or any(one and one.prompt for one in found)


def _from_rows(rows: Iterator[Row], file: str, columns: Columns) -> Iterator[Record | Document]:
    first_places, unread = dict[str, str](), set[str]()
    for place, row in rows:
        # In a table of mixed records, a pair has an empty cell for its conversation.
        found = columns.find(name for name in row if name not in _CONVERSATIONS or row[name]) or columns.find(row)
        if found is None:
            raise columns.missing(place, ", ".join(row) or "none")
        first_places.setdefault(found.prompt or found.conversation, place)
        if "" in first_places and len(first_places) > 1:
            raise UsageError(f"{first_places['']}: this record has only text, and others have a prompt and a response.")
        if {"instruction", "input"} <= first_places.keys():
            raise UsageError(f"{first_places['input']}: this record lacks the instruction that others have.")
        if found.text:
            read, text = {found.text}, row[found.text]
            yield Document(place, ["" if text is None else as_text(place, found.text, text)])
        else:
            read = {*found, *_SYSTEM, *(["input"] if found.prompt == "instruction" and not columns.prompt else [])}
            yield from _records(place, {name: row[name] for name in read & row.keys()}, found, columns.needs_response)
        unread.update(itertools.islice(row.keys() - read - {""}, max(0, 100 - len(unread))))
    if not first_places:
        raise UsageError(f"{file} holds no records.")
    if unread:
        log.info(f"{file}: these columns are not read: {', '.join(map(repr, sorted(unread)[:10]))}.")


def _records(place: str, row: dict[str, Any], found: _Found, training: bool) -> Iterator[Record]:
    """Training takes each of the assistant's turns after the turns before it. Sampling takes only the last."""
    prompt, response = row[found.prompt or found.conversation], row.get(found.response)
    if found.conversation or holds_turns(prompt):
        turns = as_turns(place, found.prompt or found.conversation, prompt)
    elif isinstance(prompt, list):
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
        yield Record(place, _prompt(turns[:index]), turns[index].content)


def _prompt(turns: list[Turn]) -> str | list[dict[str, str]]:
    if [turn.role for turn in turns] == ["user"]:
        return turns[0].content
    return [{"role": turn.role, "content": turn.content} for turn in turns]
