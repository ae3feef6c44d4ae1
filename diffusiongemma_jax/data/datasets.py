"""Training and held-out examples from a task's generator, from records, or from plain text."""

import hashlib
import json
import logging
import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from diffusiongemma_jax.core import registry
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.settings import DataSettings
from diffusiongemma_jax.data.batches import Example, Layout
from diffusiongemma_jax.data.records import Columns, Record, holds_records, parse_records, read_problems
from diffusiongemma_jax.data.text_files import read_text
from diffusiongemma_jax.hub.tokenizers import Tokenizer
from diffusiongemma_jax.tasks import GeneratedTask, Problem, Task
from diffusiongemma_jax.tasks.task import heldout_problems, nth_problem

_GENERATED_EXAMPLES = 2**31 - 1
_SIZING_EXAMPLES = 256
_TEXT_KEYS = ("text_prompt_tokens", "text_canvases")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Examples:
    """A Grain data source whose examples are made when they are asked for."""

    count: int
    make: Callable[[int], Example]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Example:
        return self.make(index)


class Dataset(NamedTuple):
    train: Examples
    heldout: list[Example]
    layout: Layout
    tokenizer: Tokenizer
    fingerprint: str  # of the content, so that the file may move
    task: Task | None = None
    problems: Sequence[Problem] = ()  # the held-out ones, for `task` to score


@dataclass(frozen=True)
class DatasetBuilder:
    settings: DataSettings
    tokenizer: Tokenizer
    canvas_length: int
    eos: int
    heldout_count: int
    seed: int

    def build(self) -> Dataset:
        data = self.settings
        task = registry.build("task", data.task, data.task_args, "data.task_args") if data.task else None
        if task is None:
            self._refuse_idle("without data.task", "task_args")
        if not data.path:
            if not isinstance(task, GeneratedTask):
                raise UsageError("There is nothing to train on. Give a file with --config.data.path=FILE.")
            self._refuse_idle("to generated problems", "heldout_fraction", *_TEXT_KEYS)
            return self._generated(task)
        self._refuse_idle("to a file of your own", "exclude")
        text = read_text(data.path)
        if holds_records(text, data.path) or data.prompt_column or data.response_column:
            self._refuse_idle("to records", *_TEXT_KEYS)
            columns = Columns(data.prompt_column, data.response_column, needs_response=True)
            return self._from_records(parse_records(text, data.path, columns), task)
        self._refuse_idle("to plain text", "task", "max_prompt_tokens", "max_canvases")
        return self._from_text(text)

    def _refuse_idle(self, where: str, *keys: str) -> None:
        for key in keys:
            if getattr(self.settings, key) != getattr(DataSettings(), key):
                raise UsageError(f"data.{key} does not apply {where}. Leave it at its default.")

    def _generated(self, task: GeneratedTask) -> Dataset:
        data, tokenizer = self.settings, self.tokenizer.for_plain_text(False)
        listed = (
            read_problems(data.exclude, task, Columns(data.prompt_column, data.response_column)) if data.exclude else []
        )
        excluded = {problem.prompt for problem in listed}

        def generate(index: int) -> Example:
            return _tokenise(tokenizer, nth_problem(task, "train", index, self.seed, excluded))

        # A generator's lengths are unknown. If a sample shows one length, that is the shape; if not, the limits are.
        sample = [generate(index) for index in range(_SIZING_EXAMPLES)]
        layout = self._layout(sample)
        if len({len(example.prompt) for example in sample}) > 1:
            layout = layout._replace(prompt_tokens=data.max_prompt_tokens)
        if len({len(example.reply) for example in sample}) > 1:
            layout = layout._replace(canvases=data.max_canvases)

        def checked(example: Example) -> Example:
            if len(example.prompt) > layout.prompt_tokens or len(example.reply) > layout.canvases * self.canvas_length:
                raise UsageError(
                    f"{data.task} made a prompt of {len(example.prompt)} tokens and a reply of {len(example.reply)}, "
                    f"which pass {layout.prompt_tokens} and {layout.canvases * self.canvas_length}. "
                    "Raise data.max_prompt_tokens or data.max_canvases."
                )
            return example

        checked(sample[0])
        problems = heldout_problems(task, "validation", self.heldout_count, excluded)
        train = Examples(_GENERATED_EXAMPLES, lambda index: checked(generate(index)))
        heldout = [checked(_tokenise(tokenizer, problem)) for problem in problems]
        return Dataset(train, heldout, layout, tokenizer, _digest(sorted(excluded)), task, problems)

    def _from_records(self, records: list[Record], task: Task | None) -> Dataset:
        data, tokenizer = self.settings, self.tokenizer.for_plain_text(False)
        room = data.max_canvases * self.canvas_length
        kept: list[tuple[Problem, Example]] = []
        troubles: Counter[str] = Counter()
        for record in records:
            problem = record.problem(task)
            if task is not None and not task.is_correct(problem, problem.answer or ""):
                raise UsageError(f"{record.place}: {data.task} rejects this record's own response. Mend or remove it.")
            prompt, reply = _tokenise(tokenizer, problem)
            if not 0 < len(prompt) <= data.max_prompt_tokens:
                troubles[f"dropped, as the prompt passes data.max_prompt_tokens={data.max_prompt_tokens}"] += 1
                continue
            if len(reply) > room:  # The cut loses the stop token, so the model does not learn to stop there.
                troubles[f"cut at {room} reply tokens, with no stop token (data.max_canvases={data.max_canvases})"] += 1
            elif not (problem.answer or "").strip():
                troubles["kept with an empty response"] += 1
            kept.append((problem, Example(prompt, reply[:room])))
        for trouble, count in troubles.items():
            log.warning(f"{data.path}: {count:,} of {len(records):,} records {trouble}.")
        if not kept:
            raise UsageError(f"Every prompt in {data.path} is too long. Raise --config.data.max_prompt_tokens.")

        # Split by prompt, so that a repeated one cannot be on both sides.
        prompts = sorted({problem.prompt for problem, _ in kept}, key=_digest)
        held = set(prompts[: min(int(data.heldout_fraction * len(prompts)), self.heldout_count)])
        train = [example for problem, example in kept if problem.prompt not in held]
        heldout = list(
            {problem.prompt: (problem, example) for problem, example in kept if problem.prompt in held}.values()
        )
        log.info(f"{data.path}: {len(train):,} records to train on, and {len(heldout):,} held out.")
        return Dataset(
            train=Examples(len(train), train.__getitem__),
            heldout=[example for _, example in heldout],
            layout=self._layout([example for _, example in kept]),
            tokenizer=tokenizer,
            fingerprint=_digest([record[1:] for record in records]),
            task=task,
            problems=[problem for problem, _ in heldout],
        )

    def _from_text(self, text: str) -> Dataset:
        data, tokenizer = self.settings, self.tokenizer.for_plain_text(True)
        tokens, opening = tokenizer.document(text), tokenizer.prompt("")
        room = data.text_canvases * self.canvas_length
        held = int(data.heldout_fraction * len(tokens)) if self.heldout_count else 0
        # The end of the file is held out, if both parts then hold a whole reply. EOS marks only the true end.
        cut = len(tokens) - held if min(held, len(tokens) - held) > room else len(tokens)
        tokens = np.append(tokens, self.eos).astype(np.int32)
        first = 0 if opening else 1  # A prompt needs a token.

        def window(start: int, floor: int) -> Example:
            """The reply at `start`, after as much of the text before it as a user's prompt might hold."""
            context = random.Random(f"{self.seed} {start}").randint(first, data.text_prompt_tokens - len(opening))
            return Example([*opening, *tokens[max(floor, start - context) : start]], tokens[start : start + room])

        if is_split := cut < len(tokens) - 1:
            starts = np.unique(np.linspace(cut + first, len(tokens) - room, self.heldout_count).astype(int))
        heldout = [window(int(start), cut) for start in starts] if is_split else []
        train = Examples((cut - room if is_split else cut) + 1 - first, lambda index: window(index + first, 0))
        log.info(f"{data.path}: plain text; {cut:,} tokens to train on, and {len(tokens) - 1 - cut:,} held out.")
        layout = Layout(data.text_prompt_tokens, data.text_canvases, self.canvas_length, self.eos)
        return Dataset(train, heldout, layout, tokenizer, _digest(text))

    def _layout(self, examples: Sequence[Example]) -> Layout:
        """No larger than the examples need, or than the limits allow."""
        prompt_tokens = min(max(len(example.prompt) for example in examples), self.settings.max_prompt_tokens)
        canvases = -(-max(len(example.reply) for example in examples) // self.canvas_length)
        return Layout(prompt_tokens, min(canvases, self.settings.max_canvases), self.canvas_length, self.eos)


def _tokenise(tokenizer: Tokenizer, problem: Problem) -> Example:
    prompt, reply = tokenizer.prompt(problem.prompt), tokenizer.reply(problem.prompt, problem.answer or "")
    return Example(np.array(prompt, np.int32), np.array(reply, np.int32))


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
