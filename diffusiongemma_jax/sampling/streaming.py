"""From a reply as it grows to the pieces that it gains."""

from collections.abc import Iterable, Iterator

from diffusiongemma_jax.sampling.generation import Moment
from diffusiongemma_jax.sampling.outputs import Chunk


def chunks(moments: Iterable[Moment]) -> Iterator[Chunk]:
    sent, count = (0, 0), 0
    for reply, is_done, *_ in moments:
        if len(reply.tokens) == count:
            continue
        # The end may yet change: half a character gets its other half, and a thought loses its last line break.
        settled = tuple(text if is_done else text.rstrip("\ufffd\n") for text in (reply.text, reply.thought))
        if settled[1] and not sent[1]:  # If a thought was closed but never opened, what was sent was no answer.
            sent = 0, 0
        # It may even shrink for a while, as some tokenizers blot out the whole run of bytes that ends in such a half.
        text, thought = (now[before:] for now, before in zip(settled, sent, strict=True))
        yield Chunk(text, thought, reply.tokens[count:], reply if is_done else None)
        sent, count = (sent[0] + len(text), sent[1] + len(thought)), len(reply.tokens)
