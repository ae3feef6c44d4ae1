"""The Grain pipeline. The nth row is a function of the seed and n, so a count is all that resuming needs."""

from collections.abc import Iterator, Sequence

import grain

from diffusiongemma_jax.data.batches import Batch, Row, collate
from diffusiongemma_jax.data.datasets import Dataset
from diffusiongemma_jax.data.prompts import Prompt, Prompts

_ENDLESS = 2**48  # Grain's own "endless" length overflows in mixing and in batching.
# One thread a few batches ahead: more would only compete with it for the interpreter.
_READING = grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)


def batches(dataset: Dataset, batch_size: int, seed: int, skip: int = 0) -> Iterator[Batch]:
    def to_batch(number: int, rows: Sequence[Row]) -> Batch:
        # A run starts at its largest shape, so one that does not fit in memory fails at once.
        return collate(rows, dataset.layout.fitted_to(rows) if skip or number else dataset.layout)

    return iter(_lists(dataset, batch_size, seed, skip).map_with_index(to_batch).to_iter_dataset(_READING))


def prompt_batches(prompts: Prompts, batch_size: int, seed: int, skip: int = 0) -> Iterator[list[Prompt]]:
    return iter(_lists(prompts, batch_size, seed, skip).to_iter_dataset(_READING))


def _lists(data: Dataset | Prompts, size: int, seed: int, skip: int) -> grain.MapDataset:
    """Endless lists, starting after `skip` rows. Each source is shuffled as a whole, and anew in each epoch."""
    streams = [grain.MapDataset.source(rows).shuffle(seed).repeat()[:_ENDLESS] for rows in data.sources]
    mixed = grain.MapDataset.mix(streams, data.weights) if len(streams) > 1 else streams[0]
    return mixed[skip:].batch(size, batch_fn=list)
