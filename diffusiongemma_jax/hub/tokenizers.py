"""Text to tokens and back. Training and generation both get their prompts from `Tokenizer.prompt`."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from diffusiongemma_jax.core.buckets import on_disk
from diffusiongemma_jax.core.errors import UsageError, brief
from diffusiongemma_jax.hub.chat_template import ChatTemplate, escape_around_thought
from diffusiongemma_jax.hub.control_tokens import ControlTokens
from diffusiongemma_jax.hub.dates import parse_date
from diffusiongemma_jax.hub.messages import Messages, as_messages, only_turn
from diffusiongemma_jax.hub.thoughts import KNOWN_TAGS, ThoughtTags, split_thought


class Tokenizer(Protocol):
    """Text stays text in every method, whatever it spells, unless `with_special_tokens` says otherwise."""

    @property
    def plain(self) -> bool:
        """Whether the model continues text, instead of answering prompts."""

    @property
    def think(self) -> bool | None:
        """The thinking switch. None leaves it to the template."""

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        """The ids that end a reply, EOS first."""

    @property
    def writes_date(self) -> bool:
        """Whether the chat template asks for the date, so that a prompt's tokens depend on the day."""

    def prompt(self, prompt: str | Messages) -> list[int]:
        """All that comes before the reply."""

    def reply(self, prompt: str | Messages, response: str, thought: str = "") -> list[int]:
        """What the model should write after `prompt`, with its stop token. `response` may start with a thought."""

    def begun(self, prompt: str | Messages, start: str, continuation: str = "") -> list[int]:
        """The prompt, and a reply whose answer has got as far as `start`. `continuation` is added untrimmed."""

    def unwritten_thought(self, prompt: str | Messages) -> list[int]:
        """The empty thought that the model writes before its answer, where its template has none."""

    def thought_in(self, response: str) -> tuple[str, str]:
        """The thought that `response` starts with, between this model's own tags, and its answer."""

    def first_special(self, text: str) -> str:
        """The first special token that `text` spells, or "" if there is none."""

    def document(self, text: str) -> np.ndarray:
        """Plain text, with no special tokens."""

    def documents(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Many at once, on all the cores."""

    def decode(self, tokens: Sequence[int], cut: bool = False) -> str:
        """The answer in a reply, which was `cut` off or else stopped by itself."""

    def split(
        self, tokens: Sequence[int], cut: bool = False, prompt: Sequence[int] = (), spelt: bool = False
    ) -> tuple[str, str]:
        """Its thought, and its answer. Special tokens show in them only if they are `spelt`."""

    def spell(self, tokens: Sequence[int]) -> str:
        """Every token as text, special ones too."""

    def for_plain_text(self, plain: bool) -> "Tokenizer":
        """This tokenizer with `plain` changed."""

    def for_thinking(self, think: bool | None) -> "Tokenizer":
        """This tokenizer with the thinking switch on, off, or as the template has it."""

    def for_training(self) -> "Tokenizer":
        """This tokenizer, with the token that ends a turn among its stop tokens."""

    def on_date(self, date: str) -> "Tokenizer":
        """This tokenizer with the template's date fixed, as YYYY-MM-DD. With "", it is always today."""

    def with_special_tokens(self, allowed: bool) -> "Tokenizer":
        """This tokenizer, making a special token of its spelling in a user's text if that is `allowed`."""

    def cache_key(self) -> str:
        """Differs between any two tokenizers that could encode a text differently."""

    def save(self, folder: Path) -> None:
        """Writes files that `transformers` loads."""


class _Loaded:
    """What takes seconds to make for a large vocabulary, and is shared by a tokenizer's variants."""

    def __init__(self, folder: Path, stop_tokens: tuple[int, ...]) -> None:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would complain that PyTorch is missing.
        import transformers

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
        self.checked: set[tuple[Any, ...]] = set()


@dataclass(frozen=True)
class HubTokenizer:
    """A checkpoint's own tokenizer and chat template."""

    folder: Path
    stop_tokens: tuple[int, ...]
    plain: bool = False
    think: bool | None = None
    date: str = ""
    special_tokens: bool = False

    @property
    def writes_date(self) -> bool:
        return "strftime_now" in str(self._tokenizer.chat_template)

    def prompt(self, prompt: str | Messages) -> list[int]:
        if self._uses_template(prompt):
            return self._encode(self._template.prompt(as_messages(prompt)))
        # Many tokenizers name a BOS token that their model never saw at the start of a text.
        adds_bos = self._tokenizer.encode("a")[:1] == [self._tokenizer.bos_token_id]
        return [*([self._tokenizer.bos_token_id] if adds_bos else []), *self.document(only_turn(prompt)).tolist()]

    def reply(self, prompt: str | Messages, response: str, thought: str = "") -> list[int]:
        if not self._chats:
            if thought:
                raise UsageError("This model has no chat template, and so no place for a thought. Remove it.")
            return [*self._encode(escape_around_thought(response, self._controls, self._tags)), self.stop_tokens[0]]
        opening, written = self._template.reply(as_messages(prompt), response, thought)
        # In its context where that is possible, since some tokenizers put a space before a text that stands alone.
        before = self._encode(opening)
        tokens = self._encode(opening + written)
        tokens = tokens[len(before) :] if tokens[: len(before)] == before else self._encode(written)
        stops = [place for place, token in enumerate(tokens) if token in self.stop_tokens]
        if not stops:
            return [*tokens, self.stop_tokens[0]]
        while len(stops) > 1 and stops[-2] >= len(tokens) - len(self._turn_ending):
            stops.pop()  # The template ends a turn with several, and generation stops at the first.
        return tokens[: stops[-1] + 1]

    def begun(self, prompt: str | Messages, start: str, continuation: str = "") -> list[int]:
        if not self._uses_template(prompt):
            return self.prompt(only_turn(prompt) + start + continuation)
        return self._encode(self._template.begun(as_messages(prompt), start) + self._controls.escape(continuation))

    def unwritten_thought(self, prompt: str | Messages) -> list[int]:
        if not self._uses_template(prompt):
            return []
        return self._encode(self._template.unwritten_thought(as_messages(prompt)))

    def thought_in(self, response: str) -> tuple[str, str]:
        spelt = self._tags.find(response) if self._tags else None
        return (spelt.thought, spelt.answer) if spelt else ("", response)

    def first_special(self, text: str) -> str:
        return self._controls.first_spelt(text)

    def document(self, text: str) -> np.ndarray:
        return self.documents([text])[0]

    def documents(self, texts: Sequence[str]) -> list[np.ndarray]:
        return self._controls.encode_texts(texts, self.special_tokens)

    def decode(self, tokens: Sequence[int], cut: bool = False) -> str:
        return self.split(tokens, cut)[1]

    def split(
        self, tokens: Sequence[int], cut: bool = False, prompt: Sequence[int] = (), spelt: bool = False
    ) -> tuple[str, str]:
        tokens = list(tokens)
        opening, closing = self._loaded.tag_ids
        channel = self._tags.channel if self._tags else ""
        thought, answer = (
            self._tokenizer.decode(part, skip_special_tokens=not spelt, clean_up_tokenization_spaces=False)
            for part in split_thought(tokens, cut, prompt, opening, closing)
        )
        if closing < 0:  # The template's tags, if it has any, are text and not tokens.
            return self.thought_in(answer)
        if closing in tokens:
            answer = answer.lstrip("\n")
        elif tokens[:1] == [opening]:
            answer = answer.removeprefix(channel).lstrip("\n")
        return "" if channel.startswith(thought) else thought.removeprefix(channel).strip("\n"), answer

    def spell(self, tokens: Iterable[int]) -> str:
        return self._tokenizer.decode(list(map(int, tokens)), clean_up_tokenization_spaces=False)

    def for_plain_text(self, plain: bool) -> "HubTokenizer":
        return self._replace(plain=plain)

    def for_thinking(self, think: bool | None) -> "HubTokenizer":
        return self if think == self.think else self._replace(think=think)

    def for_training(self) -> "HubTokenizer":
        # A base model may come with a template, and yet stop only at the end of a document.
        turn_end = self._first_mark(self.for_plain_text(False)._turn_ending)
        return self._replace(stop_tokens=tuple(dict.fromkeys([*self.stop_tokens, *turn_end])))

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

    def on_date(self, date: str) -> "HubTokenizer":
        parse_date(date)
        return self if date == self.date else self._replace(date=date)

    def with_special_tokens(self, allowed: bool) -> "HubTokenizer":
        return self if allowed == self.special_tokens else self._replace(special_tokens=allowed)

    def fingerprint(self) -> str:
        """Of the vocabulary and the template, and not of files, which `save` rewrites."""
        content = sorted(self._tokenizer.get_vocab().items()), self._tokenizer.chat_template, self.stop_tokens
        return hashlib.sha256(repr(content).encode()).hexdigest()

    def cache_key(self) -> str:
        rules = self._tokenizer.backend_tokenizer.to_str() if self._tokenizer.is_fast else ""
        day = parse_date(self.date) if self.writes_date else None
        settings = f"{rules} {self.think} {day} {self.special_tokens}"
        return self.fingerprint() + hashlib.sha256(settings.encode()).hexdigest()

    def save(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)

    def _replace(self, **changes: Any) -> "HubTokenizer":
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
    def _controls(self) -> ControlTokens:
        return self._loaded.controls

    @property
    def _tags(self) -> ThoughtTags | None:
        return self._loaded.tags

    @property
    def _template(self) -> ChatTemplate:
        switches = (self.think, self.date, self.special_tokens)
        return ChatTemplate(self._tokenizer, self._controls, self._tags, *switches, self._loaded.checked)

    @property
    def _chats(self) -> bool:
        return not self.plain and self._tokenizer.chat_template is not None

    def _uses_template(self, prompt: str | Messages) -> bool:
        """A model that was last trained on documents continues a string, but still has its template for messages."""
        return self._chats or (not isinstance(prompt, str) and self._tokenizer.chat_template is not None)

    @functools.cached_property
    def _turn_ending(self) -> list[int]:
        return self._encode(self._template.turn_ending()) if self._chats else []

    def _first_mark(self, tokens: Sequence[int]) -> list[int]:
        added = self._tokenizer.added_tokens_decoder
        return [token for token in tokens if token in added and self.spell([token]).strip()][:1]

    def _encode(self, escaped: str) -> list[int]:
        return self._controls.encode(self._controls.unescape(escaped) if self.special_tokens else escaped)
