"""From one row of a file to its prompts and responses."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.data.cells import Turn, as_text, as_turns, holds_turns, parsed_turns, role_of, says_no
from diffusiongemma_jax.data.columns import CHOICES, MASKS, NO_PASSAGE, PASSAGES, SYSTEM, Cells, Columns, Found
from diffusiongemma_jax.data.images import illustrated
from diffusiongemma_jax.data.notes import Notes
from diffusiongemma_jax.data.tables import JsonNumber
from diffusiongemma_jax.tasks import Problem
from diffusiongemma_jax.text.messages import as_messages, text_of
from diffusiongemma_jax.text.tools import ToolCall

MAX_TURN_CHARACTERS = 16 << 20  # Each is tokenised whole.
_SHORTEST_QUOTE = 40  # A shorter passage may stand in its question by chance.


class Record(NamedTuple):
    """One reply. In SFT, a conversation gives a record for each of the assistant's turns."""

    place: str  # the file and line, for messages
    prompt: Any  # text, or a list of messages; for sampling, also a list of token ids
    response: str | None
    as_asked: Any  # the prompt without a task's instructions; or its `canonical` form, if the task has one
    thought: str | None = None  # Empty says that thinking is off, and None says nothing.
    row: dict[str, Any] | None = None  # every column, where a reward may read any
    tools: Sequence[Any] = ()  # what the prompt offers
    tool_calls: Sequence[ToolCall] = ()  # what the response calls

    @property
    def problem(self) -> Problem:
        return Problem(self.prompt, self.response)


class Document(NamedTuple):
    """Running text, with no prompt."""

    place: str
    chunks: Iterable[str]  # A plain text file is one document, of any size. Read it before asking for the next.


@dataclass(frozen=True)
class RowParser:
    """Makes records of one row's cells. Every layout first becomes a list of turns."""

    place: str
    cells: Cells
    found: Found
    columns: Columns
    folder: str  # from which the paths of images count
    notes: Notes

    def supervised(self) -> Iterator[Record]:
        """Each of the assistant's turns that is trained on, after the turns before it."""
        self._refuse_masked()
        turns = self._turns(needs_response=True)
        # An opening line by the assistant answers nothing, and generation never starts there.
        first_question = next((index for index, turn in enumerate(turns) if turn.role == "user"), len(turns))
        replies = [index for index, turn in enumerate(turns) if turn.supervised and index > first_question]
        if not replies:
            raise UsageError(f"{self.place}: this conversation has no reply to train on. Mend or remove it.")
        if replies[-1] < len(turns) - 1:
            self.notes.add("the turns after a conversation's last trained reply are not used")
        for index in replies:
            prompt = _prompt(turns[:index])
            reply = turns[index]
            yield Record(self.place, prompt, reply.content, prompt, reply.thought, tool_calls=reply.tool_calls)

    def question(self) -> Record:
        """All but a last turn by the assistant, which is the expected response."""
        cell = self.cells[self._prompt_column]
        if self.found.prompt and isinstance(cell, list) and not holds_turns(cell):
            if self.cells.get(self.columns.image):
                raise UsageError(f"{self.place}: token ids are used as given, and take no image. Give it as text.")
            ids = [int(id) if isinstance(id, JsonNumber) and id.isdecimal() else id for id in cell]
            return Record(self.place, ids, None, ids)
        turns = self._turns(needs_response=False)
        response = turns.pop() if turns[-1].role == "assistant" and len(turns) > 1 else None
        if response and not response.supervised:
            self.notes.add("a masked last turn is not taken as the expected response")
        prompt = _prompt(turns)
        if not response or not response.supervised:
            return Record(self.place, prompt, None, prompt)
        return Record(self.place, prompt, response.content, prompt, tool_calls=response.tool_calls)

    def refuse_lost_choices(self, prompt: Any) -> None:
        """For after a task has had its turn to read them."""
        if self.columns.context == NO_PASSAGE:
            return
        for name in self.cells.keys() & set(CHOICES) - self.cells.read:
            choices = dict.get(self.cells, name) or []
            asked = "\n".join(text_of(turn["content"]) for turn in as_messages(prompt))
            if not all(word in asked for word in re.findall(r"\w+", str(choices))):
                raise UsageError(
                    f"{self.place}: the question would be asked without its {name}. Use the task multiple_choice, "
                    "or set context_column to none to ask it alone."
                )

    def _refuse_masked(self) -> None:
        unnamed = {name: cell for name, cell in self.cells.items() if name not in self.columns.named}
        label = unnamed.get("label")
        if says_no(label) and (self.found.response == "completion" or str(label).lower() == "false"):
            raise UsageError(f"{self.place}: label is false, as for a completion to avoid. Remove those records.")
        for name in MASKS:
            if says_no(unnamed.get(name)):
                raise UsageError(
                    f"{self.place}: {name} may say that this record, or a part of it, is not to be trained on. "
                    'Remove the record, or the column. To mask a turn, give its message "weight": 0.'
                )

    @property
    def _prompt_column(self) -> str:
        return self.found.prompt or self.found.conversation

    def _turns(self, needs_response: bool) -> list[Turn]:
        turns = self._asked()
        if self.found.response and turns[-1].role != "assistant":
            turns = self._answered(turns, needs_response)
        turns = self._with_passage(self._with_system(turns))
        images = (self.cells.get(self.columns.image) or []) if self.columns.image else None
        turns = illustrated(self.place, turns, images, self.folder)
        last = max((index for index, turn in enumerate(turns) if turn.role == "assistant"), default=-1)
        if self.columns.thought and turns[last].thought is None:
            is_empty = self.cells.get(self.columns.thought) is None
            turns[last] = turns[last]._replace(thought="" if is_empty else self._text(self.columns.thought))
        if any(len(text_of(turn.content)) > MAX_TURN_CHARACTERS for turn in turns):
            raise UsageError(f"{self.place}: a prompt or a response may have {MAX_TURN_CHARACTERS:,} characters.")
        return turns

    def _asked(self) -> list[Turn]:
        name = self._prompt_column
        cell = parsed_turns(self.cells[name])
        if self.found.conversation or holds_turns(cell):
            turns = as_turns(self.place, name, cell, self.notes)
            is_replaced = self.columns.response and turns[-1].role == "assistant" and len(turns) > 1
            return turns[:-1] if is_replaced else turns
        text = self._text(name)
        if name == "instruction" and not self.columns.prompt and self.cells.get("input") not in (None, ""):  # Alpaca
            text += "\n\n" + self._text("input")
        return [Turn("user", text)]

    def _answered(self, asked: list[Turn], needs_response: bool) -> list[Turn]:
        name = self.found.response
        cell = self.cells[name]
        # After a prompt of plain text, JSON may be the very text to write, unless it ends in the assistant's turn.
        if _ends_in_a_reply(parsed_turns(cell)) or holds_turns(parsed_turns(self.cells[self._prompt_column])):
            cell = parsed_turns(cell)
        if holds_turns(cell):
            return self._joined(asked, as_turns(self.place, name, cell, self.notes))
        if isinstance(cell, list) and cell and self.columns.response:
            cell = self._only_answer(name, cell)
        if needs_response or (self.columns.response and cell is not None) or isinstance(cell, str | int | float):
            return [*_as_context(asked), Turn("assistant", as_text(self.place, name, cell), supervised=True)]
        self.cells.read.discard(name)  # It is no text, though a task or a reward may still read it.
        return asked

    def _joined(self, asked: list[Turn], answer: list[Turn]) -> list[Turn]:
        """Preference data often repeats the prompt at the start of each response."""
        if answer[0].role == "assistant" and asked[0].role != "assistant":
            return [*_as_context(asked), *answer]
        system = [turn for turn in asked if turn.role == "system"]
        wanted = [turn[:2] for turn in asked if turn.role != "system"]
        for end in range(len(wanted), len(answer) + 1):
            if [turn[:2] for turn in answer[end - len(wanted) : end]] == wanted:
                if system and answer[0].role == "system" and answer[0][:2] != system[0][:2]:
                    break
                return [*_as_context((system if answer[0].role != "system" else []) + answer[:end]), *answer[end:]]
        if answer[0].role == "assistant":
            return [*_as_context(asked), *answer]
        raise UsageError(
            f"{self.place}: {self.found.response} is a whole conversation, and the prompt is not its start. "
            f"To read it alone, set prompt_column to {self.found.response}, and no response_column."
        )

    def _only_answer(self, name: str, answers: list[Any]) -> str:
        """SQuAD lists an answer once for each person who gave it."""
        different = {as_text(self.place, name, answer) for answer in answers}
        if len(different) > 1:
            raise UsageError(f"{self.place}: {name} lists {len(different)} answers. Name one, as {name}.0 does.")
        return different.pop()

    def _with_system(self, turns: list[Turn]) -> list[Turn]:
        given = {self._text(name) for name in SYSTEM if self.cells.get(name)}
        if len(given | {turn.content for turn in turns[:1] if turn.role == "system"}) > 1:
            raise UsageError(f"{self.place}: this record has two different system prompts. Remove one.")
        return [Turn("system", given.pop()), *turns] if given and turns[0].role != "system" else turns

    def _with_passage(self, turns: list[Turn]) -> list[Turn]:
        """The passage goes before the first question, unless the prompt quotes it already."""
        first = next((index for index, turn in enumerate(turns) if turn.role == "user"), None)
        if first is None or self.columns.context == NO_PASSAGE:
            return turns
        usual = [name for name in PASSAGES if name not in (*self.found, *self.columns.named)]
        names = [self.columns.context] if self.columns.context else usual
        passages = {self._passage(name) for name in names} - {""}
        if len(passages) > 1:
            listed = " and ".join(name for name in names if name in self.cells)
            raise UsageError(f"{self.place}: {listed} could each be the passage. Set context_column to one, or none.")
        passage = passages.pop() if passages else ""
        is_quoted = any(passage in text_of(turn.content) for turn in turns[: first + 1])
        if not passage or (is_quoted and len(passage) >= _SHORTEST_QUOTE):
            return turns
        opening = passage + "\n\n"
        content = turns[first].content
        content = opening + content if isinstance(content, str) else [{"type": "text", "text": opening}, *content]
        return [*turns[:first], turns[first]._replace(content=content), *turns[first + 1 :]]

    def _passage(self, name: str) -> str:
        cell = self.cells.get(name)
        paragraphs = [] if cell is None else cell if isinstance(cell, list) else [cell]
        if any(isinstance(paragraph, dict | list) for paragraph in paragraphs):
            raise UsageError(
                f"{self.place}: {name} is not text. Set context_column to the passage inside it, as in {name}.text, "
                "or to none."
            )
        return "\n\n".join(as_text(self.place, name, paragraph) for paragraph in paragraphs).strip()

    def _text(self, name: str) -> str:
        return as_text(self.place, name, self.cells[name])


def _ends_in_a_reply(cell: Any) -> bool:
    last = cell[-1] if holds_turns(cell) else None
    return isinstance(last, dict) and role_of(last.get("role", last.get("from"))) == "assistant"


def _as_context(turns: list[Turn]) -> list[Turn]:
    return [turn._replace(supervised=False) for turn in turns]


def _prompt(turns: list[Turn]) -> str | list[dict[str, Any]]:
    if [turn.role for turn in turns] == ["user"] and isinstance(turns[0].content, str):
        return turns[0].content
    return list(map(_message, turns))


def _message(turn: Turn) -> dict[str, Any]:
    """An earlier turn loses its thought, as in generation. That of a call is the template's to keep or drop."""
    message = {"role": turn.role, "content": turn.content, **turn.answers}
    if turn.tool_calls:
        message["tool_calls"] = turn.tool_calls
        if turn.thought:
            message |= dict.fromkeys(("reasoning", "reasoning_content"), turn.thought.strip())
    return message
