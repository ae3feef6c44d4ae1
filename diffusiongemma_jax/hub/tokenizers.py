"""Text to tokens and back. Training and generation both get their prompts from `Tokenizer.prompt`."""

import functools
import hashlib
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from diffusiongemma_jax.core.errors import UsageError, brief

Messages = Sequence[Mapping[str, Any]]

_warn_once = functools.cache(logging.getLogger(__name__).warning)


class Tokenizer(Protocol):
    @property
    def plain(self) -> bool:
        """Whether the model continues text, instead of answering prompts."""

    def prompt(self, prompt: str | Messages) -> list[int]:
        """All that comes before the reply."""

    def reply(self, prompt: str, response: str) -> list[int]:
        """What the model should write after `prompt`, with its stop token."""

    def document(self, text: str) -> np.ndarray:
        """Plain text, with no special tokens."""

    def decode(self, tokens: Sequence[int], cut: bool = False) -> str:
        """The answer in a reply, which was `cut` off or else stopped by itself."""

    def for_plain_text(self, plain: bool) -> "Tokenizer":
        """This tokenizer with `plain` changed."""


@dataclass(frozen=True)
class ByteTokenizer:
    """UTF-8 bytes after four special tokens, for models that are trained from scratch."""

    plain: bool = False

    PAD, EOS, BOS, REPLY = range(4)
    FIRST_BYTE = 4
    VOCAB_SIZE = FIRST_BYTE + 256

    def prompt(self, prompt: str | Messages) -> list[int]:
        # Without the REPLY mark, AR mode could not tell a whole prompt from the start of one.
        return [self.BOS, *self.document(_only_turn(prompt)).tolist(), *([] if self.plain else [self.REPLY])]

    def reply(self, prompt: str, response: str) -> list[int]:
        return [*self.document(response).tolist(), self.EOS]

    def document(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8).astype(np.uint16) + self.FIRST_BYTE

    def decode(self, tokens: Sequence[int], cut: bool = False) -> str:
        # 0xFF is never valid UTF-8, so a stray special token shows as U+FFFD and cannot pass for a right answer.
        values = (token - self.FIRST_BYTE if self.FIRST_BYTE <= token < self.VOCAB_SIZE else 0xFF for token in tokens)
        return bytes(values).decode(errors="replace")

    def for_plain_text(self, plain: bool) -> "ByteTokenizer":
        return ByteTokenizer(plain)


@dataclass(frozen=True)
class HubTokenizer:
    """A checkpoint's own tokenizer and chat template."""

    folder: Path
    stop_tokens: tuple[int, ...]
    plain: bool = False

    @functools.cached_property
    def _tokenizer(self) -> Any:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would complain that PyTorch is missing.
        import transformers

        try:
            return transformers.AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:  # The tokenizers library raises plain Exception.
            raise UsageError(f"Cannot load the tokenizer in {self.folder}: {brief(error)}. Fetch it again.") from error

    @property
    def _chats(self) -> bool:
        return not self.plain and self._tokenizer.chat_template is not None

    def prompt(self, prompt: str | Messages) -> list[int]:
        if self._chats:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            return self._encode(self._render(messages, add_generation_prompt=True))
        bos = self._tokenizer.bos_token_id
        return [*([] if bos is None else [bos]), *self._encode(_only_turn(prompt))]

    def reply(self, prompt: str, response: str) -> list[int]:
        if not self._chats:
            return [*self._encode(response), self.stop_tokens[0]]
        question = [{"role": "user", "content": prompt}]
        opening = self._render(question, add_generation_prompt=True)
        whole = self._render([*question, {"role": "assistant", "content": response}])
        if response.strip() not in whole:
            _warn_once("The chat template changes some responses, as by dropping a thought. Its version is trained on.")
        if not whole.startswith(opening):
            # Some templates end a prompt with an empty thought that a finished turn lacks. A mark finds the turn.
            opening = self._render([*question, {"role": "assistant", "content": "\ue000"}]).rpartition("\ue000")[0]
        tokens = self._encode(whole[len(opening) :])
        stops = [place for place, token in enumerate(tokens) if token in self.stop_tokens]
        return tokens[: stops[-1] + 1] if stops else [*tokens, self.stop_tokens[0]]

    def document(self, text: str) -> np.ndarray:
        return np.asarray(self._encode(text), np.int32)

    def decode(self, tokens: Sequence[int], cut: bool = False) -> str:
        tokens = list(tokens)
        opening, closing = self._thought_marks
        if closing in tokens:
            return self._tokenizer.decode(tokens[tokens.index(closing) + 1 :], skip_special_tokens=True)
        text = self._tokenizer.decode(tokens, skip_special_tokens=True)
        if tokens[:1] != [opening]:
            return text
        # An open thought that was cut off has no answer yet. One that stopped by itself only lacks its closing tag.
        return "" if cut else text.removeprefix("thought\n")

    def for_plain_text(self, plain: bool) -> "HubTokenizer":
        return HubTokenizer(self.folder, self.stop_tokens, plain)

    def fingerprint(self) -> str:
        """Of the vocabulary and the template, and not of files, which `save` rewrites."""
        content = sorted(self._tokenizer.get_vocab().items()), self._tokenizer.chat_template, self.stop_tokens
        return hashlib.sha256(repr(content).encode()).hexdigest()

    def save(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)

    @functools.cached_property
    def _thought_marks(self) -> list[int]:
        return [self._tokenizer.get_added_vocab().get(mark, -1) for mark in ("<|channel>", "<channel|>")]

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)  # A template writes its own BOS.

    def _render(self, messages: Messages, add_generation_prompt: bool = False) -> str:
        import jinja2

        try:
            return self._tokenizer.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=add_generation_prompt
            )
        except jinja2.TemplateError as error:
            raise UsageError(f"The chat template refuses these messages: {brief(error)}") from error


def _only_turn(prompt: str | Messages) -> str:
    if isinstance(prompt, str):
        return prompt
    if len(prompt) != 1 or prompt[0]["role"] != "user":
        raise UsageError("This model has no chat template, so a prompt is text or a single user message.")
    return prompt[0]["content"]
