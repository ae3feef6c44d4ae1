"""Turns a file's records or documents into tokens."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.data.batches import Example
from diffusiongemma_jax.data.notes import Notes
from diffusiongemma_jax.data.reader import Reader
from diffusiongemma_jax.data.records import Document, Record
from diffusiongemma_jax.data.split import text_hash
from diffusiongemma_jax.hub.messages import as_messages, text_of
from diffusiongemma_jax.hub.prompts import tokenise_prompt
from diffusiongemma_jax.hub.tokenizers import HubTokenizer, Tokenizer
from diffusiongemma_jax.model import VisionConfig
from diffusiongemma_jax.tasks import Problem

_CHARACTERS_AT_ONCE = 1 << 20
_CHANGED = (
    "the tokenizer normalises a response, or lacks one of its characters, so a slightly different text is trained"
)


class Reply(NamedTuple):
    """A record's tokens."""

    record: Record
    example: Example

    @property
    def has_blank(self) -> bool:
        prompt, answer = self.record.problem
        return not (answer or "").strip() or not text_of(as_messages(prompt)[-1]["content"], "image").strip()


class Passage(NamedTuple):
    """A document's tokens, or some of a long one's. The first has BOS if the model uses it, and the last has EOS."""

    place: str
    text: str
    tokens: np.ndarray
    is_last: bool


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer
    reader: Reader
    vision: Callable[[], VisionConfig]  # called only for an image

    def encode(self, file: str, notes: Notes) -> Iterator[Reply | Passage]:
        items: Iterator[Any] = self.reader.read_file(file, notes)
        first = next(items)
        items = itertools.chain([first], items)
        return self._passages(items, notes) if isinstance(first, Document) else self._replies(items, notes)

    def _replies(self, records: Iterable[Record], notes: Notes) -> Iterator[Reply]:
        tokenizer = self.tokenizer.for_plain_text(False)
        task = self.reader.task
        for record in records:
            try:
                example = tokenise(tokenizer, record.problem, record.thought, self.vision)
                problem = without_thought(record.problem, tokenizer)
            except UsageError as error:
                raise UsageError(f"{record.place}: {error}") from error
            answer = problem.answer or ""
            if task is not None and not task.is_correct(problem, answer):
                raise UsageError(f"{record.place}: the task rejects this record's own response. Mend or remove it.")
            if isinstance(tokenizer, HubTokenizer) and answer.strip() not in tokenizer.spell(example.reply):
                notes.add(_CHANGED)
            turns = (text_of(turn["content"]) for turn in as_messages(record.prompt))
            note_special_tokens([*turns, record.thought or "", answer], tokenizer, notes)
            yield Reply(record, example)

    def _passages(self, documents: Iterable[Document], notes: Notes) -> Iterator[Passage]:
        opening, ending = self.tokenizer.for_plain_text(True).prompt(""), self.tokenizer.stop_tokens[:1]
        pieces = ((document.place, *piece) for document in documents for piece in _pieces(document.chunks))
        is_first = True
        while group := _take(pieces):
            encoded = self.tokenizer.documents([text for _, text, _ in group])
            for (place, text, is_last), tokens in zip(group, encoded, strict=True):
                note_special_tokens([text], self.tokenizer, notes)
                parts = (opening if is_first else (), tokens, ending if is_last else ())
                yield Passage(place, text, np.concatenate([np.asarray(part, np.int32) for part in parts]), is_last)
                is_first = is_last


def tokenise(
    tokenizer: Tokenizer,
    problem: Problem,
    thought: str | None = None,
    vision: Callable[[], VisionConfig] = VisionConfig,
) -> Example:
    """The prompt has thinking switched on if the reply has a thought."""
    spelt, _ = tokenizer.thought_in(problem.answer or "")
    if spelt or thought is not None or tokenizer.think is not None:
        thought = (thought or "").strip()
        tokenizer = tokenizer.for_thinking(bool(thought or spelt))
    prompt = tokenise_prompt(problem.prompt, tokenizer, vision)
    reply = tokenizer.reply(problem.prompt, problem.answer or "", thought or "")
    return Example(np.array(prompt.tokens, np.int32), np.array(reply, np.int32), prompt.images)


def without_thought(problem: Problem, tokenizer: Tokenizer | None) -> Problem:
    """A reply is judged without its thought, and so the expected response must lose its own."""
    if tokenizer is None or not problem.answer:
        return problem
    return problem._replace(answer=tokenizer.thought_in(problem.answer)[1])


def note_special_tokens(texts: Iterable[str], tokenizer: Tokenizer, notes: Notes) -> None:
    if isinstance(tokenizer, HubTokenizer) and not tokenizer.special_tokens:
        for spelling in filter(None, map(tokenizer.first_special, texts)):
            notes.add_name("these spell special tokens, and stay text unless data.special_tokens is set", spelling)


def document_hash(text: str) -> int:
    """Of its first piece, which is all of any but a very long document."""
    return text_hash(next(_pieces([text]))[0].strip())


def _pieces(chunks: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Cuts a long text before a space, where tokenizers cut anyway. The cuts do not depend on how it was read."""
    held = ""
    for chunk in chunks:
        held += chunk
        while len(held) > _CHARACTERS_AT_ONCE:
            cut = len(held[: max(0, held.rfind(" ", 0, _CHARACTERS_AT_ONCE))].rstrip()) or _CHARACTERS_AT_ONCE
            yield held[:cut], False
            held = held[cut:]
    yield held, True


def _take(pieces: Iterator[tuple[str, str, bool]]) -> list[tuple[str, str, bool]]:
    group, size = [], 0
    while size < _CHARACTERS_AT_ONCE and (piece := next(pieces, None)):
        group.append(piece)
        size += len(piece[1]) + 100  # Even an empty one takes memory.
    return group
