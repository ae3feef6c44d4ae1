"""The Grain pipeline. The nth example is a function of the seed and n, so a count is all that resuming needs."""

import functools
from collections.abc import Iterator

import grain

from diffusiongemma_jax.data.batches import Batch, collate
from diffusiongemma_jax.data.datasets import Dataset

_ENDLESS = 2**53  # Grain's own "endless" length overflows when a batch holds one example.
# One thread a few batches ahead: more would only compete with it for the interpreter.
_READING = grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)


def batches(dataset: Dataset, batch_size: int, seed: int, skip: int = 0) -> Iterator[Batch]:
    """Endless batches, shuffled anew each epoch, starting after `skip` examples."""
    examples = grain.MapDataset.source(dataset.train).shuffle(seed).repeat()[skip:_ENDLESS]
    batched = examples.batch(batch_size, batch_fn=functools.partial(collate, layout=dataset.layout))
    return iter(batched.to_iter_dataset(_READING))
