"""The rows that one source gives to a dataset: a record to a row, from files or from a task's generator."""

import logging
import statistics
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.data.batches import Layout
from diffusiongemma_jax.data.encoding import Encoder, Tokenised
from diffusiongemma_jax.data.records import Record
from diffusiongemma_jax.data.split import Sides
from diffusiongemma_jax.data.token_cache import TokenStore, on_disk
from diffusiongemma_jax.tasks.task import GeneratedTask, Problem, heldout_problems, nth_problem

Item = TypeVar("Item")

ENDLESS_ROWS = 2**31 - 1
_SIZING_EXAMPLES = 256

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rows(Generic[Item]):
    """A Grain data source whose rows are made when they are asked for."""

    count: int
    make: Callable[[int], Item]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Item:
        return self.make(range(self.count)[index])


class Heldout(NamedTuple):
    """A row that training reports on."""

    row: Any
    problem: Problem | None = None  # for a task to score
    key: int = 0  # the same for every record of one question


class SourceRows(NamedTuple):
    """One source's rows, on both sides of the split."""

    train: Rows[Any]
    tokens_per_row: float  # supervised ones, on average
    heldout: list[Heldout]
    layout: Layout
    hashes: Sequence[np.ndarray] = ()  # of the questions or documents that are trained on


def fitting(store: TokenStore, limits: Layout) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """`store.scan()`, without the records whose prompt is empty or too long."""
    for numbers, entries in store.scan():
        fits = (entries["prompt"] > 0) & (entries["prompt"] <= limits.prompt_tokens)
        yield numbers[fits], entries[fits]


def record_rows(
    name: str, store: TokenStore, limits: Layout, sides: Sides, scratch: Path, prompts_only: bool
) -> SourceRows:
    """Of several held-out records with one question, only the last is scored."""
    counts = Counter[str]()
    longest = {"prompt": 0, "reply": 0}
    scored: dict[int, int] = {}  # a record's number, by its key
    hashes = []

    def training_numbers() -> Iterator[np.ndarray]:
        for numbers, entries in fitting(store, limits):
            is_trained = ~sides.is_held_out(entries["key"])
            is_scored = np.isin(entries["key"], sides.scored)
            scored.update(zip(entries["key"][is_scored].tolist(), numbers[is_scored].tolist(), strict=True))
            hashes.append(np.union1d(entries["question"][is_trained], entries["follow_up"][is_trained]))
            longest.update({span: int(entries[span].max(initial=length)) for span, length in longest.items()})
            counts["kept"] += len(entries)
            counts["cut"] += int((entries["reply"] > limits.reply_tokens).sum())
            counts["tokens"] += int(np.minimum(entries["reply"][is_trained], limits.reply_tokens).sum())
            yield numbers[is_trained]

    train = on_disk(training_numbers(), scratch)
    counts["dropped"] = len(store) - counts["kept"]
    counts["empty"] = sum(file.empty for file in store.files)
    report(name, counts, len(store), limits)
    if not counts["kept"]:
        raise UsageError(f"Every prompt in {name} is empty or too long. Raise --config.data.max_prompt_tokens.")
    if not len(train):
        raise UsageError(f"Every prompt in {name} is held out. Add more, or set --config.data.heldout_fraction=0.")
    what = "prompts to train on" if prompts_only else f"examples to train on, with {counts['tokens']:,} reply tokens"
    log.info(f"{name}: {len(train):,} {what}; {counts['kept'] - len(train):,} held out.")
    # The order decides each row's noise, so stored runs need it as it is.
    keys = list(scored) if prompts_only else sorted(scored, key=scored.__getitem__)
    records = {key: store.record(scored[key], limits.reply_tokens) for key in keys}
    return SourceRows(
        train=Rows(len(train), lambda index: store.record(int(train[index]), limits.reply_tokens).as_row()),
        tokens_per_row=counts["tokens"] / len(train),
        heldout=[Heldout(record.as_row(), record.problem, key) for key, record in records.items()],
        layout=limits._replace(
            prompt_tokens=longest["prompt"],
            canvases=min(limits.canvases, limits.canvases_for(longest["reply"])),
            images=max(file.images for file in store.files),
        ),
        hashes=hashes,
    )


def report(name: str, counts: Counter[str], total: int, limits: Layout) -> None:
    """Warns of the examples that are `dropped`, `cut` or `empty`."""
    fates = {
        "dropped": f"dropped, as the prompt is empty or passes {limits.prompt_tokens} tokens (data.max_prompt_tokens)",
        "cut": f"cut at {limits.reply_tokens} reply tokens, with no stop token (data.max_canvases)",
        "empty": "kept with an empty prompt or response",
    }
    for key, fate in fates.items():
        if counts[key]:
            log.warning(f"{name}: {counts[key]:,} of {total:,} examples {fate}.")


def generated_rows(
    task: GeneratedTask, encoder: Encoder, limits: Layout, excluded: Container[str], seed: int
) -> SourceRows:
    """Endless. The nth row is a function of the seed and n."""
    prompts_only = encoder.reader.job == "prompts"
    # Prompts begin past SFT's indices, or the same seed would give the problems whose answers `init` was trained on.
    first = ENDLESS_ROWS if prompts_only else 0

    def tokenise(place: str, problem: Problem) -> Tokenised:
        return encoder.tokenise(Record(place, problem.prompt, problem.answer, problem.prompt))

    def generate(index: int) -> Tokenised:
        return tokenise(f"problem {index + 1}", nth_problem(task, "train", first + index, seed, excluded))

    # A generator's lengths are unknown. If a sample shows one length, that is the shape; if not, the limits are.
    sample = [generate(index) for index in range(_SIZING_EXAMPLES)]
    prompt_lengths = {len(one.example.prompt) for one in sample}
    reply_lengths = {len(one.example.reply) for one in sample}
    layout = limits
    if len(prompt_lengths) == 1 or prompts_only:
        layout = layout._replace(prompt_tokens=min(limits.prompt_tokens, max(prompt_lengths)))
    if len(reply_lengths) == 1:
        layout = layout._replace(canvases=min(limits.canvases, limits.canvases_for(max(reply_lengths))))
    room = limits if prompts_only else layout  # Prompts alone are padded anew in each step.

    def checked(one: Tokenised) -> Any:
        prompt, reply, _ = one.example
        if not 0 < len(prompt) <= room.prompt_tokens:
            raise UsageError(
                f"The task made a prompt of {len(prompt)} tokens, and 1 to {room.prompt_tokens} fit. "
                "Raise data.max_prompt_tokens" + (", or lower sampler.max_new_tokens." if prompts_only else ".")
            )
        if len(reply) > room.reply_tokens:
            raise UsageError(
                f"The task made a reply of {len(reply)} tokens, and {room.reply_tokens} fit. Raise data.max_canvases."
            )
        return one.as_row()

    for one in sample if prompts_only else sample[:1]:
        checked(one)
    problems = heldout_problems(task, "validation", encoder.split.most_scored, excluded)
    heldout = [tokenise(f"held-out problem {number}", problem) for number, problem in enumerate(problems, 1)]
    return SourceRows(
        train=Rows(ENDLESS_ROWS, lambda index: checked(generate(index))),
        tokens_per_row=statistics.fmean(len(one.example.reply) for one in sample),
        heldout=[Heldout(checked(one), one.problem, key) for key, one in enumerate(heldout)],
        layout=layout,
    )
