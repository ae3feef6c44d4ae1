"""Stage two's data: prompts, each with the record that its rewards see. No response is ever tokenised."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.settings import SourceSettings
from diffusiongemma_jax.data.datasets import TEXT_KEYS, DatasetBuilder, digest
from diffusiongemma_jax.data.encoding import topic_hash
from diffusiongemma_jax.data.generated import ENDLESS_ROWS, SIZING_EXAMPLES
from diffusiongemma_jax.data.pairs import report
from diffusiongemma_jax.data.parts import Rows
from diffusiongemma_jax.data.records import Columns, stream_prompts
from diffusiongemma_jax.hub.messages import images_in
from diffusiongemma_jax.hub.prompts import checked_ids
from diffusiongemma_jax.tasks import Problem
from diffusiongemma_jax.tasks.task import heldout_problems, nth_problem

MAX_BYTES = 2 << 30  # Prompts and records are held in memory.
_BYTES_BESIDE_EACH = 400

log = logging.getLogger(__name__)


class Prompt(NamedTuple):
    place: str
    tokens: np.ndarray
    problem: str  # the JSON of [prompt, record]

    @property
    def text(self) -> Any:
        """A string, or a list of messages."""
        return json.loads(self.problem)[0]


class Prompts(NamedTuple):
    sources: Sequence[Rows[Prompt]]
    weights: Sequence[float]
    heldout: list[Prompt]
    problems: list[Problem]  # the held-out ones, for a task to score
    longest: int  # in tokens; a generator may make a longer one
    fingerprint: str


def build_prompts(builder: DatasetBuilder, most_tokens: int) -> Prompts:
    builder.refuse_idle("in stage two, which reads prompts", "max_canvases", "text_column", "cache", *TEXT_KEYS)
    return _from_files(builder, most_tokens) if builder.sources else _generated(builder, most_tokens)


def for_rewards(problem: Problem, columns: dict[str, Any]) -> str:
    """The JSON of [prompt, record]."""
    record = {"prompt": problem.prompt, **columns, **({} if problem.answer is None else {"response": problem.answer})}
    return json.dumps([problem.prompt, record], ensure_ascii=False, default=str)


def _prompt(builder: DatasetBuilder, place: str, problem: Problem, columns: dict[str, Any]) -> Prompt:
    if images_in(problem.prompt):
        raise UsageError(f"{place}: stage two does not take images. Train on them in SFT.")
    try:
        ids = builder.tokenizer.prompt(problem.prompt)
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from error
    tokens = np.array(checked_ids(ids, place, builder.model.vocab_size, may_be_empty=True), np.int32)
    return Prompt(place, tokens, for_rewards(problem, columns))


def _generated(builder: DatasetBuilder, most_tokens: int) -> Prompts:
    task, excluded = builder.generator()

    def checked(place: str, problem: Problem) -> Prompt:
        prompt = _prompt(builder, place, problem, {})
        if not 0 < len(prompt.tokens) <= most_tokens:
            raise UsageError(
                f"The task made a prompt of {len(prompt.tokens)} tokens, and 1 to {most_tokens} fit. "
                "Raise data.max_prompt_tokens, or lower sampler.max_new_tokens."
            )
        return prompt

    def generate(index: int) -> Prompt:
        # Past SFT's indices, or the same seed would give the problems whose answers `init` was trained on.
        return checked(f"problem {index + 1}", nth_problem(task, "train", ENDLESS_ROWS + index, builder.seed, excluded))

    problems = heldout_problems(task, "validation", builder.heldout_count, excluded)
    heldout = [checked(f"held-out problem {number}", problem) for number, problem in enumerate(problems, 1)]
    longest = max(len(generate(index).tokens) for index in range(SIZING_EXAMPLES))
    return Prompts([Rows(ENDLESS_ROWS, generate)], [1.0], heldout, problems, longest, digest(sorted(excluded)))


def read_source(builder: DatasetBuilder, source: SourceSettings, most_tokens: int) -> Iterator[tuple[Prompt, Problem]]:
    """Those that fit, in file order."""
    for key in ("text_column", "thought_column", "image_column"):
        if getattr(source, key):
            raise UsageError(f"{key} does not apply in stage two, which reads prompts as text. Use prompt_column.")
    counts = Counter[str]()
    for record in stream_prompts(source.path, Columns(source.prompt_column, source.response_column, keep_rows=True)):
        problem = record.problem(builder.task)
        prompt = _prompt(builder, record.place, problem, record.row or {})
        fits = 0 < len(prompt.tokens) <= most_tokens and problem.prompt != ""
        counts.update(read=1, dropped=not fits)
        if fits:
            yield prompt, problem
    report(source.path, counts, counts["read"], builder.limits._replace(prompt_tokens=most_tokens))


def _from_files(builder: DatasetBuilder, most_tokens: int) -> Prompts:
    builder.refuse_idle("to a file of your own", "exclude")
    read: list[list[tuple[int, Prompt, str | None]]] = [[] for _ in builder.sources]
    content, size = hashlib.sha256(), 0
    for source, entries in zip(builder.sources, read, strict=True):
        for prompt, problem in read_source(builder, source, most_tokens):
            entries.append((topic_hash(problem.prompt), prompt, problem.answer))
            content.update(prompt.problem.encode(errors="surrogatepass"))
            size += len(prompt.problem) + prompt.tokens.nbytes + len(problem.answer or "") + _BYTES_BESIDE_EACH
            if size > MAX_BYTES:
                raise UsageError(
                    f"{prompt.place}: stage two holds its prompts and records in memory, up to {MAX_BYTES >> 30} GiB, "
                    "and these pass that. Use fewer, or leave out the columns that no reward reads."
                )

    # The lowest hashes, as in SFT, so that what is held out here was held out there.
    topics = sorted({topic for entries in read for topic, _, _ in entries})
    held = set(topics[: min(int(builder.settings.heldout_fraction * len(topics)), builder.heldout_count)])
    heldout = {topic: (prompt, answer) for entries in read for topic, prompt, answer in entries if topic in held}
    sources = []
    for source, entries in zip(builder.sources, read, strict=True):
        if not (train := [prompt for topic, prompt, _ in entries if topic not in held]):
            why = "is held out" if entries else "is empty or too long. Raise --config.data.max_prompt_tokens"
            raise UsageError(f"Every prompt in {source.path} {why}.")
        log.info(f"{source.path}: {len(train):,} prompts to train on; {len(entries) - len(train):,} held out.")
        sources.append(Rows(len(train), train.__getitem__))
    return Prompts(
        sources=sources,
        weights=builder.weights,
        heldout=[prompt for prompt, _ in heldout.values()],
        problems=[Problem(prompt.text, answer) for prompt, answer in heldout.values()],
        longest=max(len(prompt.tokens) for entries in read for _, prompt, _ in entries),
        fingerprint=digest([content.hexdigest(), list(map(len, read)), builder.weights]),
    )
