"""Prompts and responses from a user's file."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.data.tables import Number, Row, column_name, delimited_rows, json_rows
from diffusiongemma_jax.data.text_files import read_text
from diffusiongemma_jax.tasks import Problem, Task

# In order of preference.
_PROMPTS = ("prompt", "question", "puzzle", "instruction", "input", "messages")
_RESPONSES = ("response", "completion", "answer", "solution", "output")
_JSON, _DELIMITED = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")

log = logging.getLogger(__name__)


class Record(NamedTuple):
    place: str  # the file and line, for messages
    prompt: Any  # text; in JSON, also a list of messages or of token ids
    response: str | None

    def problem(self, task: Task | None) -> Problem:
        """The record as text, checked and tidied by `task` if there is one."""
        if not isinstance(self.prompt, str):
            raise UsageError(f"{self.place}: the prompt must be text here. Messages and ids are only for sampling.")
        problem = Problem(self.prompt, self.response)
        try:
            return problem if task is None else task.read(problem)
        except ValueError as error:
            raise UsageError(f"{self.place}: {error}.") from error


@dataclass(frozen=True)
class Columns:
    """Which columns to read. One that is not named is recognised by its usual names."""

    prompt: str = ""
    response: str = ""
    needs_response: bool = False

    def find(self, names: Iterable[str]) -> tuple[str, str | None] | None:
        present = set(names)
        prompts = [column_name(self.prompt)] if self.prompt else _PROMPTS
        responses = [column_name(self.response)] if self.response else _RESPONSES
        prompt = next((name for name in prompts if name in present), None)
        response = next((name for name in responses if name in present), None)
        if prompt is None or (response is None and (self.needs_response or self.response)):
            return None
        return prompt, response

    def missing(self, place: str, found: str) -> UsageError:
        wanted = f"a prompt column ({self.prompt or ', '.join(_PROMPTS)})"
        if self.needs_response or self.response:
            wanted += f" and a response column ({self.response or ', '.join(_RESPONSES)})"
        return UsageError(
            f"{place}: expected {wanted}, but found {found[:120]}. "
            "Rename them, or set prompt_column and response_column."
        )


def holds_records(text: str, file: str) -> bool:
    """By its extension, or because it is a spreadsheet's tab-separated `.txt`."""
    header = [column_name(cell.strip('"')) for cell in text[:1000].partition("\n")[0].split("\t")]
    return _extension(file) in (*_JSON, *_DELIMITED) or Columns(needs_response=True).find(header) is not None


def parse_records(text: str, file: str, columns: Columns) -> list[Record]:
    if _extension(file) in _JSON:
        rows: Iterator[Row] | None = json_rows(text, file)
    else:
        rows = delimited_rows(text, file, lambda names: columns.find(names) is not None)
    if rows is None:
        raise columns.missing(file, "the header " + repr(text.strip().partition("\n")[0]))
    records, first_lines, unread = [], dict[str, int](), set[str]()
    for line, row in rows:
        if (found := columns.find(row)) is None:
            if "messages" in row and not columns.prompt:
                raise UsageError(f"{file}, line {line}: training takes a prompt and a response, not a conversation.")
            raise columns.missing(f"{file}, line {line}", ", ".join(row) or "none")
        unread |= row.keys() - {"", *found, *(["input"] if found[0] == "instruction" and not columns.prompt else [])}
        first_lines.setdefault(found[0], line)
        records.append(_record(f"{file}, line {line}", row, columns, *found))
    if {"instruction", "input"} <= first_lines.keys():
        raise UsageError(f"{file}, line {first_lines['input']}: this record lacks the instruction that others have.")
    if not records:
        raise UsageError(f"{file} holds no records.")
    if unread:
        log.info(f"{file}: these columns are not read: {', '.join(map(repr, sorted(unread)[:10]))}.")
    return records


def read_prompts(file: str, columns: Columns) -> list[Record]:
    """Records, or text with one prompt a line. Blank lines are skipped."""
    text = read_text(file)
    if holds_records(text, file) or columns.prompt or columns.response:
        return parse_records(text, file, columns)
    lines = enumerate(text.split("\n"), 1)
    return [Record(f"{file}, line {number}", line, None) for number, line in lines if line.strip()]


def read_problems(file: str, task: Task, columns: Columns) -> list[Problem]:
    return [record.problem(task) for record in read_prompts(file, columns)]


def _extension(file: str) -> str:
    return Path(file).suffix.strip().lower()


def _record(place: str, row: dict[str, Any], columns: Columns, prompt_name: str, response_name: str | None) -> Record:
    prompt = row[prompt_name]
    if isinstance(prompt, list):
        prompt = [int(item) if isinstance(item, Number) and item.isdecimal() else item for item in prompt]
    else:
        prompt = _text(place, prompt_name, prompt)
        if prompt_name == "instruction" and not columns.prompt and row.get("input"):
            prompt += "\n\n" + _text(place, "input", row["input"])
    if response_name is None or not (columns.needs_response or isinstance(row[response_name], str | bool)):
        return Record(place, prompt, None)
    return Record(place, prompt, _text(place, response_name, row[response_name]))


def _text(place: str, name: str, value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        raise UsageError(f"{place}: {name} must be text, not {'null' if value is None else repr(value)[:60]}.")
    if value != value.encode(errors="replace").decode():
        raise UsageError(f"{place}: {name} holds half of a Unicode surrogate pair. Remove it.")
    return str(value)
