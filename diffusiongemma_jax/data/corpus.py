"""Rows from documents. Each is cut into canvases, and a row takes the next few, from however many documents."""

import bisect
import logging
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.data.batches import Example, Layout, Row
from diffusiongemma_jax.data.rows import Heldout, Rows, SourceRows
from diffusiongemma_jax.data.split import NO_HASHES, is_among
from diffusiongemma_jax.data.token_cache import TokenStore, on_disk

log = logging.getLogger(__name__)


class Corpus:
    """Documents as one run of numbered canvases. `opening` is the tokens that start any prompt, such as BOS."""

    def __init__(self, store: TokenStore, limits: Layout, opening: Sequence[int], seed: int, scratch: Path) -> None:
        self._store = store
        self._limits = limits
        self._opening = opening
        self._seed = seed
        self._canvases = self._tokens = 0
        self._ends = on_disk(self._count(), scratch)  # the canvases of all the documents up to each

    def split(self, name: str, held_share: float, most_heldout: int, seen: np.ndarray) -> SourceRows:
        """Holds out the end of the corpus: `held_share` of it, and about `most_heldout` rows at the most.

        A document there is not scored if training has a copy of it, or if `init` has `seen` it.
        """
        self._check(name)
        store = self._store
        limits = self._limits
        total = self._canvases
        allowed = int(held_share * total)
        cut = total - min(allowed // limits.canvases, most_heldout) * limits.canvases
        if cut < total:  # A document stays on one side, unless it alone is more than may be held out.
            bounds = self._bounds(bisect.bisect_right(self._ends, cut))
            cut = next((bound for bound in bounds if total - allowed <= bound < total), cut)
        last_trained = bisect.bisect_left(self._ends, cut)
        hashes = np.concatenate([entries["question"][numbers <= last_trained] for numbers, entries in store.scan()])
        not_new = np.union1d(hashes, seen)
        if self._ends[last_trained] > cut:  # The rest of this one is new.
            not_new = not_new[not_new != hashes[-1]]
        train = self._rows(0, cut, NO_HASHES)
        held = self._rows(cut, total, not_new)
        scored = (held[index] for index in range(max(0, len(held) - most_heldout), len(held)))
        log.info(
            f"{name}: {len(store):,} documents of {self._tokens:,} tokens; "
            f"{len(train):,} rows to train on, and {len(held):,} held out."
        )
        # Each document after a row's first brings one token of prompt.
        layout = limits._replace(prompt_tokens=max(limits.prompt_tokens, len(self._opening) + 1) + limits.canvases - 1)
        tokens_per_row = self._tokens * cut / total / len(train)
        return SourceRows(train, tokens_per_row, [Heldout(row) for row in scored if row], layout, [hashes])

    def _count(self) -> Iterator[np.ndarray]:
        for _, entries in self._store.scan():
            ends = self._canvases + np.cumsum(self._limits.canvases_for(entries["reply"]))
            self._canvases = int(ends[-1])
            self._tokens += int(entries["reply"].sum())
            yield ends

    def _check(self, name: str) -> None:
        empty = sum(file.empty for file in self._store.files)
        if empty:
            log.warning(f"{name}: {empty:,} of {empty + len(self._store):,} documents dropped, as they are empty.")
        if not self._canvases:
            raise UsageError(f"{name} holds no text to train on.")
        filled = 1 - self._tokens / (self._canvases * self._limits.canvas_length)
        if filled > 0.5:
            log.warning(
                f"{name}: {filled:.0%} of the canvases' positions are EOS fill, as each document starts a new canvas. "
                "Lower model.canvas_length, or join short documents."
            )

    def _rows(self, first: int, stop: int, left_out: np.ndarray) -> Rows[Row]:
        """Of the canvases from `first` to `stop`, without the documents whose hashes are `left_out`."""
        size = self._limits.canvases
        starts = range(first, stop, size)
        return Rows(len(starts), lambda index: self._row(starts[index], min(stop, starts[index] + size), left_out))

    def _row(self, canvas: int, stop: int, left_out: np.ndarray) -> Row:
        row = []
        document = bisect.bisect_right(self._ends, canvas)
        while canvas < stop:
            first, end = self._bounds(document)
            end = min(stop, end)
            if not len(left_out) or not is_among(self._store.entry(document)[1]["question"], left_out):
                start = 1 + (canvas - first) * self._limits.canvas_length
                reply = self._store.tokens(document, start, start + (end - canvas) * self._limits.canvas_length)
                row.append(Example(self._prompt(document, start, canvas), reply))
            canvas = end
            document += 1
        return row

    def _prompt(self, document: int, start: int, canvas: int) -> Sequence[int]:
        """As much of the text before `start` as a user's prompt might hold, so that training sees every length."""
        room = max(1, self._limits.prompt_tokens - len(self._opening))
        context = random.Random(f"{self._seed} {canvas}").randint(1, room)
        before = self._store.tokens(document, max(len(self._opening), start - context), start)
        return [*self._opening, *before.tolist()]

    def _bounds(self, document: int) -> tuple[int, int]:
        """Its first canvas, and the one after its last."""
        return int(self._ends[document - 1]) if document else 0, int(self._ends[document])
