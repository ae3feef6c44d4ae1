"""Turns records or documents into tokens."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.data.batches import Example, Row
from diffusiongemma_jax.data.images import by_content, content_hash
from diffusiongemma_jax.data.notes import Notes
from diffusiongemma_jax.data.prompts import Prompt, for_rewards
from diffusiongemma_jax.data.reader import Reader
from diffusiongemma_jax.data.records import Document, Record
from diffusiongemma_jax.data.split import Hashes, Split, text_hash
from diffusiongemma_jax.model import VisionConfig
from diffusiongemma_jax.tasks import Problem
from diffusiongemma_jax.text.hub_tokenizer import HubTokenizer
from diffusiongemma_jax.text.messages import as_messages, text_of
from diffusiongemma_jax.text.prompts import checked_ids, tokenise_prompt
from diffusiongemma_jax.text.tokenizers import Tokenizer
from diffusiongemma_jax.text.tools import ToolCall

_CHARACTERS_AT_ONCE = 1 << 20
_NO_TOKENS = np.zeros(0, np.int32)
_CHANGED = (
    "the tokenizer normalises a response, or lacks one of its characters, so a slightly different text is trained"
)


class Tokenised(NamedTuple):
    """All that training needs of a record."""

    place: str
    example: Example
    problem: Problem | None = None  # where a task or a reward will score it
    for_rewards: str = ""  # where prompts alone are read

    def as_row(self) -> Row | Prompt:
        """What a dataset holds for it."""
        tokens = np.asarray(self.example.prompt)
        return Prompt(self.place, tokens, self.for_rewards, self.example.images) if self.for_rewards else [self.example]

    @property
    def for_fingerprint(self) -> str:
        """`for_rewards`, with a hash in place of each image, so that files may move and may not change."""
        text = self.for_rewards
        for image in self.example.images:
            text = text.replace(json.dumps(image.source, ensure_ascii=False), content_hash(image.source))
        return text


class Encoded(NamedTuple):
    """A record, or a piece of a document, on its way to the token cache. A document's prompt is its first token."""

    tokenised: Tokenised
    hashes: Hashes
    content: str  # what the data's fingerprint covers
    is_blank: bool  # It has no prompt or no response, or is a document with no text.
    is_document: bool = False
    is_last: bool = True  # False if the document goes on


@dataclass(frozen=True)
class Encoder:
    """Tokenises what `reader` reads. If its job is `rl`, that is prompts alone."""

    tokenizer: Tokenizer
    reader: Reader
    split: Split
    vocab_size: int
    vision: Callable[[], VisionConfig]  # called only for an image

    def encode(self, file: str, notes: Notes) -> Iterator[Encoded]:
        """Streams one file."""
        items: Iterator[Any] = self.reader.read_file(file, notes)
        first = next(items)
        items = itertools.chain([first], items)
        if isinstance(first, Document):
            return self._documents(items, notes)
        encode = self._prompt if self.reader.job == "prompts" else self._pair
        return (encode(record, notes) for record in items)

    def tokenise(self, record: Record) -> Tokenised:
        """One record, from a file or from a task's generator."""
        try:
            tokenizer = self.tokenizer.with_tools(record.tools)
            if self.reader.job != "prompts":
                tokenizer = tokenizer.for_plain_text(False)
                example = tokenise(tokenizer, record.problem, record.thought, self.vision, record.tool_calls)
                return Tokenised(record.place, example, without_thought(record.problem, tokenizer))
            prompt = tokenise_prompt(record.prompt, tokenizer, self.vision)
            ids = checked_ids(prompt.tokens, "the prompt", self.vocab_size, may_be_empty=True)
        except UsageError as error:
            raise UsageError(f"{record.place}: {error}") from error
        example = Example(np.array(ids, np.int32), _NO_TOKENS, prompt.images)
        return Tokenised(record.place, example, record.problem, for_rewards(record.problem, record.row or {}))

    def _prompt(self, record: Record, notes: Notes) -> Encoded:
        if not self.split.is_version_1:  # Such a run's identity has its responses whole.
            record = record._replace(response=without_thought(record.problem, self.tokenizer).answer)
        tokenised = self.tokenise(record)
        if record.prompt == "":  # It is dropped, though a chat template would give it tokens.
            tokenised = tokenised._replace(example=Example(_NO_TOKENS, _NO_TOKENS))
        self._note_special_tokens(_turns_of(record), notes)
        content = tokenised.for_fingerprint + _tool_use(record)
        return Encoded(tokenised, self.split.hashes(record), content, is_blank=False)

    def _pair(self, record: Record, notes: Notes) -> Encoded:
        tokenised = self.tokenise(record)
        problem = tokenised.problem
        assert problem is not None
        answer = problem.answer or ""
        if self.reader.task is None:
            tokenised = tokenised._replace(problem=None)
        elif not self.reader.task.is_correct(problem, answer):
            raise UsageError(f"{record.place}: the task rejects this record's own response. Mend or remove it.")
        is_hub = isinstance(self.tokenizer, HubTokenizer)
        if is_hub and answer.strip() not in self.tokenizer.spell(list(tokenised.example.reply)):
            notes.add(_CHANGED)
        self._note_special_tokens([*_turns_of(record), record.thought or "", answer], notes)
        pair = [by_content(record.prompt), record.response]
        content = json.dumps(pair if record.thought is None else [pair, record.thought]) + _tool_use(record)
        last = as_messages(record.prompt)[-1]
        has_question = last["role"] == "tool" or text_of(last["content"], "image").strip()
        is_blank = not has_question or not (record.tool_calls or (record.response or "").strip())
        return Encoded(tokenised, self.split.hashes(record), content, is_blank)

    def _documents(self, documents: Iterable[Document], notes: Notes) -> Iterator[Encoded]:
        """A document's first piece has BOS if the model uses it, and its last has EOS."""
        opening = self.tokenizer.for_plain_text(True).prompt("")
        ending = self.tokenizer.stop_tokens[:1]
        pieces = ((document.place, *piece) for document in documents for piece in _pieces(document.chunks))
        is_first = True
        while group := _take(pieces):
            encoded = self.tokenizer.documents([text for _, text, _ in group])
            for (place, text, is_last), ids in zip(group, encoded, strict=True):
                self._note_special_tokens([text], notes)
                spans = (opening if is_first else (), ids, ending if is_last else ())
                tokens = np.concatenate([np.asarray(span, np.int32) for span in spans])
                example = Example(tokens[:1], tokens[1:]) if is_first else Example(_NO_TOKENS, tokens)
                key = document_hash(text)
                is_blank = is_first and is_last and (len(tokens) < 2 or not text.strip())
                content = json.dumps([text, is_last])
                yield Encoded(Tokenised(place, example), Hashes(key, key, (key, key)), content, is_blank, True, is_last)
                is_first = is_last

    def _note_special_tokens(self, texts: Iterable[str], notes: Notes) -> None:
        if isinstance(self.tokenizer, HubTokenizer) and not self.tokenizer.special_tokens:
            for spelling in filter(None, map(self.tokenizer.first_special, texts)):
                notes.add_name("these spell special tokens, and stay text unless data.special_tokens is set", spelling)


def tokenise(
    tokenizer: Tokenizer,
    problem: Problem,
    thought: str | None = None,
    vision: Callable[[], VisionConfig] = VisionConfig,
    tool_calls: Sequence[ToolCall] = (),
) -> Example:
    """A prompt and its reply as SFT trains on them. The prompt has thinking switched on if the reply has a thought."""
    spelt, _ = tokenizer.thought_in(problem.answer or "")
    if spelt or thought is not None or tokenizer.think is not None:
        thought = (thought or "").strip()
        tokenizer = tokenizer.for_thinking(bool(thought or spelt))
    prompt = tokenise_prompt(problem.prompt, tokenizer, vision)
    reply = tokenizer.reply(problem.prompt, problem.answer or "", thought or "", tool_calls)
    return Example(np.array(prompt.tokens, np.int32), np.array(reply, np.int32), prompt.images)


def without_thought(problem: Problem, tokenizer: Tokenizer | None) -> Problem:
    """A reply is judged without its thought, and so the expected response must lose its own."""
    if tokenizer is None or not problem.answer:
        return problem
    return problem._replace(answer=tokenizer.thought_in(problem.answer)[1])


def document_hash(text: str) -> int:
    """Of its first piece, which is all of any but a very long document."""
    return text_hash(next(_pieces([text]))[0].strip())


def _tool_use(record: Record) -> str:
    """Its part of the data's fingerprint."""
    return json.dumps([record.tools, record.tool_calls]) if record.tools or record.tool_calls else ""


def _turns_of(record: Record) -> list[str]:
    return [text_of(turn["content"]) for turn in as_messages(record.prompt)]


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
    group = []
    size = 0
    while size < _CHARACTERS_AT_ONCE and (piece := next(pieces, None)):
        group.append(piece)
        size += len(piece[1]) + 100  # Even an empty one takes memory.
    return group
