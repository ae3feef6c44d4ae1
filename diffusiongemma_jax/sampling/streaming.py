"""From a reply as it grows to the pieces that it gains."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from diffusiongemma_jax.sampling.generation import Snapshot
from diffusiongemma_jax.sampling.outputs import Chunk


@dataclass
class Stream:
    """How much of one reply has been sent."""

    text: int = 0
    thought: int = 0
    tokens: int = 0

    def gained(self, snapshot: Snapshot) -> Chunk:
        """What has not been sent, which then counts as sent."""
        reply, is_done, *_ = snapshot
        # The end may yet change: half a character gets its other half, and a thought loses its last line break.
        text, thought = (text if is_done else text.rstrip("\ufffd\n") for text in (reply.text, reply.thought))
        if thought and not self.thought:  # If a thought was closed but never opened, what was sent was no answer.
            self.text = 0
        whole = reply if is_done else None
        chunk = Chunk(text[self.text :], thought[self.thought :], reply.tokens[self.tokens :], whole)
        # Text may shrink for a while, as some tokenizers blot out the whole run of bytes that ends in such a half.
        self.text = max(self.text, len(text))
        self.thought = max(self.thought, len(thought))
        self.tokens = len(reply.tokens)
        return chunk


def chunks(snapshots: Iterable[Snapshot]) -> Iterator[Chunk]:
    sent = Stream()
    for snapshot in snapshots:
        if len(snapshot.so_far.tokens) != sent.tokens:
            yield sent.gained(snapshot)
