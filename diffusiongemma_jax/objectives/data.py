"""What an objective trains on: examples with replies, or prompts alone, from files or from a task's generator."""

import collections
import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.schema import check, parse
from diffusiongemma_jax.core.settings import DataSettings, TrainSettings
from diffusiongemma_jax.data.batches import Batch, Example, Layout, collate
from diffusiongemma_jax.data.datasets import Dataset, DatasetBuilder
from diffusiongemma_jax.data.encoding import tokenise
from diffusiongemma_jax.data.preview import Shown, preview
from diffusiongemma_jax.data.prompts import Prompt
from diffusiongemma_jax.data.rows import ENDLESS_ROWS
from diffusiongemma_jax.data.trained_on import TrainedOn
from diffusiongemma_jax.lm import LanguageModel
from diffusiongemma_jax.model import VisionConfig
from diffusiongemma_jax.objectives import heldout
from diffusiongemma_jax.objectives.context import Context, TrainStep
from diffusiongemma_jax.sampling.generation import bucket
from diffusiongemma_jax.sampling.outputs import Output
from diffusiongemma_jax.sampling.statistics import summarise
from diffusiongemma_jax.tasks import Problem, Task
from diffusiongemma_jax.text.prompts import Encoded, with_thinking

log = logging.getLogger(__name__)


class DataSize(NamedTuple):
    """The size of the training data, for `train.epochs` and `train.tokens`. A step reads `train.batch_size` rows."""

    examples: int | None  # in an epoch; None for a generator, which never repeats
    tokens_per_row: float | None = None  # supervised ones, on average; None if the model writes them as it trains
    examples_per_row: float = 1.0  # on average, where several are packed in a row


class TrainingData:
    """An objective's data. For a kind of your own, define `stream`, and set `fingerprint` and `heldout` in `load`."""

    reads: str = ""  # "examples" or "prompts", if it reads the keys under `data` as the built-in kinds do
    fingerprint: str = ""  # of the content; a run does not resume if it has changed
    size: DataSize = DataSize(None)
    heldout: Sequence[Any] = ()  # With none, the objective is never evaluated.
    task: Task | None = None
    problems: Sequence[Problem] = ()  # the held-out ones, for `task` to score
    trained_on: TrainedOn = TrainedOn()  # the training questions, for `eval` to count its overlap with
    vision: VisionConfig | None = None  # if some items have images

    def __init__(self, context: Context) -> None:
        self.context = context
        self.tokenizer = context.builder.tokenizer
        self.eval_batch_size = context.microbatch_size

    def load(self) -> None:
        """Reads the data. It may fit `context.sampler` to what it finds."""

    def stream(self, skip: int) -> Iterator[Any]:
        """The items of each step, without end, after the first `skip` items. It must give the same ones each time."""
        raise NotImplementedError

    def stand_in(self) -> Any:
        """A step's items at their largest, for `plan`, which does not call `load`."""
        self.load()
        return next(self.stream(0))

    def preview(self, limit: int) -> list[Shown]:
        """What the `data` command shows: the first items of each source."""
        if not self.reads:
            raise UsageError("This objective reads its data in a way of its own, which cannot be shown.")
        return preview(self.context.builder, limit, prompts_only=self.reads == "prompts")

    def evaluate(self, lm: LanguageModel) -> dict[str, float]:
        """Scores of the model on `heldout`."""
        return {}

    def accuracy(self, outputs: Sequence[Output]) -> dict[str, float]:
        """`accuracy`, the share of `outputs` that solve their `problems`. Nothing if there is no task."""
        if self.task is None:
            return {}
        pairs = zip(self.problems, outputs, strict=True)
        return {"accuracy": float(np.mean([bool(self.task.is_correct(one, output.text)) for one, output in pairs]))}

    def _adopt(self, dataset: Dataset[Any]) -> None:
        counts = [len(source) for source in dataset.sources]
        self.dataset = dataset
        self.tokenizer = dataset.tokenizer
        self.fingerprint = dataset.fingerprint
        self.size = DataSize(None if ENDLESS_ROWS in counts else sum(counts), dataset.tokens_per_row or None)
        self.heldout = dataset.heldout
        self.task = dataset.task
        self.problems = dataset.problems
        self.trained_on = dataset.trained_on
        self.vision = dataset.vision


class ExampleData(TrainingData):
    """Prompts with their replies, or plain text, as SFT reads them. A step's items are one `Batch`."""

    reads = "examples"

    def load(self) -> None:
        """Tokenises the data, and holds some out."""
        self._adopt(self.context.builder.build())
        self._replies = heldout.ReplyLog(self._prompts_to_show())
        self._fit_sampler()
        self._check_context()

    def stream(self, skip: int) -> Iterator[Batch]:
        """Shuffled anew in each epoch. A batch is cut to one of four lengths, and a run's first is the longest."""
        from diffusiongemma_jax.data.pipeline import batches  # Only reading data needs Grain, and `bench` reads none.

        settings = self.context.settings
        return batches(self.dataset, settings.train.batch_size, settings.seed, skip)

    def stand_in(self) -> Batch:
        """A byte-level model's generated problems have a known size. Anything else may reach the limits."""
        settings = self.context.settings
        builder = self.context.builder
        layout = builder.build().layout if settings.data.task and not settings.init else builder.limits
        vision = self.context.model.vision if self.context.images else None
        rows = [[Example([0], [0])]] * settings.train.batch_size
        return collate(rows, layout._replace(images=self.context.images), vision)

    def evaluate(self, lm: LanguageModel) -> dict[str, float]:
        """The denoising `loss`, also by noise level, and `encoder_loss`. With a task, `accuracy` and speed too."""
        scores = heldout.denoising_losses(lm, self.dataset, self.context.corruption, self.eval_batch_size)
        outputs = []
        if self.task is not None and self.problems:
            outputs = lm.generate([problem.prompt for problem in self.problems], batch_size=self.eval_batch_size)
            speed = summarise(outputs, lm.config.canvas_length)
            scores |= self.accuracy(outputs)
            scores |= {key: speed[key] for key in ("effective_steps", "tokens_per_forward", "loop_rate")}
        self._replies.show(lm, outputs)
        return scores

    def _prompts_to_show(self) -> list[Any]:
        if self.vision:  # Token ids cannot carry images.
            return []
        if self.task is not None and self.problems:
            return [self.tokenizer.prompt(problem.prompt) for problem in self.problems[: heldout.SHOWN_PROMPTS]]
        return [row[0].prompt for row in self.heldout if len(row[0].prompt)]

    def _fit_sampler(self) -> None:
        context = self.context
        given = context.settings.sampler
        if self.tokenizer.plain:
            if given.get("think") is not None:
                raise UsageError("sampler.think does not apply to plain text, which has no template. Leave it out.")
            context.sampler = dataclasses.replace(context.sampler, think=None)
            return
        if "max_new_tokens" not in given:
            longest = self.dataset.layout.canvases * self.dataset.layout.canvas_length
            context.sampler = dataclasses.replace(context.sampler, max_new_tokens=longest)
        if context.settings.data.thought_column and context.sampler.think is None:
            log.warning("The data has thoughts, but scoring will not ask for any. Set sampler.think to True or False.")

    def _check_context(self) -> None:
        layout = self.dataset.layout
        max_context = self.context.model.config.max_context
        reply = max(layout.canvases * layout.canvas_length, self.context.sampler.max_new_tokens)
        if layout.prompt_tokens + reply > max_context:
            raise UsageError(
                f"Prompts of {layout.prompt_tokens} tokens and replies of {reply} pass "
                f"model.max_context={max_context}. Raise it, or lower sampler.max_new_tokens or the lengths under data."
            )


class PromptData(TrainingData):
    """Prompts, each with every column of its record. A step's items are a list of `Prompt`s.

    `reply_tokens` is the length of the longest reply to train on. By default it is `sampler.max_new_tokens`.
    """

    reads = "prompts"

    def __init__(self, context: Context, reply_tokens: int | None = None) -> None:
        super().__init__(context)
        with_thinking(self.tokenizer, context.sampler.think)  # Refuses a switch that the template lacks.
        self.reply_tokens = reply_tokens or context.sampler.max_new_tokens
        max_context = context.model.config.max_context
        longest_reply = max(self.reply_tokens, context.sampler.max_new_tokens)
        if longest_reply >= max_context:
            raise UsageError(
                f"Replies of {longest_reply} tokens leave no room for a prompt in model.max_context={max_context}. "
                "Lower sampler.max_new_tokens."
            )
        self.prompt_limit = min(context.builder.limits.prompt_tokens, max_context - longest_reply)
        self._longest_prompt = self.prompt_limit
        self._most_images = context.images
        self._has_cut = False

    def load(self) -> None:
        """Tokenises the prompts, and holds some out."""
        self._adopt(self.context.builder.for_prompts(self.prompt_limit).build())
        self._longest_prompt = self.dataset.layout.prompt_tokens
        self._most_images = self.dataset.layout.images
        # Token ids cannot carry images.
        self._replies = heldout.ReplyLog([] if self.vision else [prompt.tokens for prompt in self.heldout])

    def stream(self, skip: int) -> Iterator[list[Prompt]]:
        """Shuffled anew in each epoch. Every process gets all of a step's prompts."""
        from diffusiongemma_jax.data.pipeline import prompt_batches  # Only reading data needs Grain.

        settings = self.context.settings
        return prompt_batches(self.dataset, settings.train.batch_size, settings.seed, skip)

    def stand_in(self) -> list[Prompt]:
        """Prompts of the greatest length, whose records have `"0"` in every column."""
        prompt = _StandIn("a stand-in", np.zeros(self.prompt_limit, np.int32), '["0", {}]')
        return [prompt] * self.context.settings.train.batch_size

    def evaluate(self, lm: LanguageModel) -> dict[str, float]:
        """Speed and length, from one reply to each held-out prompt. With a task, `accuracy` too."""
        outputs = self.heldout_replies(lm)
        return summarise(outputs, lm.config.canvas_length) | self.accuracy(outputs)

    def heldout_replies(self, lm: LanguageModel) -> list[Output]:
        """One reply to each held-out prompt, from the run's sampler. A few are logged."""
        prompts: list[Any] = [Encoded(prompt.tokens.tolist(), tuple(prompt.images)) for prompt in self.heldout]
        outputs = lm.generate(prompts, batch_size=self.eval_batch_size)
        self._replies.show(lm, outputs)
        return outputs

    def collate(self, prompts: Sequence[Prompt], *replies: Sequence[Any], step: TrainStep | None = None) -> list[Batch]:
        """A `Batch` for each list of `replies`, all of one shape. Each list has a reply to each prompt.

        A reply is text, which gets its stop token, or token ids, which are used as given. One that is too long is cut.
        With a `step` after the first, short batches get a smaller shape. Without one, the shape is the largest.
        """
        layout = self.layout_for(prompts, step)
        most = layout.canvases * layout.canvas_length
        lists = [[[self._example(*pair, most)] for pair in zip(prompts, each, strict=True)] for each in replies]
        if step and step.number > 1:
            layout = layout.fitted_to([row for rows in lists for row in rows])
        return [collate(rows, layout, self.context.model.vision if layout.images else None) for rows in lists]

    def layout_for(self, prompts: Sequence[Prompt], step: TrainStep | None) -> Layout:
        """Room for `prompts` and their longest replies. Prompts are padded to a power of two, or to the data's longest.

        The first step takes the largest shape, so a run that does not fit in memory fails at once.
        """
        needed = max(len(prompt.tokens) for prompt in prompts)
        if step is None or step.number == 1:
            needed = max(needed, self._longest_prompt)
        most = self._longest_prompt if needed <= self._longest_prompt else self.prompt_limit
        length = self.context.model.config.canvas_length
        canvases = -(-self.reply_tokens // length)
        return Layout(min(bucket(needed), most), canvases, length, self.tokenizer.stop_tokens[0], self._most_images)

    def _example(self, prompt: Prompt, reply: Any, most_tokens: int) -> Example:
        if isinstance(reply, str):
            reply = tokenise(self.tokenizer, Problem(prompt.text, reply)).reply
        if len(reply) > most_tokens and not self._has_cut:
            log.warning(f"{prompt.place}: replies are being cut to {most_tokens} tokens. Raise sampler.max_new_tokens.")
            self._has_cut = True
        return Example(prompt.tokens, reply[:most_tokens], prompt.images)


class _StandIn(Prompt):
    @property
    def record(self) -> dict[str, Any]:
        return collections.defaultdict(lambda: "0")


def example_batches(lm: LanguageModel, data: Mapping[str, Any], batch_size: int, seed: int = 0) -> Iterator[Batch]:
    """Endless shuffled batches of examples, tokenised for `lm`, for a training loop of your own.

    `data` has the keys of a config's `data`, as in `{"path": "pairs.jsonl"}` or `{"task": "sudoku4"}`. The examples
    that `train` would hold out are left out.
    """
    from diffusiongemma_jax.data.pipeline import batches  # Only reading data needs Grain.

    if lm.tokenizer is None:
        raise UsageError("This model has no tokenizer, and training on text needs one.")
    settings = parse(DataSettings, data, "data.")
    tokenizer = lm.tokenizer.for_training().with_special_tokens(settings.special_tokens)
    builder = DatasetBuilder(settings, tokenizer, lm.config, TrainSettings().eval_examples, seed)
    return batches(builder.build(), check("batch_size", batch_size, int, at_least=1), seed)
