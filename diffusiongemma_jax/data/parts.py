"""What each kind of source gives to a dataset."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from diffusiongemma_jax.data.batches import Layout, Row
from diffusiongemma_jax.tasks import Problem


@dataclass(frozen=True)
class Rows:
    """A Grain data source whose rows are made when they are asked for."""

    count: int
    make: Callable[[int], Row]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Row:
        return self.make(range(self.count)[index])


class Part(NamedTuple):
    train: Rows
    tokens_per_row: float  # supervised ones, on average
    heldout: list[Row]
    layout: Layout
    problems: Sequence[Problem] = ()  # the held-out ones, for a task to score
