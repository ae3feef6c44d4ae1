"""Examples as training gets them, in file order and before any split. Only as much is read as is asked for."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator

from diffusiongemma_jax.data.batches import Example, Layout
from diffusiongemma_jax.data.datasets import DatasetBuilder
from diffusiongemma_jax.data.encoding import Encoded
from diffusiongemma_jax.data.notes import Notes
from diffusiongemma_jax.data.rows import report

Shown = tuple[str, Example]  # with its place


def preview(builder: DatasetBuilder, limit: int, prompts_only: bool = False) -> list[Shown]:
    """The first `limit` of each source. A document is one example here; training cuts it into rows."""
    if prompts_only:
        builder = builder.for_prompts(builder.limits.prompt_tokens)
    if not builder.sources:
        (rows,) = builder.build().sources
        examples = [
            Example(row.tokens, (), row.images) if prompts_only else row[0] for row in map(rows.make, range(limit))
        ]
        return [(f"problem {number}", example) for number, example in enumerate(examples, 1)]
    shown: list[Shown] = []
    for source in builder.sources:
        encoder = builder.encoder(source)
        counts = Counter[str]()
        notes = Notes()
        items = encoder.reader.each_file(source.path, functools.partial(encoder.encode, notes=notes), notes)
        shown += itertools.islice(_kept(items, builder.limits, counts), limit)
        notes.report(source.path)
        report(source.path, counts, counts["read"], builder.limits)
    return shown


def _kept(items: Iterator[Encoded], limits: Layout, counts: Counter[str]) -> Iterator[Shown]:
    for item in items:
        place, example, *_ = item.tokenised
        if item.is_document:
            if len(example.prompt) and not item.is_blank:  # Only its first piece has a prompt.
                yield place, example
            continue
        fits = 0 < len(example.prompt) <= limits.prompt_tokens
        counts.update(read=1, dropped=not fits, empty=item.is_blank)
        if fits:
            counts.update(cut=len(example.reply) > limits.reply_tokens)
            yield place, example._replace(reply=example.reply[: limits.reply_tokens])
