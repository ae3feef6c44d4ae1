"""A classifier's labels, as the replies that the model would write for them."""

import itertools
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.schema import check
from diffusiongemma_jax.text.prompts import checked_ids
from diffusiongemma_jax.text.tokenizers import Tokenizer

PLACE = "{}"
MOST_LABELS = 1000
MOST_TOKENS = 16384  # in all the labels


class Labels(NamedTuple):
    """Each label's reply is `opening`, and then its own tokens."""

    opening: list[int]
    tokens: list[list[int]]

    @property
    def deciding(self) -> list[list[int]]:
        """Each label's tokens, up to the one that tells it from every other."""
        ranked = sorted(self.tokens)

        def length(tokens: list[int]) -> int:
            place = ranked.index(tokens)
            neighbours = ranked[max(place - 1, 0) : place] + ranked[place + 1 : place + 2]
            return 1 + max(len(_common_start([tokens, other])) for other in neighbours)

        return [tokens[: length(tokens)] for tokens in self.tokens]


def encode_labels(labels: Any, template: str, tokenizer: Tokenizer | None, vocab_size: int) -> Labels:
    """A label is text, which takes the place of `{}` in `template`, or the token ids of a whole reply."""
    if not isinstance(labels, list | tuple):
        raise UsageError('labels is a list, such as ["positive", "negative"].')
    check("The number of labels", len(labels), int, at_least=2, at_most=MOST_LABELS)
    if check("template", template, str).count(PLACE) != 1:
        raise UsageError(f"template must have {PLACE} once, where the label goes.")
    replies = [_reply(label, number, template, tokenizer, vocab_size) for number, label in enumerate(labels, 1)]
    order = sorted(range(len(replies)), key=replies.__getitem__)
    for short, long in itertools.pairwise(order):
        if replies[long] == replies[short]:
            raise UsageError(f"The label {labels[long]!r:.60} is given twice. Remove one.")
        if replies[long][: len(replies[short])] == replies[short]:
            raise UsageError(
                f"The labels {labels[short]!r:.60} and {labels[long]!r:.60} cannot be told apart, as the tokens of "
                "one start with all of the other's."
            )
    opening = _common_start(replies)
    own = [reply[len(opening) :] for reply in replies]
    check("The labels' number of tokens", sum(map(len, own)), int, at_most=MOST_TOKENS)
    return Labels(opening, own)


def _reply(label: Any, number: int, template: str, tokenizer: Tokenizer | None, vocab_size: int) -> list[int]:
    name = f"Label {number}"
    if not isinstance(label, Iterable):
        raise UsageError(f"{name} is {label!r:.40}, and must be text or a list of token ids.")
    if not isinstance(label, str):
        if template != PLACE:
            raise UsageError("template does not apply to labels that are token ids, which are used as given.")
        return checked_ids(label, name, vocab_size)
    if tokenizer is None:
        raise UsageError("This checkpoint has no tokenizer, so labels must be lists of token ids.")
    text = template.replace(PLACE, label)
    if not label.strip() or text != text.encode(errors="replace").decode():
        raise UsageError(f"{name} is empty, or is not valid Unicode text.")
    return checked_ids(tokenizer.reply("?", text), name, vocab_size)


def _common_start(sequences: Sequence[list[int]]) -> list[int]:
    return list(os.path.commonprefix(sequences))  # noqa: RUF071
