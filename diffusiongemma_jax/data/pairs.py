"""Rows from prompts and their responses: one example a row."""

import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.data.batches import Example, Layout, Row
from diffusiongemma_jax.data.encoding import Encoder
from diffusiongemma_jax.data.notes import Notes
from diffusiongemma_jax.data.parts import Part, Rows
from diffusiongemma_jax.data.records import Record, read_file
from diffusiongemma_jax.data.token_cache import DiskArray, Tokens
from diffusiongemma_jax.tasks import Problem

log = logging.getLogger(__name__)


def heldout_topics(sources: Sequence[Tokens], limits: Layout, fraction: float, most: int) -> np.ndarray:
    """The lowest hashes. So a repeated prompt, and every turn of a conversation, is on one side in all the sources."""
    lowest, enough = np.zeros(0, np.uint64), math.ceil(most / fraction) + 1 if fraction else 0
    for tokens in sources:
        for _, entries in tokens.scan():
            lowest = np.union1d(lowest, entries["topic"][_fits(entries, limits)])[:enough]
    return lowest[: min(int(fraction * len(lowest)), most)]


def pair_rows(name: str, tokens: Tokens, encoder: Encoder, limits: Layout, held: np.ndarray, scratch: Path) -> Part:
    room = limits.canvases * limits.canvas_length
    counts, longest, heldout = Counter[str](), {"prompt": 0, "reply": 0}, dict[int, int]()

    def training_numbers() -> Iterator[np.ndarray]:
        for numbers, entries in tokens.scan():
            fits = _fits(entries, limits)
            numbers, entries = numbers[fits], entries[fits]
            is_held = np.isin(entries["topic"], held)
            heldout.update(zip(entries["topic"][is_held].tolist(), numbers[is_held].tolist(), strict=True))
            longest.update({part: int(entries[part].max(initial=length)) for part, length in longest.items()})
            counts.update(dropped=int((~fits).sum()), cut=int((entries["reply"] > room).sum()))
            counts.update(tokens=int(np.minimum(entries["reply"][~is_held], room).sum()))
            yield numbers[~is_held]

    def row(number: int) -> Row:
        prompt = tokens.entry(number)["prompt"]
        ids = tokens.read(number, 0, prompt + room)
        return [Example(ids[:prompt], ids[prompt:], tokens.images(number))]

    train = DiskArray(training_numbers(), scratch)
    counts["empty"] = sum(file.empty for file in tokens.files)
    report(name, counts, len(tokens), limits)
    if not len(train):
        why = "is held out" if heldout else "is too long. Raise --config.data.max_prompt_tokens"
        raise UsageError(f"Every prompt in {name} {why}.")
    held_count = len(tokens) - counts["dropped"] - len(train)
    log.info(
        f"{name}: {len(train):,} examples to train on, with {counts['tokens']:,} reply tokens; {held_count:,} held out."
    )
    canvases = min(limits.canvases, limits.canvases_for(longest["reply"]))
    return Part(
        train=Rows(len(train), lambda index: row(train[index])),
        tokens_per_row=counts["tokens"] / len(train),
        heldout=[row(number) for number in sorted(heldout.values())],
        layout=limits._replace(
            prompt_tokens=longest["prompt"], canvases=canvases, images=max(file.images for file in tokens.files)
        ),
        problems=list(_problems(tokens, encoder, sorted(heldout.values()))) if encoder.task else (),
    )


def report(name: str, counts: Counter[str], total: int, limits: Layout) -> None:
    room = limits.canvases * limits.canvas_length
    fates = {
        "dropped": f"dropped, as the prompt is empty or passes {limits.prompt_tokens} tokens (data.max_prompt_tokens)",
        "cut": f"cut at {room} reply tokens, with no stop token (data.max_canvases)",
        "empty": "kept with an empty prompt or response",
    }
    for key, fate in fates.items():
        if counts[key]:
            log.warning(f"{name}: {counts[key]:,} of {total:,} examples {fate}.")


def _fits(entries: np.ndarray, limits: Layout) -> np.ndarray:
    return (entries["prompt"] > 0) & (entries["prompt"] <= limits.prompt_tokens)


def _problems(tokens: Tokens, encoder: Encoder, numbers: Sequence[int]) -> Iterator[Problem]:
    """A task scores text, and tokens do not always give it back, so the files are read for it."""
    places = {tokens.locate(number) for number in numbers}
    for file in tokens.files:
        if any(file is other for other, _ in places):
            for offset, record in enumerate(read_file(file.file, encoder.columns, Notes())):
                if (file, offset) in places and isinstance(record, Record):
                    yield record.problem(encoder.task)
