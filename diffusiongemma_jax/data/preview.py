"""Examples as training gets them, in file order and before any split. Only as much is read as is asked for."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from diffusiongemma_jax.data.batches import Example, Layout
from diffusiongemma_jax.data.datasets import DatasetBuilder
from diffusiongemma_jax.data.encoding import Passage, Reply
from diffusiongemma_jax.data.notes import Notes
from diffusiongemma_jax.data.pairs import report
from diffusiongemma_jax.data.prompts import build_prompts, read_source, sources_of


class Shown(NamedTuple):
    place: str
    example: Example


def preview(builder: DatasetBuilder, limit: int) -> list[Shown]:
    """The first `limit` of each source. A document is one example here; training cuts it into rows."""
    if not builder.sources:
        (rows,) = builder.build().sources
        return [Shown(f"problem {index + 1}", rows[index][0]) for index in range(limit)]
    shown: list[Shown] = []
    for source in builder.sources:
        encoder, counts, notes = builder.encoder(source), Counter[str](), Notes()
        items = encoder.reader.each_file(source.path, functools.partial(encoder.encode, notes=notes), notes)
        shown += itertools.islice(_kept(items, builder, counts), limit)
        notes.report(source.path)
        report(source.path, counts, counts["read"], builder.limits)
    return shown


def preview_prompts(builder: DatasetBuilder, limit: int, most_tokens: int) -> list[Shown]:
    """Stage two's, in which nothing is supervised."""
    data = sources_of(builder)
    prompts = []
    for source in data.sources:
        notes = Notes()
        prompts += [one for one, _ in itertools.islice(read_source(builder, data, source, most_tokens, notes), limit)]
        notes.report(source.path)
    if not data.sources:
        (rows,) = build_prompts(builder, most_tokens).sources
        prompts = [rows[index] for index in range(limit)]
    return [Shown(prompt.place, Example(prompt.tokens, ())) for prompt in prompts]


def _kept(items: Iterator[Reply | Passage], builder: DatasetBuilder, counts: Counter[str]) -> Iterator[Shown]:
    is_first = True
    for item in items:
        if isinstance(item, Passage):
            if is_first and item.text.strip():
                yield Shown(item.place, Example(item.tokens[:1], item.tokens[1:]))
            is_first = item.is_last
            continue
        example = _within(builder.limits, item.example)
        counts.update(read=1, dropped=example is None, empty=item.has_blank)
        if example is not None:
            counts.update(cut=len(example.reply) < len(item.example.reply))
            yield Shown(item.record.place, example)


def _within(limits: Layout, example: Example) -> Example | None:
    """None if the prompt does not fit. A long reply loses its stop token, so the model does not learn to stop there."""
    if not 0 < len(example.prompt) <= limits.prompt_tokens:
        return None
    return example._replace(reply=example.reply[: limits.canvases * limits.canvas_length])
