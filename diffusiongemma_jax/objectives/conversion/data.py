"""The examples of `convert`: the data's own prompts and replies, or its prompts with the parent's replies."""

import contextlib
import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.settings import Settings, SourceSettings
from diffusiongemma_jax.data.batches import Example, Row
from diffusiongemma_jax.data.notes import Notes
from diffusiongemma_jax.data.packing import Packing
from diffusiongemma_jax.data.records import Document
from diffusiongemma_jax.data.rows import Rows
from diffusiongemma_jax.data.sources import DataSources
from diffusiongemma_jax.objectives.data import DataSize, TrainingData

_HELDOUT_TOKENS = 4096  # of replies. Each is generated several times at the end, at batch 1.
_RECORDS_LOOKED_AT = 1000

log = logging.getLogger(__name__)


class ConversionData(TrainingData):
    """Examples packed into rows. `problems` has one for each held-out example if there is a task."""

    sources: Sequence[Rows[Row]]
    awaits_replies = False  # Until the parent has answered, each reply is a blank of the greatest length.

    def load(self) -> None:
        if not self.context.builder.sources:
            raise UsageError("There is nothing to train on. Give a file with --config.data.path=FILE.")
        if self.reads == "examples":
            self._read_examples()
        else:
            self._read_prompts()
        self._thin_heldout()
        self._pack()
        per_row = self.packing.examples_per_row
        tokens_per_row = None if self.awaits_replies else per_row * self.packing.reply_tokens / self.packing.examples
        self.size = DataSize(sum(map(len, self.sources)), tokens_per_row, per_row)
        self._fit_sampler()

    def stream(self, skip: int) -> Iterator[int]:
        """The number of each step's first row. The objective asks for the rows later, as they may need the parent."""
        return itertools.count(skip, self.context.settings.train.batch_size)

    def rows(self) -> Iterator[Row]:
        """Endless, shuffled and packed."""
        from diffusiongemma_jax.data.pipeline import shuffled  # Only reading data needs Grain.

        stream = shuffled(self.sources, self.dataset.weights, self.context.settings.seed)
        return self.packing.rows(itertools.chain.from_iterable(stream))

    def fill_in(self, answer: Callable[[list[Any]], list[list[int]]]) -> None:
        """Takes the replies that `answer` gives to a list of prompts."""
        groups = [*(list(_examples(source)) for source in self.sources), self.heldout]
        replies = iter(answer([example.prompt for group in groups for example in group]))
        *train, self.heldout = ([Example(example.prompt, next(replies)) for example in group] for group in groups)
        self.sources = list(map(_rows_of, train))
        self.awaits_replies = False
        self._pack()

    def _read_examples(self) -> None:
        self._adopt(self.context.builder.build())
        if self.vision:
            raise UsageError("convert does not take images. Train on them with --config=sft.")
        self.sources = self.dataset.sources
        self.heldout = [example for row in self.heldout for example in row]

    def _read_prompts(self) -> None:
        log.info(
            "The data is read as prompts alone, so the model learns the parent's replies, and AR mode stays as it is. "
            "To learn your own, name data.response_column; for a corpus, set convert.replies=data."
        )
        builder = self.context.builder
        options = self.context.settings.convert
        self._adopt(builder.for_prompts(builder.limits.prompt_tokens).build())
        blank = np.zeros(options.parent_tokens, np.int32)
        sources = []
        for source, weight in zip(self.dataset.sources, self.dataset.weights, strict=True):
            most = max(1, round(weight * options.parent_prompts))
            if len(source) > most:
                log.info(f"{most:,} of {len(source):,} prompts are drawn for the parent (convert.parent_prompts).")
            drawn = np.random.default_rng(0).permutation(len(source))[:most]
            sources.append(_rows_of([Example(source[index].tokens, blank) for index in drawn]))
        self.sources = sources
        self.heldout = [Example(prompt.tokens, blank) for prompt in self.heldout]
        self.awaits_replies = True

    def _thin_heldout(self) -> None:
        """Keeps evenly spaced examples, since files and sources are often in order of kind."""
        total = len(self.heldout)
        tokens = sum(len(example.reply) for example in self.heldout)
        count = min(total, -(-total * _HELDOUT_TOKENS // max(1, tokens)))
        kept = np.linspace(0, total, count, endpoint=False).astype(int)
        has_problems = self.task is not None and len(self.problems) == total  # A corpus has none.
        self.heldout = [self.heldout[index] for index in kept]
        self.problems = [self.problems[index] for index in kept] if has_problems else []
        self.task = self.task if self.problems else None

    def _pack(self) -> None:
        least = self.context.settings.convert.row_tokens
        packing = self.packing = Packing.of(itertools.chain(*map(_examples, self.sources), self.heldout), least)
        if self.awaits_replies:
            return
        if packing.left_out:
            log.warning(
                f"{packing.left_out:,} of {packing.left_out + packing.examples:,} examples are left out, as they are "
                f"far longer than the rest and than a row of {packing.row_tokens} tokens (convert.row_tokens)."
            )
        if packing.row_tokens > 2 * least:
            log.warning(
                f"Rows are {packing.row_tokens:,} tokens, to hold the longest example, so steps are slow and large. "
                "data.max_prompt_tokens shortens them, and train.remat saves memory."
            )

    def _fit_sampler(self) -> None:
        context = self.context
        packing = self.packing
        max_context = context.model.config.max_context
        room = max_context - packing.longest_prompt
        if room < packing.longest_reply:
            raise UsageError(
                f"Prompts of {packing.longest_prompt} tokens and replies of {packing.longest_reply} pass "
                f"model.max_context={max_context}. Lower data.max_prompt_tokens, or the replies' limit."
            )
        if "max_new_tokens" not in context.settings.sampler:
            most = min(room, max(context.sampler.max_new_tokens, packing.longest_reply))
            context.sampler = dataclasses.replace(context.sampler, max_new_tokens=most)


def holds_replies(settings: Settings) -> bool:
    """Whether the data's first records have replies, or are documents. With no file, as in `plan`, it is assumed."""
    data = DataSources(settings.data, settings.train.eval_examples, "prompts")
    return not data.sources or any(map(functools.partial(_has_replies, data), data.sources))


def _has_replies(data: DataSources, source: SourceSettings) -> bool:
    if source.text_column or source.thought_column or source.image_column or source.response_column:
        return True
    records = itertools.islice(data.reader(source).records(source.path, Notes()), _RECORDS_LOOKED_AT)
    try:
        return any(record.response or record.tool_calls for record in records)
    except UsageError:
        with contextlib.suppress(UsageError):
            reader = dataclasses.replace(data, job="pairs").reader(source)
            if isinstance(next(reader.read(source.path, Notes())), Document):
                return True
        raise


def _examples(source: Rows[Row]) -> Iterator[Example]:
    return (example for index in range(len(source)) for example in source[index])


def _rows_of(examples: Sequence[Example]) -> Rows[Row]:
    return Rows(len(examples), lambda index: [examples[index]])
