"""What each kind of source gives to a dataset."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from diffusiongemma_jax.data.batches import Layout, Row
from diffusiongemma_jax.tasks import Problem

Item = TypeVar("Item")


@dataclass(frozen=True)
class Rows(Generic[Item]):
    """A Grain data source whose rows are made when they are asked for."""

    count: int
    make: Callable[[int], Item]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Item:
        return self.make(range(self.count)[index])


class Part(NamedTuple):
    train: Rows[Row]
    tokens_per_row: float  # supervised ones, on average
    heldout: list[Row]
    layout: Layout
    problems: Sequence[Problem] = ()  # the held-out ones, for a task to score
    hashes: Sequence[np.ndarray] = ()  # of the questions or documents that are trained on
