"""Rows from prompts and their responses: one example a row."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.data.batches import Example, Layout, Row
from diffusiongemma_jax.data.notes import Notes
from diffusiongemma_jax.data.parts import Part, Rows
from diffusiongemma_jax.data.reader import Reader
from diffusiongemma_jax.data.records import Record
from diffusiongemma_jax.data.split import Sides
from diffusiongemma_jax.data.token_cache import DiskArray, Tokens
from diffusiongemma_jax.tasks import Problem

log = logging.getLogger(__name__)


def split_keys(sources: Sequence[Tokens], limits: Layout) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Of the examples that fit, as `Split.sides` takes them."""
    for tokens in sources:
        for _, entries in tokens.scan():
            fitting = entries[_fits(entries, limits)]
            yield fitting["key"], fitting["question"]


def pair_rows(name: str, tokens: Tokens, reader: Reader, limits: Layout, sides: Sides, scratch: Path) -> Part:
    room = limits.canvases * limits.canvas_length
    counts = Counter[str]()
    longest = {"prompt": 0, "reply": 0}
    heldout: dict[int, int] = {}  # one example's number for each scored key
    hashes = []

    def training_numbers() -> Iterator[np.ndarray]:
        for numbers, entries in tokens.scan():
            fits = _fits(entries, limits)
            numbers, entries = numbers[fits], entries[fits]
            is_held = sides.is_held_out(entries["key"])
            is_scored = np.isin(entries["key"], sides.scored)
            heldout.update(zip(entries["key"][is_scored].tolist(), numbers[is_scored].tolist(), strict=True))
            hashes.append(np.union1d(entries["question"][~is_held], entries["follow_up"][~is_held]))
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
    held_count = len(tokens) - counts["dropped"] - len(train)
    if not len(train):
        raise nothing_left(name, held_count)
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
        problems=list(_problems(tokens, reader, sorted(heldout.values()))) if reader.task else (),
        hashes=hashes,
    )


def nothing_left(name: str, held_count: int) -> UsageError:
    if held_count:
        return UsageError(f"Every prompt in {name} is held out. Add more, or set --config.data.heldout_fraction=0.")
    return UsageError(f"Every prompt in {name} is empty or too long. Raise --config.data.max_prompt_tokens.")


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


def _problems(tokens: Tokens, reader: Reader, numbers: Sequence[int]) -> Iterator[Problem]:
    """A task scores text, and tokens do not always give it back, so the files are read for it."""
    places = {tokens.locate(number) for number in numbers}
    for file in tokens.files:
        if any(file is other for other, _ in places):
            for offset, record in enumerate(reader.read_file(file.file, Notes())):
                if (file, offset) in places and isinstance(record, Record):
                    yield record.problem
