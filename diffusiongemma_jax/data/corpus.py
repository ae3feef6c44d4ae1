"""Rows from documents. Each is cut into canvases, and a row takes the next few, from however many documents."""

import bisect
import logging
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.data.batches import Example, Layout, Row
from diffusiongemma_jax.data.parts import Part, Rows
from diffusiongemma_jax.data.split import NO_HASHES, is_among
from diffusiongemma_jax.data.token_cache import DiskArray, Tokens

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Packer:
    tokens: Tokens
    ends: DiskArray  # the canvases of all the documents up to each
    limits: Layout
    opening: Sequence[int]
    seed: int
    passed_over: np.ndarray = field(default_factory=lambda: NO_HASHES)  # documents' hashes, in order

    def rows(self, first: int, stop: int) -> Rows:
        """Of the canvases from `first` to `stop`."""
        starts = range(first, stop, self.limits.canvases)
        return Rows(len(starts), lambda index: list(self._pieces(starts[index], stop)))

    def _pieces(self, canvas: int, stop: int) -> Iterator[Example]:
        size, stop = self.limits.canvas_length, min(stop, canvas + self.limits.canvases)
        document = bisect.bisect_right(self.ends, canvas)
        while canvas < stop:
            start = 1 + size * (canvas - self.first_canvas(document))
            count = min(stop, self.ends[document]) - canvas
            reply = self.tokens.read(document, start, start + count * size)
            if not len(self.passed_over) or not is_among(self.tokens.entry(document)["question"], self.passed_over):
                yield Example(self._prompt(document, start, canvas), reply)
            canvas, document = canvas + count, document + 1

    def _prompt(self, document: int, start: int, canvas: int) -> Sequence[int]:
        """As much of the text before `start` as a user's prompt might hold, so that training sees every length."""
        room = max(1, self.limits.prompt_tokens - len(self.opening))
        context = random.Random(f"{self.seed} {canvas}").randint(1, room)
        before = self.tokens.read(document, max(len(self.opening), start - context), start)
        return [*self.opening, *before.tolist()]

    def first_canvas(self, document: int) -> int:
        return self.ends[document - 1] if document else 0


def corpus_rows(
    name: str,
    tokens: Tokens,
    limits: Layout,
    opening: Sequence[int],
    held_share: float,
    most: int,
    seed: int,
    scratch: Path,
    seen: np.ndarray,
) -> Part:
    """Holds out the end of the corpus: `held_share` of it, and about `most` rows at the most.

    A document there is not scored if training has a copy of it, or if `init` has `seen` it.
    """
    counts = Counter[str]()

    def ends() -> Iterator[np.ndarray]:
        for _, entries in tokens.scan():
            running = counts["canvases"] + np.cumsum(limits.canvases_for(entries["reply"]))
            counts["canvases"], counts["tokens"] = int(running[-1]), counts["tokens"] + int(entries["reply"].sum())
            yield running

    packer = _Packer(tokens, DiskArray(ends(), scratch), limits, opening, seed)
    if empty := sum(file.empty for file in tokens.files):
        log.warning(f"{name}: {empty:,} of {empty + len(tokens):,} documents dropped, as they are empty.")
    if not (total := counts["canvases"]):
        raise UsageError(f"{name} holds no text to train on.")
    if (filled := 1 - counts["tokens"] / (total * limits.canvas_length)) > 0.5:
        log.warning(
            f"{name}: {filled:.0%} of the canvases' positions are EOS fill, as each document starts a new canvas. "
            "Lower model.canvas_length, or join short documents."
        )
    allowed = int(held_share * total)
    cut = total - min(allowed // limits.canvases, most) * limits.canvases
    if cut < total:  # A document stays on one side, unless it alone is more than may be held out.
        document = bisect.bisect_right(packer.ends, cut)
        bounds = (packer.first_canvas(document), packer.ends[document])
        cut = next((bound for bound in bounds if total - allowed <= bound < total), cut)
    last_trained = bisect.bisect_left(packer.ends, cut)
    hashes = np.concatenate([entries["question"][numbers <= last_trained] for numbers, entries in tokens.scan()])
    not_new = np.union1d(hashes, seen)
    if packer.ends[last_trained] > cut:  # The rest of this one is new.
        not_new = not_new[not_new != hashes[-1]]
    train = packer.rows(0, cut)
    held = replace(packer, passed_over=not_new).rows(cut, total)
    heldout: list[Row] = list(filter(None, (held[index] for index in range(max(0, len(held) - most), len(held)))))
    log.info(
        f"{name}: {len(tokens):,} documents of {counts['tokens']:,} tokens; "
        f"{len(train):,} rows to train on, and {len(held):,} held out."
    )
    # Each document after a row's first brings one token of prompt.
    layout = limits._replace(prompt_tokens=max(limits.prompt_tokens, len(opening) + 1) + limits.canvases - 1)
    return Part(train, counts["tokens"] * cut / total / len(train), heldout, layout, hashes=[hashes])
