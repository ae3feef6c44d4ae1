"""A benchmark of open text: its likelihood, and how a judge finds the model's own continuations."""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from diffusiongemma_jax.checkpoints.sources import open_source
from diffusiongemma_jax.checkpoints.stored import Source
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.schema import bounded, parse
from diffusiongemma_jax.core.settings import EvalSettings
from diffusiongemma_jax.data.batches import Example
from diffusiongemma_jax.data.encoding import document_hash
from diffusiongemma_jax.data.notes import Notes
from diffusiongemma_jax.data.reader import Reader
from diffusiongemma_jax.data.records import Document
from diffusiongemma_jax.data.trained_on import trained_on
from diffusiongemma_jax.evaluation import scores
from diffusiongemma_jax.evaluation.intervals import mean_interval, ratio_interval
from diffusiongemma_jax.evaluation.likelihood import likelihoods
from diffusiongemma_jax.evaluation.problems import Evaluation
from diffusiongemma_jax.lm import LanguageModel, from_source
from diffusiongemma_jax.sampling.model_info import ModelInfo
from diffusiongemma_jax.sampling.outputs import Output, Timing
from diffusiongemma_jax.text.byte_tokenizer import ByteTokenizer
from diffusiongemma_jax.text.tokenizers import Tokenizer

MAX_CHARACTERS = 64 << 20


@dataclasses.dataclass(frozen=True)
class TextArguments:
    """The lengths' defaults are those of training on a corpus, at the default canvas."""

    context_tokens: int = bounded(64, at_least=1)
    window_tokens: int = bounded(128, at_least=1)
    draws: int = bounded(16, at_least=1)  # noise levels for each canvas
    continuations: int = bounded(32, at_least=1)  # windows that the model also writes itself


class Window(NamedTuple):
    example: Example
    context: str  # its prompt, as text
    text: str
    size: float  # in bytes


@dataclasses.dataclass(frozen=True, eq=False)
class TextBenchmark:
    windows: Sequence[Window]
    arguments: TextArguments
    denoises: bool
    judge: Source | None
    dtype: str
    trained_on: int | None  # the windows from documents that the model's run was trained on, if that is known

    @property
    def prompts(self) -> list[Any]:
        return [window.example.prompt for window in self._continued]

    requests = prompts  # Each is continued once.

    @property
    def sampler_defaults(self) -> dict[str, Any]:
        return {"max_new_tokens": self.arguments.window_tokens}

    def identity(self) -> Any:
        judge = self.judge and self.judge.identity()
        examples = [window.example[:2] for window in self.windows]
        return [dataclasses.asdict(self.arguments), judge, examples, self.trained_on]

    def line(self, index: int, output: Output) -> dict[str, Any]:
        window = self._continued[index]
        problem = {"problem": index, "sample": 0, "prompt": window.context, "answer": window.text}
        return problem | dataclasses.asdict(output)

    def run(self, lm: LanguageModel, **options: Any) -> Evaluation:
        return self.score(lm, *lm.generate_timed(self.requests, **options), **options)

    def score(self, lm: LanguageModel, outputs: Sequence[Output], timing: Timing, **options: Any) -> Evaluation:
        """A sampler that gives AR mode's replies has AR mode's exact likelihood. Any other has the ELBO."""
        batch_size = options.get("batch_size", EvalSettings.batch_size)
        _, sampler = lm._info.choose_sampler(options)
        draws = self.arguments.draws if self.denoises and not sampler.matches_ar else 0
        examples = [window.example for window in self.windows]
        sizes = np.array([window.size for window in self.windows])
        nats = likelihoods(lm, examples, draws, options.get("seed", 0), batch_size)
        bits = {"ar_bits_per_byte": nats.exact / math.log(2)}
        bits["bits_per_byte"] = (nats.bound if draws else nats.exact) / math.log(2)
        found: dict[str, Any] = {"n": len(examples), "accuracy": None, "accuracy_ci95": None}
        found |= {} if self.trained_on is None else {"trained_on": self.trained_on}
        for name, values in bits.items():
            found |= {name: float(values.sum() / sizes.sum()), f"{name}_ci95": ratio_interval(values, sizes)}
        for kind, texts in (("sample", outputs), ("reference", self._continued)):
            found |= self._judged(kind, lm, [one.text for one in texts], batch_size)
        replies = [self.line(index, output) for index, output in enumerate(outputs)]
        each = found["bits_per_byte"] + (bits["bits_per_byte"] - found["bits_per_byte"] * sizes) / sizes.mean()
        found |= scores.speed(outputs, timing, lm.config.canvas_length)
        return Evaluation(found, replies, "bits_per_byte", each.tolist())

    @functools.cached_property
    def _continued(self) -> Sequence[Window]:
        count = min(self.arguments.continuations, len(self.windows))
        return [self.windows[number * len(self.windows) // count] for number in range(count)]

    @functools.cached_property
    def _judge(self) -> LanguageModel | None:
        return from_source(self.judge, self.dtype, None) if self.judge else None

    def _judged(self, kind: str, lm: LanguageModel, texts: Sequence[str], batch_size: int) -> dict[str, Any]:
        """Generative perplexity. Repetition earns a low one, so the entropy always stands beside it."""
        tokenizer = (self._judge or lm).tokenizer
        assert tokenizer is not None
        replies = tokenizer.documents(texts)
        entropies = [unigram_entropy(reply.tolist()) for reply in replies]
        found = {f"{kind}_entropy": float(np.mean(entropies)), f"{kind}_entropy_ci95": mean_interval(entropies)}
        plain = tokenizer.for_plain_text(True)
        pairs = zip(self._continued, replies, strict=True)
        examples = [Example(plain.prompt(one.context) or plain.stop_tokens[:1], two) for one, two in pairs if len(two)]
        if self._judge is None or not examples:
            return found
        nats = likelihoods(self._judge, examples, 0, 0, batch_size).exact
        counts = [len(one.reply) for one in examples]
        interval = ratio_interval(nats, counts)
        return found | {
            f"{kind}_perplexity": math.exp(nats.sum() / sum(counts)),
            f"{kind}_perplexity_ci95": interval and np.exp(interval).tolist(),
        }


def unigram_entropy(tokens: Sequence[int]) -> float:
    return sum(count / len(tokens) * math.log(len(tokens) / count) for count in Counter(tokens).values())


def read_text(settings: EvalSettings) -> tuple[TextArguments, Source | None, list[str]]:
    """The arguments, the judge and the documents: all that does not depend on the model."""
    columns = (f"{kind}_column" for kind in ("difficulty", "prompt", "response", "image", "context"))
    for name in ("verifier", "verifier_threshold", "samples", "split", *columns):
        if getattr(settings, name) != getattr(EvalSettings, name):
            raise UsageError(f"--{name} does not apply to the task text. Leave it out.")
    if not settings.data:
        raise UsageError("The task text needs documents. Give them with --data=FILE.")
    arguments = parse(TextArguments, settings.task_args, "task_args.")
    judge = open_source(settings.judge) if settings.judge else None
    return arguments, judge, list(_documents(settings.data, settings.encoding))


def open_text(settings: EvalSettings, model: ModelInfo) -> TextBenchmark:
    arguments, judge, documents = read_text(settings)
    if model.tokenizer is None or (judge and judge.tokenizer is None):
        raise UsageError("The task text needs a tokenizer, in the model and in any judge.")
    tokenizer = model.tokenizer.for_plain_text(True)
    windows: list[Window] = []
    hashes: list[int] = []  # of each window's document
    for text in documents:
        if len(windows) < (settings.limit or math.inf):
            windows += _windows(text, tokenizer, arguments)
            hashes += [document_hash(text)] * (len(windows) - len(hashes))
    if not windows:
        raise UsageError(f"{settings.data} holds no text.")
    known = trained_on(model.source)
    count = int(known.has(hashes[: settings.limit]).sum()) if known else None
    denoises = model.source is None or model.source.denoises
    return TextBenchmark(windows[: settings.limit], arguments, denoises, judge, settings.dtype, count)


def _documents(path: str, encoding: str) -> Iterator[str]:
    notes = Notes()
    room = MAX_CHARACTERS
    for item in Reader("text", encoding=encoding).read(path, notes):
        if not isinstance(item, Document):
            raise UsageError(f"{item.place} is a prompt with a response. The task text takes plain text, or `text`.")
        chunks = []
        for chunk in item.chunks:
            chunks.append(chunk)
            room -= len(chunk)
            if room < 0:
                raise UsageError(f"{path} has more than the {MAX_CHARACTERS:,} characters that can be scored at once.")
        yield "".join(chunks)
    notes.report(path)


def _windows(text: str, tokenizer: Tokenizer, arguments: TextArguments) -> list[Window]:
    """Each token is scored once. With no BOS, a document's first token is only context."""
    opening = tokenizer.prompt("")
    tokens = tokenizer.document(text).tolist()
    room = max(1, arguments.context_tokens - len(opening))
    windows = []
    for start in range(0 if opening else 1, len(tokens), arguments.window_tokens):
        before = tokens[max(0, start - room) : start]
        reply = tokens[start : start + arguments.window_tokens]
        spelt = tokenizer.spell(reply)
        size = len(reply) if isinstance(tokenizer, ByteTokenizer) else len(spelt.encode())
        windows.append(Window(Example(opening + before, reply), tokenizer.spell(before), spelt, size))
    # A window may cut a character or lose a leading space, so the sizes are scaled to the document's own.
    scored = len(text.encode()) - (0 if opening else len(tokenizer.spell(tokens[:1]).encode()))
    scale = scored / max(1, sum(window.size for window in windows))
    return [window._replace(size=window.size * scale) for window in windows]
