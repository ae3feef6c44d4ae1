"""Text to tokens and back. Training and generation both get their prompts from `Tokenizer.prompt`."""

import abc
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.text.dates import parse_date
from diffusiongemma_jax.text.messages import Messages
from diffusiongemma_jax.text.tools import ToolCall, checked_tools

NO_TOOLS = "This model has no chat template with a place for tools. Use an instruction-tuned model that has."


class Reply(NamedTuple):
    """What a reply's tokens say."""

    thought: str
    text: str
    tool_calls: list[ToolCall]


class Tokenizer(abc.ABC):
    """Text stays text in every method, whatever it spells, unless `with_special_tokens` says otherwise."""

    plain: bool  # whether the model continues text, instead of answering prompts
    think: bool | None  # the thinking switch; None leaves it to the template
    special_tokens: bool  # whether the spelling of a special token in a user's text makes that token
    stop_tokens: tuple[int, ...]  # the ids that end a reply, EOS first

    @property
    def writes_date(self) -> bool:
        """Whether the chat template asks for the date, so that a prompt's tokens depend on the day."""
        return False

    @abc.abstractmethod
    def prompt(self, prompt: str | Messages) -> list[int]:
        """All that comes before the reply."""

    @abc.abstractmethod
    def reply(
        self, prompt: str | Messages, response: str, thought: str = "", tool_calls: Sequence[ToolCall] = ()
    ) -> list[int]:
        """What the model should write after `prompt`, with its stop token. `response` may start with a thought."""

    @abc.abstractmethod
    def begun(self, prompt: str | Messages, start: str, continuation: str = "") -> list[int]:
        """The prompt, and a reply whose answer has got as far as `start`. `continuation` is added untrimmed."""

    @abc.abstractmethod
    def documents(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The ids of plain texts, with no special tokens around them."""

    @abc.abstractmethod
    def split(
        self, tokens: Sequence[int], cut: bool = False, prompt: Sequence[int] = (), spelt: bool = False
    ) -> tuple[str, str]:
        """The thought and the answer of a reply, which may have been `cut` off. `spelt` shows special tokens."""

    @abc.abstractmethod
    def spell(self, tokens: Sequence[int]) -> str:
        """Every token as text, special ones too."""

    @abc.abstractmethod
    def first_special(self, text: str) -> str:
        """The first special token that `text` spells, or "" if there is none."""

    @abc.abstractmethod
    def cache_key(self) -> str:
        """Differs between any two tokenizers that could encode a text differently."""

    @abc.abstractmethod
    def save(self, folder: Path) -> None:
        """Writes files that `transformers` loads."""

    def document(self, text: str) -> np.ndarray:
        return self.documents([text])[0]

    def decode(self, tokens: Sequence[int], cut: bool = False) -> str:
        """The answer alone, as in `split`."""
        return self.split(tokens, cut)[1]

    def parse(self, tokens: Sequence[int], cut: bool = False, prompt: Sequence[int] = ()) -> Reply:
        """`split`, and after `with_tools` the reply's calls too, which are then no part of its text."""
        return Reply(*self.split(tokens, cut, prompt), [])

    def unwritten_thought(self, prompt: str | Messages) -> list[int]:
        """The empty thought that the model writes before its answer, where its template has none."""
        return []

    def thought_in(self, response: str) -> tuple[str, str]:
        """The thought that `response` starts with, between this model's own tags, and its answer."""
        return "", response

    def for_plain_text(self, plain: bool) -> Self:
        return self._with(plain=plain)

    def for_thinking(self, think: bool | None) -> Self:
        return self._with(think=think)

    def with_special_tokens(self, allowed: bool) -> Self:
        return self._with(special_tokens=allowed)

    def with_tools(self, tools: Sequence[Any] | None) -> Self:
        """This tokenizer, with `tools` offered in every prompt. They are JSON schemas of functions, as OpenAI's are."""
        if tools is not None and checked_tools(tools):
            raise UsageError(NO_TOOLS)
        return self

    def for_training(self) -> Self:
        """This tokenizer, with the token that ends a turn among its stop tokens."""
        return self

    def on_date(self, date: str) -> Self:
        """This tokenizer with the template's date fixed, as YYYY-MM-DD. With "", it is always today."""
        parse_date(date)
        return self

    def _with(self, **changes: Any) -> Self:
        return replace(self, **changes)  # type: ignore[type-var]
