"""Where a reply's thought ends and its answer begins."""

from collections.abc import Sequence


def split_thought(
    reply: Sequence[int], cut: bool, prompt: Sequence[int], opening: int, closing: int, must_open: bool = False
) -> tuple[list[int], list[int]]:
    """The thought and the answer, without their marks. Some templates open the thought in the prompt."""
    tokens = list(reply)
    is_open = tokens[:1] == [opening] or [token for token in prompt[-4:] if token in (opening, closing)][-1:] == [
        opening
    ]
    tokens = tokens[tokens[:1] == [opening] :]
    if closing in tokens and (is_open or not must_open):
        return tokens[: tokens.index(closing)], tokens[tokens.index(closing) + 1 :]
    # An open thought that was cut off has no answer yet. One that stopped by itself only lacks its closing tag.
    return (tokens, []) if is_open and cut else ([], tokens)
