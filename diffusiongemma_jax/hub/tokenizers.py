"""Text to tokens and back. Training and generation both get their prompts from `Tokenizer.prompt`."""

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
from diffusiongemma_jax.hub.dates import parse_date, template_on
from diffusiongemma_jax.hub.messages import Messages, as_messages, images_in, map_images, only_turn, text_of
from diffusiongemma_jax.hub.thoughts import split_thought

_MARK = "\ue000"  # A private-use character, to find a reply in what a template renders.
_THOUGHT_MARKS = (("<|channel>", "<channel|>"), ("<think>", "</think>"))
_CHANNEL = "thought\n"  # Gemma 4 names the channel after its opening mark.


class Tokenizer(Protocol):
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
        """What the model should write after `prompt`, with its stop token."""

    def document(self, text: str) -> np.ndarray:
        """Plain text, with no special tokens."""

    def documents(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Many at once, on all the cores."""

    def decode(self, tokens: Sequence[int], cut: bool = False) -> str:
        """The answer in a reply, which was `cut` off or else stopped by itself."""

    def split(self, tokens: Sequence[int], cut: bool = False, prompt: Sequence[int] = ()) -> tuple[str, str]:
        """Its thought, and its answer."""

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


@dataclass(frozen=True)
class HubTokenizer:
    """A checkpoint's own tokenizer and chat template."""

    folder: Path
    stop_tokens: tuple[int, ...]
    plain: bool = False
    think: bool | None = None
    date: str = ""
    special_tokens: bool = False

    @functools.cached_property
    def _tokenizer(self) -> Any:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would complain that PyTorch is missing.
        import transformers

        try:
            return transformers.AutoTokenizer.from_pretrained(on_disk(self.folder), trust_remote_code=False)
        except Exception as error:  # The tokenizers library raises plain Exception.
            raise UsageError(f"Cannot load the tokenizer in {self.folder}: {brief(error)}. Fetch it again.") from error

    @property
    def writes_date(self) -> bool:
        return "strftime_now" in str(self._tokenizer.chat_template)

    @property
    def _chats(self) -> bool:
        return not self.plain and self._tokenizer.chat_template is not None

    def prompt(self, prompt: str | Messages) -> list[int]:
        # A model that was last trained on documents continues a string, but still has its template for messages.
        if self._chats or (not isinstance(prompt, str) and self._tokenizer.chat_template is not None):
            return self._encode(self._render(as_messages(prompt), add_generation_prompt=True))
        # Many tokenizers name a BOS token that their model never saw at the start of a text.
        adds_bos = self._tokenizer.encode("a")[:1] == [self._tokenizer.bos_token_id]
        return [*([self._tokenizer.bos_token_id] if adds_bos else []), *self._encode(only_turn(prompt))]

    def reply(self, prompt: str | Messages, response: str, thought: str = "") -> list[int]:
        if thought and (not self._chats or _MARK not in self._answered(prompt, "", _MARK)):
            raise UsageError("This model's chat template has no place for a thought. Use one that has, or remove it.")
        if not self._chats:
            return [*self._encode(response), self.stop_tokens[0]]
        opening = self._render(as_messages(prompt), add_generation_prompt=True)
        whole = self._answered(prompt, response, thought)
        if not whole.startswith(opening):
            # Some templates end a prompt with an empty thought that a finished turn lacks. A mark finds the turn.
            opening = os.path.commonprefix([self._answered(prompt, _MARK).rpartition(_MARK)[0], whole])  # noqa: RUF071
        # In its context where that is possible, since some tokenizers put a space before a text that stands alone.
        before, tokens = self._encode(opening), self._encode(whole)
        tokens = tokens[len(before) :] if tokens[: len(before)] == before else self._encode(whole[len(opening) :])
        stops = [place for place, token in enumerate(tokens) if token in self.stop_tokens]
        if not stops:
            return [*tokens, self.stop_tokens[0]]
        while len(stops) > 1 and stops[-2] >= len(tokens) - len(self._turn_ending):
            stops.pop()  # The template ends a turn with several, and generation stops at the first.
        return tokens[: stops[-1] + 1]

    def document(self, text: str) -> np.ndarray:
        return self.documents([text])[0]

    def documents(self, texts: Sequence[str]) -> list[np.ndarray]:
        encoded = self._tokenizer(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [np.asarray(ids, np.int32) for ids in encoded["input_ids"]]

    def decode(self, tokens: Sequence[int], cut: bool = False) -> str:
        return self.split(tokens, cut)[1]

    def split(self, tokens: Sequence[int], cut: bool = False, prompt: Sequence[int] = ()) -> tuple[str, str]:
        (opening, closing), tokens = self._thought_marks, list(tokens)
        parts = split_thought(tokens, cut, prompt, opening, closing)
        thought, answer = (self._tokenizer.decode(part, skip_special_tokens=True) for part in parts)
        if closing in tokens:
            answer = answer.lstrip("\n")
        elif tokens[:1] == [opening]:
            answer = answer.removeprefix(_CHANNEL).lstrip("\n")
        return "" if _CHANNEL.startswith(thought) else thought.removeprefix(_CHANNEL).strip("\n"), answer

    def spell(self, tokens: Iterable[int]) -> str:
        return self._tokenizer.decode(list(map(int, tokens)), clean_up_tokenization_spaces=False)

    def for_plain_text(self, plain: bool) -> "HubTokenizer":
        return self._replace(plain=plain)

    def for_thinking(self, think: bool | None) -> "HubTokenizer":
        return self if think == self.think else self._replace(think=think)

    def for_training(self) -> "HubTokenizer":
        # A base model may come with a template, and yet stop only at the end of a document.
        ending = self.for_plain_text(False)._turn_ending
        special = [token for token in ending if token in self._tokenizer.added_tokens_decoder]
        special = [token for token in special if self.spell([token]).strip()][:1]
        return self._replace(stop_tokens=tuple(dict.fromkeys([*self.stop_tokens, *special])))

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
        changed.__dict__["_tokenizer"] = self._tokenizer  # Loading a large vocabulary takes seconds.
        return changed

    @functools.cached_property
    def _turn_ending(self) -> list[int]:
        return self._encode(self._answered("?", _MARK).rpartition(_MARK)[2]) if self._chats else []

    @functools.cached_property
    def _thought_marks(self) -> list[int]:
        added = self._tokenizer.get_added_vocab()
        return next(([added[mark] for mark in pair] for pair in _THOUGHT_MARKS if added.keys() >= {*pair}), [-1, -1])

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)  # A template writes its own BOS.

    def _answered(self, prompt: str | Messages, response: str, thought: str = "") -> str:
        reasoning = dict.fromkeys(("reasoning", "reasoning_content"), thought) if thought else {}
        return self._render([*as_messages(prompt), {"role": "assistant", "content": response, **reasoning}])

    def _render(self, messages: Messages, add_generation_prompt: bool = False) -> str:
        import jinja2

        # A template needs only to know where the images are, and many take nothing but text.
        turns = [
            turn if turn.get("content") is None or images_in([turn]) else {**turn, "content": text_of(turn["content"])}
            for turn in map_images(messages, lambda source: "")
        ]
        switch: dict[str, Any] = {} if self.think is None else {"enable_thinking": self.think}
        if self.writes_date:
            switch["chat_template"] = template_on(parse_date(self.date), self._tokenizer.get_chat_template())
        try:
            return self._tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=add_generation_prompt, **switch
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise UsageError(f"The chat template refuses these messages: {brief(error)}") from error
