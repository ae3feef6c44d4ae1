"""The Grain pipeline. The nth row is a function of the seed and n, so a count is all that resuming needs."""

from collections.abc import Iterator, Sequence
from typing import Any

import grain
import jax
import numpy as np

from diffusiongemma_jax.data.batches import Batch, Layout, Row, collate
from diffusiongemma_jax.data.datasets import Dataset
from diffusiongemma_jax.data.prompts import Prompt
from diffusiongemma_jax.data.rows import Rows
from diffusiongemma_jax.parallel import processes

_ENDLESS = 2**48  # Grain's own "endless" length overflows in mixing and in batching.
# One thread a few batches ahead: more would only compete with it for the interpreter.
_READING = grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)


def batches(dataset: Dataset[Row], batch_size: int, seed: int, skip: int = 0) -> Iterator[Batch]:
    """Each process reads its own share of a batch. Tokens are small, so all then get the whole, whatever the mesh."""
    stream = shuffled(dataset.sources, dataset.weights, seed)[skip:]
    own = processes.share(batch_size)
    sizes = processes.gather(np.array(len(own), np.int32))
    is_real = np.arange(sizes.max()) < sizes[:, None]  # Uneven shares are padded with empty rows.

    def read(number: int) -> list[Row]:
        return [stream[number * batch_size + row] for row in own] + [()] * (is_real.shape[1] - len(own))

    for number, rows in enumerate(grain.MapDataset.range(_ENDLESS).map(read).to_iter_dataset(_READING)):
        # A run starts at its largest shape, so one that does not fit in memory fails at once.
        layout = dataset.layout.fitted_to(rows) if skip or number else dataset.layout
        layout = Layout(*max(processes.gather(np.array(layout, np.int32)).tolist()))
        shares = processes.gather(collate(rows, layout, dataset.vision))
        yield jax.tree.map(lambda array: array[is_real], shares)._replace(index=np.arange(batch_size, dtype=np.int32))


def prompt_batches(prompts: Dataset[Prompt], batch_size: int, seed: int, skip: int = 0) -> Iterator[list[Prompt]]:
    """Whole in every process: any slot may take any prompt."""
    stream = shuffled(prompts.sources, prompts.weights, seed)
    return iter(stream[skip:].batch(batch_size, batch_fn=list).to_iter_dataset(_READING))


def shuffled(sources: Sequence[Rows[Any]], weights: Sequence[float], seed: int) -> grain.MapDataset:
    """Endless. Each source is shuffled as a whole, and anew in each epoch."""
    streams = [grain.MapDataset.source(rows).shuffle(seed).repeat()[:_ENDLESS] for rows in sources]
    return grain.MapDataset.mix(streams, weights) if len(streams) > 1 else streams[0]
