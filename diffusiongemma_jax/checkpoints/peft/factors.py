"""Arithmetic on low-rank updates, without ever forming their product."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float


class Factors(NamedTuple):
    """The update a·b of one matrix, or of each expert's."""

    a: Float[np.ndarray, "*experts inputs rank"]
    b: Float[np.ndarray, "*experts rank outputs"]

    @property
    def rank(self) -> int:
        return self.a.shape[-1]

    def negated(self) -> "Factors":
        return Factors(self.a, -self.b)

    def padded(self, rank: int) -> "Factors":
        """The same update, at a higher rank."""
        return Factors(_pad(self.a, -1, 0, rank - self.rank), _pad(self.b, -2, 0, rank - self.rank))

    def placed(self, first_output: int, outputs: int) -> "Factors":
        """As an update of a fused matrix that has so many `outputs`."""
        return Factors(self.a, _pad(self.b, -1, first_output, outputs - first_output - self.b.shape[-1]))


def total(updates: Sequence[Factors]) -> Factors | None:
    """Their sum, or None if it is zero.

    Ranks add, except that equal columns of `a` become one, and what cancels is dropped. So an adapter that is read
    and written again keeps its rank.
    """
    columns: dict[bytes, np.ndarray] = {}
    rows: dict[bytes, np.ndarray] = {}
    for update in updates:
        for column, row in zip(np.moveaxis(update.a, -1, 0), np.moveaxis(update.b, -2, 0), strict=True):
            key = column.tobytes()
            columns[key] = column
            rows[key] = rows.get(key, 0) + row
    kept = [key for key in columns if columns[key].any() and rows[key].any()]
    if not kept:
        return None
    return Factors(np.stack([columns[key] for key in kept], -1), np.stack([rows[key] for key in kept], -2))


def _pad(array: np.ndarray, axis: int, before: int, after: int) -> np.ndarray:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (before, after)
    return np.pad(array, widths)
