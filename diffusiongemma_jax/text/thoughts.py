"""Where a reply's thought ends and its answer begins, in tokens and in text."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from diffusiongemma_jax.core.errors import UsageError


class SpeltThought(NamedTuple):
    """A response that has its thought written into it. The four parts, end to end, are the response."""

    opening: str  # with the blanks around it; empty if the response starts inside its thought
    thought: str
    closing: str  # with the blanks around it
    answer: str


class ThoughtTags(NamedTuple):
    """How a family of models encloses a thought."""

    opening: str
    closing: str
    channel: str  # Gemma 4 names the channel after its opening tag.
    gap: str  # between the closing tag and the answer

    def is_open_in(self, prompt: str) -> bool:
        """Whether `prompt` ends by opening a thought, as DeepSeek-R1's does."""
        return prompt.rstrip().endswith((self.opening, self.opening + self.channel.strip()))

    def is_closed_in(self, prompt: str) -> bool:
        """Whether `prompt` ends with an empty thought, so that the answer comes next."""
        return prompt.rstrip().endswith(self.closing)

    def find(self, response: str) -> SpeltThought | None:
        """The one thought that `response` starts with. Tags anywhere else are only being talked about."""
        opened = re.match(rf"\s*{re.escape(self.opening)}({re.escape(self.channel)})?\s*", response)
        opening = opened[0] if opened else ""
        inside, closing, after = response[len(opening) :].partition(self.closing)
        if not closing or self.opening in inside + after or self.closing in after:
            return None
        if not opened and not (inside.endswith("\n") and after.startswith("\n")):
            return None
        thought = inside.rstrip()
        answer = after.lstrip("\n")
        return SpeltThought(opening, thought, response[len(opening + thought) : len(response) - len(answer)], answer)

    def refuse_unclear(self, response: str, prompt: str) -> None:
        """For a response in which `find` sees no thought, though its writer may have meant one."""
        if response.lstrip().startswith(self.opening) or (self.is_open_in(prompt) and self.closing in response):
            raise UsageError(
                f"It is unclear where this response's thought starts and ends. Write it once, at the start, between "
                f"{self.opening} and {self.closing}, or give it in a field of its own. To make a token of each tag "
                "wherever it stands, set data.special_tokens=True."
            )


KNOWN_TAGS = (ThoughtTags("<|channel>", "<channel|>", "thought\n", ""), ThoughtTags("<think>", "</think>", "", "\n\n"))


def split_thought(
    reply: Sequence[int], cut: bool, prompt: Sequence[int], opening: int, closing: int, must_open: bool = False
) -> tuple[list[int], list[int]]:
    """The thought and the answer, without their marks. Some templates open the thought in the prompt."""
    tokens = list(reply)
    last_marks = [token for token in prompt[-4:] if token in (opening, closing)]
    is_open = last_marks[-1:] == [opening]
    if tokens[:1] == [opening]:
        is_open = True
        tokens = tokens[1:]
    if closing in tokens and (is_open or not must_open):
        return tokens[: tokens.index(closing)], tokens[tokens.index(closing) + 1 :]
    # An open thought that was cut off has no answer yet. One that stopped by itself only lacks its closing tag.
    return (tokens, []) if is_open and cut else ([], tokens)
