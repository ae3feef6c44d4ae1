"""Ends a reply at the token that completes one of some strings in its answer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.schema import check
from diffusiongemma_jax.sampling.monitoring import Amendment, Monitor, Reply
from diffusiongemma_jax.sampling.outputs import Output
from diffusiongemma_jax.text.tokenizers import Tokenizer

MOST_STRINGS = 64
MOST_CHARACTERS = 1000


@dataclass(frozen=True)
class StopStrings:
    strings: tuple[str, ...]
    tokenizer: Tokenizer

    has_masks = False

    @classmethod
    def of(cls, strings: Any, tokenizer: Tokenizer) -> "StopStrings":
        if not isinstance(strings, list | tuple) or not all(isinstance(string, str) for string in strings):
            raise UsageError('stop_strings must be a list of strings, such as ["\\n\\n", "Question:"].')
        check("The number of stop_strings", len(strings), int, at_most=MOST_STRINGS)
        for string in strings:
            check("The length of a stop string", len(string), int, at_least=1, at_most=MOST_CHARACTERS)
        return cls(tuple(strings), tokenizer)

    def monitor(self, prompt: Sequence[int]) -> Monitor:
        """For one reply to `prompt`."""
        return _StopMonitor(self, prompt)

    def find(self, text: str) -> int | None:
        """Where the first stop string in `text` starts."""
        return min((text.find(string) for string in self.strings if string in text), default=None)

    def without_start(self, text: str) -> str:
        """`text` without an end that may yet become a stop string."""
        text = text.rstrip("\ufffd")  # half a character
        starts = range(max(0, len(text) - max(map(len, self.strings))), len(text))
        open_starts = (start for start in starts if any(string.startswith(text[start:]) for string in self.strings))
        return text[: next(open_starts, len(text))]


class _StopMonitor(Monitor):
    def __init__(self, stops: StopStrings, prompt: Sequence[int]) -> None:
        self._stops = stops
        self._prompt = prompt
        self._read = 0  # tokens
        self._has_stopped = False

    def review(self, reply: Reply) -> Amendment | None:
        new_lengths = range(self._read + 1, len(reply.tokens) + 1)
        self._read = len(reply.tokens)
        if not new_lengths or not self._stops_in(reply.tokens):
            return None
        self._has_stopped = True
        return Amendment(next(length for length in new_lengths if self._stops_in(reply.tokens[:length])), ends=True)

    def present(self, output: Output, is_done: bool) -> Output:
        if not is_done:
            return replace(output, text=self._stops.without_start(output.text))
        text = output.text[: self._stops.find(output.text)]
        return replace(output, text=text, finish_reason="stop" if self._has_stopped else output.finish_reason)

    def _stops_in(self, tokens: list[int]) -> bool:
        # A token may hold part of a character, or change how its neighbour is spelt, so the whole answer is decoded.
        _, answer = self._stops.tokenizer.split(tokens, True, self._prompt)
        return self._stops.find(answer) is not None
