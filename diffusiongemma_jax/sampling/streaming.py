"""From a reply as it grows to the pieces that it gains."""

from collections.abc import Iterable, Iterator

from diffusiongemma_jax.sampling.generation import Snapshot
from diffusiongemma_jax.sampling.outputs import Chunk


def chunks(snapshots: Iterable[Snapshot]) -> Iterator[Chunk]:
    sent_text = sent_thought = sent_tokens = 0
    for reply, is_done, *_ in snapshots:
        if len(reply.tokens) == sent_tokens:
            continue
        # The end may yet change: half a character gets its other half, and a thought loses its last line break.
        text, thought = (text if is_done else text.rstrip("\ufffd\n") for text in (reply.text, reply.thought))
        if thought and not sent_thought:  # If a thought was closed but never opened, what was sent was no answer.
            sent_text = 0
        yield Chunk(text[sent_text:], thought[sent_thought:], reply.tokens[sent_tokens:], reply if is_done else None)
        # Text may shrink for a while, as some tokenizers blot out the whole run of bytes that ends in such a half.
        sent_text = max(sent_text, len(text))
        sent_thought = max(sent_thought, len(thought))
        sent_tokens = len(reply.tokens)
