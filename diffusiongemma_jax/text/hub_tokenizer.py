"""A Hugging Face checkpoint's own tokenizer and chat template, through `transformers`."""

import contextlib
import functools
import hashlib
import importlib
import itertools
import json
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from diffusiongemma_jax.core.buckets import on_disk
from diffusiongemma_jax.core.errors import UsageError, brief
from diffusiongemma_jax.text.call_formats import CallFormat, broken, unbroken
from diffusiongemma_jax.text.chat_template import ChatTemplate, escape_around_thought
from diffusiongemma_jax.text.control_tokens import ControlTokens
from diffusiongemma_jax.text.dates import parse_date
from diffusiongemma_jax.text.messages import Messages, as_messages, only_turn
from diffusiongemma_jax.text.thoughts import KNOWN_TAGS, ThoughtTags, split_thought
from diffusiongemma_jax.text.tokenizers import NO_TOOLS, Reply, Tokenizer
from diffusiongemma_jax.text.tools import ToolCall, checked_calls, checked_tools


def import_transformers() -> Any:
    """It takes seconds, and a model from scratch never needs it."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would complain that PyTorch is missing.
    return importlib.import_module("transformers")


class _Loaded:
    """What takes seconds to make for a large vocabulary, and is shared by a tokenizer's variants."""

    def __init__(self, folder: Path, stop_tokens: tuple[int, ...]) -> None:
        transformers = import_transformers()
        try:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(on_disk(folder), trust_remote_code=False)
        except Exception as error:  # The tokenizers library raises plain Exception.
            raise UsageError(f"Cannot load the tokenizer in {folder}: {brief(error)}. Fetch it again.") from error
        added = self.tokenizer.get_added_vocab()
        template = str(self.tokenizer.chat_template)
        as_tokens = [tags for tags in KNOWN_TAGS if tags.opening in added and tags.closing in added]
        as_text = [tags for tags in KNOWN_TAGS if tags.opening in template or tags.closing in template]
        self.tags: ThoughtTags | None = next(iter(as_tokens + as_text), None)
        self.tag_ids = (added[as_tokens[0].opening], added[as_tokens[0].closing]) if as_tokens else (-1, -1)
        spellings = (self.tags.opening, self.tags.closing) if self.tags else ()
        self.controls = ControlTokens(self.tokenizer, stop_tokens, spellings)
        self.checked: set[int] = set()
        self._added = added

    @functools.cached_property
    def call_format(self) -> CallFormat:
        if self.tokenizer.chat_template is None:
            raise UsageError(NO_TOOLS)
        return ChatTemplate(self.tokenizer, self.controls, self.tags, None, "", False, "", self.checked).call_format()

    def decode(self, tokens: Sequence[int], spelt: bool = False) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=not spelt, clean_up_tokenization_spaces=False)

    def decode_with_calls(self, tokens: Sequence[int]) -> str:
        """Where the marks of a call are tokens, only those tokens make a call, and no text that spells them does."""
        marks = {self._added[mark]: mark for mark in self.call_format.marks if mark in self._added}
        return "".join(
            "".join(marks[token] for token in run) if are_marks else broken(self.decode(list(run)), [*marks.values()])
            for are_marks, run in itertools.groupby(tokens, marks.__contains__)
        )


@dataclass(frozen=True)
class HubTokenizer(Tokenizer):
    """A checkpoint's own tokenizer and chat template."""

    folder: Path
    stop_tokens: tuple[int, ...]
    plain: bool = False
    think: bool | None = None
    date: str = ""
    special_tokens: bool = False
    tools: str = ""  # as JSON

    @property
    def writes_date(self) -> bool:
        return "strftime_now" in str(self._tokenizer.chat_template)

    @property
    def backend(self) -> Any:
        """The tokenizer of `transformers`."""
        return self._tokenizer

    @property
    def thought_marks(self) -> tuple[ThoughtTags | None, tuple[int, int]]:
        """The tags around a thought, and their ids, which are −1 if they are not tokens."""
        return self._loaded.tags, self._loaded.tag_ids

    def prompt(self, prompt: str | Messages) -> list[int]:
        if self._uses_template(prompt):
            return self._encode(self._template.prompt(as_messages(prompt)))
        # Many tokenizers name a BOS token that their model never saw at the start of a text.
        adds_bos = self._tokenizer.encode("a")[:1] == [self._tokenizer.bos_token_id]
        return [*([self._tokenizer.bos_token_id] if adds_bos else []), *self.document(only_turn(prompt)).tolist()]

    def reply(
        self, prompt: str | Messages, response: str, thought: str = "", tool_calls: Sequence[ToolCall] = ()
    ) -> list[int]:
        if not self._chats:
            if tool_calls:
                raise UsageError(NO_TOOLS)
            if thought:
                raise UsageError("This model has no chat template, and so no place for a thought. Remove it.")
            escaped = escape_around_thought(response, self._loaded.controls, self._loaded.tags)
            return [*self._encode(escaped), self.stop_tokens[0]]
        opening, written = self._template.reply(as_messages(prompt), response, thought, tool_calls)
        # In its context where that is possible, since some tokenizers put a space before a text that stands alone.
        before = self._encode(opening)
        tokens = self._encode(opening + written)
        tokens = tokens[len(before) :] if tokens[: len(before)] == before else self._encode(written)
        tokens = self._until_stop(tokens)
        if tool_calls:
            read = self._parse_calls(tokens[:-1], False, before).tool_calls
            if [call["function"] for call in read] != [call["function"] for call in checked_calls(tool_calls)]:
                raise UsageError(
                    "The chat template writes this tool call so that it is not read back as it was given. "
                    "Look for punctuation in its name or its keys, or for a null."
                )
        return tokens

    def _until_stop(self, tokens: list[int]) -> list[int]:
        stops = [place for place, token in enumerate(tokens) if token in self.stop_tokens]
        if not stops:
            return [*tokens, self.stop_tokens[0]]
        while len(stops) > 1 and stops[-2] >= len(tokens) - len(self._turn_ending):
            stops.pop()  # The template ends a turn with several, and generation stops at the first.
        return tokens[: stops[-1] + 1]

    def begun(self, prompt: str | Messages, start: str, continuation: str = "") -> list[int]:
        if not self._uses_template(prompt):
            return self.prompt(only_turn(prompt) + start + continuation)
        begun = self._template.begun(as_messages(prompt), start)
        return self._encode(begun + self._loaded.controls.escape(continuation))

    def unwritten_thought(self, prompt: str | Messages) -> list[int]:
        if not self._uses_template(prompt):
            return []
        return self._encode(self._template.unwritten_thought(as_messages(prompt)))

    def thought_in(self, response: str) -> tuple[str, str]:
        spelt = self._loaded.tags.find(response) if self._loaded.tags else None
        return (spelt.thought, spelt.answer) if spelt else ("", response)

    def first_special(self, text: str) -> str:
        return self._loaded.controls.first_spelt(text)

    def documents(self, texts: Sequence[str]) -> list[np.ndarray]:
        return self._loaded.controls.encode_texts(texts, self.special_tokens)

    def split(
        self, tokens: Sequence[int], cut: bool = False, prompt: Sequence[int] = (), spelt: bool = False
    ) -> tuple[str, str]:
        if self.tools and not spelt:
            return self._parse_calls(tokens, cut, prompt)[:2]
        decode = functools.partial(self._loaded.decode, spelt=spelt)
        return self._split(list(tokens), cut, prompt, decode)

    def parse(self, tokens: Sequence[int], cut: bool = False, prompt: Sequence[int] = ()) -> Reply:
        return self._parse_calls(tokens, cut, prompt) if self.tools else super().parse(tokens, cut, prompt)

    def _parse_calls(self, tokens: Sequence[int], cut: bool, prompt: Sequence[int]) -> Reply:
        thought, answer = self._split(list(map(int, tokens)), cut, prompt, self._loaded.decode_with_calls)
        text, calls = self._loaded.call_format.read(answer, cut)
        # Ids that differ within a conversation, and that a seed reproduces.
        asked = hashlib.sha256(np.asarray(prompt, np.int64).tobytes()).hexdigest()
        ids = (hashlib.sha256(f"{asked} {index} {call}".encode()).hexdigest()[:9] for index, call in enumerate(calls))
        return Reply(unbroken(thought), text, [{"id": id, **call} for id, call in zip(ids, calls, strict=True)])

    def _split(
        self, tokens: list[int], cut: bool, prompt: Sequence[int], decode: Callable[[list[int]], str]
    ) -> tuple[str, str]:
        opening, closing = self._loaded.tag_ids
        channel = self._loaded.tags.channel if self._loaded.tags else ""
        thought, answer = map(decode, split_thought(tokens, cut, prompt, opening, closing))
        if closing < 0:  # The template's tags, if it has any, are text and not tokens.
            return self.thought_in(answer)
        if closing in tokens:
            answer = answer.lstrip("\n")
        elif tokens[:1] == [opening]:
            answer = answer.removeprefix(channel).lstrip("\n")
        return "" if channel.startswith(thought) else thought.removeprefix(channel).strip("\n"), answer

    def spell(self, tokens: Iterable[int]) -> str:
        return self._tokenizer.decode(list(map(int, tokens)), clean_up_tokenization_spaces=False)

    def with_tools(self, tools: Sequence[Any] | None) -> Self:
        offered = [] if tools is None else checked_tools(tools)
        if offered:
            _ = self._loaded.call_format  # It refuses a template that has none.
        return self._with(tools=json.dumps(offered) if offered else "")

    def for_training(self) -> Self:
        # A base model may come with a template, and yet stop only at the end of a document.
        turn_end = self._first_mark(self.for_plain_text(False)._turn_ending)
        return self._with(stop_tokens=tuple(dict.fromkeys([*self.stop_tokens, *turn_end])))

    def every_stop_token(self) -> tuple[int, ...]:
        """`stop_tokens`, the tokenizer's EOS and the end of a turn. Published configs often name only one of them."""
        stops = list(self.stop_tokens)
        if self._tokenizer.chat_template is not None:
            with contextlib.suppress(UsageError):  # A template that takes no such chat can still continue text.
                turn_end = self._first_mark(self._encode(self._template.turn_ending()))
                # In some templates only the next turn's header ends an answer.
                stops += turn_end or self._first_mark(self._encode(self._template.turn_ending(followed=True)))
        if self._tokenizer.eos_token_id is not None:
            stops.append(self._tokenizer.eos_token_id)
        return tuple(dict.fromkeys(stops))

    def on_date(self, date: str) -> Self:
        return super().on_date(date)._with(date=date)

    def fingerprint(self) -> str:
        """Of the vocabulary and the template, and not of files, which `save` rewrites."""
        content = sorted(self._tokenizer.get_vocab().items()), self._tokenizer.chat_template, self.stop_tokens
        return hashlib.sha256(repr(content).encode()).hexdigest()

    def cache_key(self) -> str:
        rules = self._tokenizer.backend_tokenizer.to_str() if self._tokenizer.is_fast else ""
        day = parse_date(self.date) if self.writes_date else None
        settings = f"{rules} {self.think} {day} {self.special_tokens}{self.tools}"
        return self.fingerprint() + hashlib.sha256(settings.encode()).hexdigest()

    def save(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)

    def _with(self, **changes: Any) -> Self:
        """The variants of a tokenizer share what it has loaded."""
        if all(getattr(self, key) == value for key, value in changes.items()):
            return self
        changed = replace(self, **changes)
        changed.__dict__["_loaded"] = self._loaded
        return changed

    @functools.cached_property
    def _loaded(self) -> _Loaded:
        return _Loaded(self.folder, self.stop_tokens)

    @property
    def _tokenizer(self) -> Any:
        return self._loaded.tokenizer

    @property
    def _template(self) -> ChatTemplate:
        switches = (self.think, self.date, self.special_tokens, self.tools)
        return ChatTemplate(self._tokenizer, self._loaded.controls, self._loaded.tags, *switches, self._loaded.checked)

    @property
    def _chats(self) -> bool:
        return not self.plain and self._tokenizer.chat_template is not None

    def _uses_template(self, prompt: str | Messages) -> bool:
        """A model that was last trained on documents continues a string, but still has its template for messages."""
        is_chat = bool(self.tools) or not isinstance(prompt, str)
        return self._chats or (is_chat and self._tokenizer.chat_template is not None)

    @functools.cached_property
    def _turn_ending(self) -> list[int]:
        return self._encode(self._template.turn_ending()) if self._chats else []

    def _first_mark(self, tokens: Sequence[int]) -> list[int]:
        added = self._tokenizer.added_tokens_decoder
        return [token for token in tokens if token in added and self.spell([token]).strip()][:1]

    def _encode(self, escaped: str) -> list[int]:
        controls = self._loaded.controls
        return controls.encode(controls.unescape(escaped) if self.special_tokens else escaped)
