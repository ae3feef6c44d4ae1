"""Sequence packing. `repack` lays the rows of a padded SFT batch end to end, in fewer rows of the same shape.

`pack` is for `convert`: several examples to a row, with canvases drawn at random places in their replies. Every batch
of such a run has one shape, so it compiles once. The tokens that open every prompt, such as a chat template's system
message, are encoded once for the whole batch.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from diffusiongemma_jax.data.batches import Batch, Example, Row

_LEAST_LOOKAHEAD = 16  # examples, from which a row takes any that still fit
_OUTLIER = 2  # times the 99th percentile of the examples' lengths, or the least row if that is more
_SAMPLE = 2000  # examples, which are packed to see how many a row takes
_MULTIPLE = 16  # Sizes are rounded up to this, so that similar data shares a compiled program.
# Of the rows. There is one share, because each shape of batch is compiled.
_SHARE = 5 / 8


class Packing(NamedTuple):
    """The shape of a run's rows, and the totals of the examples that it was measured on."""

    prefix: tuple[int, ...]
    row_tokens: int  # after the prefix
    row_targets: int  # the most reply tokens in a row
    examples: int
    reply_tokens: int
    longest_prompt: int
    longest_reply: int
    left_out: int = 0  # examples so much longer than the rest that rows are not made to hold them
    examples_per_row: float = 1.0  # on average
    lookahead: int = _LEAST_LOOKAHEAD

    @classmethod
    def of(cls, examples: Iterable[Example], least_row_tokens: int) -> "Packing":
        """The shape that suits `examples`, with rows of at least `least_row_tokens`."""
        prefix = None
        lengths = []
        for prompt, reply, _ in examples:
            # A prompt's last token predicts the reply's first, so it stays in the row.
            prefix = _common_start(prompt[:-1] if prefix is None else prefix, prompt[:-1])
            lengths.append((len(prompt), len(reply)))
        assert prefix is not None
        prompts, replies = np.array(lengths).T
        sizes = prompts - len(prefix) + replies
        # Every step pays for the longest example, in time and in memory.
        usual = sizes <= _OUTLIER * max(least_row_tokens, np.percentile(sizes, 99, method="lower"))
        row_tokens = max(least_row_tokens, _rounded_up(sizes[usual].max()))
        fits = sizes <= row_tokens
        kept = np.array(lengths)[fits]
        prompts, replies = kept.T
        sizes = sizes[fits]
        # A little over the average, so that the replies' share seldom ends a row early.
        usual_targets = 1.1 * row_tokens * replies.sum() / sizes.sum()
        packing = cls(
            prefix=prefix,
            row_tokens=row_tokens,
            row_targets=min(row_tokens, _rounded_up(max(replies.max(), usual_targets))),
            examples=len(sizes),
            reply_tokens=int(replies.sum()),
            longest_prompt=int(prompts.max()),
            longest_reply=int(replies.max()),
            left_out=len(lengths) - len(sizes),
            lookahead=max(_LEAST_LOOKAHEAD, math.ceil(3 * row_tokens / sizes.mean())),
        )
        drawn = np.random.default_rng(0).permutation(kept)[:_SAMPLE]
        rows = packing.rows(Example(range(prompt), range(reply)) for prompt, reply in drawn)
        return packing._replace(examples_per_row=len(drawn) / sum(1 for _ in rows))

    def rows(self, examples: Iterable[Example]) -> Iterator[Row]:
        """First-fit packing. A row always takes the example that has waited longest, so none waits for ever."""
        stream = (example for example in examples if self._size(example) <= self.row_tokens)
        waiting: list[Example] = []
        while waiting := waiting + list(itertools.islice(stream, self.lookahead - len(waiting))):
            row = []
            left_over = []
            tokens = self.row_tokens  # the room that is left
            targets = self.row_targets
            for example in waiting:
                size = self._size(example)
                if size <= tokens and len(example.reply) <= targets:
                    row.append(example)
                    tokens -= size
                    targets -= len(example.reply)
                else:
                    left_over.append(example)
            assert row, "An example is longer than those that the packing was measured on."
            waiting = left_over
            yield row

    def _size(self, example: Example) -> int:
        return len(example.prompt) - len(self.prefix) + len(example.reply)


class PackedBatch(NamedTuple):
    """A place is an index into a row's `tokens`. The token at each place predicts the one after it."""

    prefix: Int[Any, "batch prefix"]  # the same in every row
    tokens: Int[Any, "batch row_tokens"]
    example_starts: Int[Any, "batch row_tokens"]  # the place at which each token's example starts
    predictors: Int[Any, "batch row_targets"]  # the places that predict a reply's token
    is_predictor: Bool[Any, "batch row_targets"]  # False in padding
    canvas_places: Int[Any, "batch canvas_tokens"]  # The canvases lie end to end.
    canvas_starts: Int[Any, "batch canvas_tokens"]
    in_canvas: Bool[Any, "batch canvas_tokens"]  # False in padding
    parent_text: Int[Any, "batch length"]  # samples of the parent's, on which it is not to be forgotten
    index: Int[Any, "batch"]  # a row's place in the whole batch, from which its noise is drawn


def pack(
    rows: Sequence[Row],
    packing: Packing,
    canvas_tokens: int,
    canvas_length: int,
    parent_text: np.ndarray,
    rng: np.random.Generator,
    decay: float = 1.0,
) -> PackedBatch:
    """Each row gets `canvas_tokens` noisy positions, in canvases of up to `canvas_length` that stay inside a reply.

    A canvas has its slot j with probability decay^j, as sampling uses a slot only if those before it are right.
    Weighting the loss so would spend the same work on positions that count for little.
    """
    tokens, example_starts = np.zeros((2, len(rows), packing.row_tokens), np.int32)
    predictors = np.full((len(rows), packing.row_targets), -1, np.int32)
    canvas_places, canvas_starts = np.full((2, len(rows), canvas_tokens), -1, np.int32)
    for index, row in enumerate(rows):
        end = 0
        replies = []
        for prompt, reply, _ in row:
            own = np.concatenate([prompt[len(packing.prefix) :], reply])
            start = end
            end += len(own)
            tokens[index, start:end] = own
            example_starts[index, start:] = start
            replies.append(range(end - len(reply), end))
        places = [place - 1 for reply in replies for place in reply]
        predictors[index, : len(places)] = places

        canvases = [reply[offset:-1] for reply in replies for offset in range(len(reply) - 1)]
        lengths = 1 + (rng.random((len(canvases), 1)) < decay ** np.arange(1, canvas_length)).sum(1)
        drawn = [canvases[number][: lengths[number]] for number in rng.permutation(len(canvases))]
        places = [place for canvas in drawn for place in canvas][:canvas_tokens]
        canvas_places[index, : len(places)] = places
        canvas_starts[index, : len(places)] = [canvas[0] for canvas in drawn for _ in canvas][:canvas_tokens]
    return PackedBatch(
        prefix=np.tile(np.array(packing.prefix, np.int32), (len(rows), 1)),
        tokens=tokens,
        example_starts=example_starts,
        predictors=np.maximum(predictors, 0),
        is_predictor=predictors >= 0,
        # No canvas starts at place 0, which is a prompt's, so padding is seen by none.
        canvas_places=np.maximum(canvas_places, 0),
        canvas_starts=np.maximum(canvas_starts, 0),
        in_canvas=canvas_places >= 0,
        parent_text=parent_text,
        index=np.arange(len(rows), dtype=np.int32),
    )


def _common_start(first: Any, second: Any) -> tuple[int, ...]:
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return tuple(int(token) for token, _ in pairs)


def _rounded_up(size: float) -> int:
    return math.ceil(size / _MULTIPLE) * _MULTIPLE


class Repacked(NamedTuple):
    """Noise is drawn for `whole`, so packing changes no loss. The model reads `packed`."""

    whole: Batch
    packed: Batch
    origins: Int[Any, "rows canvases"]  # each packed canvas's index among all those of `whole`


def repack(batch: Batch) -> Batch | Repacked:
    """First-fit decreasing packing of a batch of text. If its rows do not fit, it is returned as it is."""
    rows = math.ceil(_SHARE * len(batch.index))
    _, most_canvases, canvas_length = batch.canvases.shape
    most_tokens = batch.tokens.shape[1]
    is_real = batch.lengths > 0
    counts = is_real.sum(1)
    # A row's last canvas counts in full, as it does in a `Layout`.
    sizes = np.where(is_real, batch.starts + canvas_length, 0).max(1)
    if rows == len(batch.index):
        return batch

    tokens, segment_starts = np.zeros((2, rows, most_tokens), np.int32)
    origins = np.full((rows, most_canvases), -1, np.int32)
    starts = np.tile(most_tokens + np.arange(most_canvases, dtype=np.int32), (rows, 1))
    used_tokens, used_canvases = np.zeros((2, rows), np.int32)
    for source in np.argsort(-sizes, kind="stable"):
        size = sizes[source]
        count = counts[source]
        has_room = (used_tokens + size <= most_tokens) & (used_canvases + count <= most_canvases)
        if not has_room.any():
            return batch
        row = has_room.argmax()
        first = used_tokens[row]
        slots = slice(used_canvases[row], used_canvases[row] + count)
        tokens[row, first : first + size] = batch.tokens[source, :size]
        segment_starts[row, first:] = first + batch.segment_starts[source, : most_tokens - first]
        starts[row, slots] = first + batch.starts[source, :count]
        origins[row, slots] = source * most_canvases + np.arange(count)
        used_tokens[row] += size
        used_canvases[row] += count

    lengths = np.where(origins >= 0, batch.lengths.ravel()[origins], 0)
    origins = np.maximum(origins, 0)
    canvases = batch.canvases.reshape(-1, canvas_length)[origins]
    return Repacked(
        batch, Batch(tokens, segment_starts, canvases, starts, lengths, np.arange(rows, dtype=np.int32)), origins
    )
