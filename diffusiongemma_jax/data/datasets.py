"""Training and held-out rows from a task's generator, or from any mix of records and corpora."""

import dataclasses
import functools
import hashlib
import itertools
import json
import logging
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple

from diffusiongemma_jax.core import registry
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.files import cache_folder, user_path
from diffusiongemma_jax.core.settings import DataSettings, SourceSettings
from diffusiongemma_jax.data.batches import Layout
from diffusiongemma_jax.data.corpus import Corpus
from diffusiongemma_jax.data.encoding import Encoder
from diffusiongemma_jax.data.notes import Notes
from diffusiongemma_jax.data.rows import Item, Rows, SourceRows, fitting, generated_rows, record_rows
from diffusiongemma_jax.data.sources import TEXT_KEYS, DataSources
from diffusiongemma_jax.data.token_cache import TokenFile, TokenStore, digest, token_file
from diffusiongemma_jax.data.trained_on import Generated, TrainedOn
from diffusiongemma_jax.model import ModelConfig, VisionConfig
from diffusiongemma_jax.tasks import Problem, Task
from diffusiongemma_jax.text.tokenizers import Tokenizer

_AUTOMATIC_PROMPT_TOKENS = 1024
_AUTOMATIC_REPLY_TOKENS = 2048
_MANY_FILES = 2000

log = logging.getLogger(__name__)


class Dataset(NamedTuple, Generic[Item]):
    """A run's data. Each row is a list of `Example`s, or else a `Prompt`."""

    sources: Sequence[Rows[Item]]
    weights: Sequence[float]  # each source's share of the rows
    tokens_per_row: float  # supervised ones, on average
    heldout: list[Item]
    layout: Layout  # Of prompts alone, a generator may make a longer one.
    tokenizer: Tokenizer
    fingerprint: str  # of the content, so that the files may move
    task: Task | None
    problems: Sequence[Problem]  # the held-out ones, for `task` to score
    trained_on: TrainedOn
    vision: VisionConfig | None = None  # if some rows have images


@dataclasses.dataclass(frozen=True)
class DatasetBuilder:
    """Reads, tokenises and splits the data that the keys under `data` name."""

    settings: DataSettings
    tokenizer: Tokenizer
    model: ModelConfig
    heldout_count: int
    seed: int
    vision: Callable[[], VisionConfig] = VisionConfig  # called only for an image
    inherited: Callable[[], TrainedOn] = TrainedOn  # what `init` was trained on
    prompt_limit: int | None = None  # set by `for_prompts`

    def build(self) -> Dataset[Any]:
        """The rows of the files, or of the task's generator if there are no files."""
        return self._from_files() if self.sources else self._generated()

    def for_prompts(self, most_tokens: int) -> "DatasetBuilder":
        """A builder of prompts alone, each of up to `most_tokens` tokens. It holds out the same questions."""
        self.data.refuse_idle("to a run that reads only prompts", "max_canvases", "text_column", *TEXT_KEYS)
        return dataclasses.replace(self, prompt_limit=most_tokens)

    @property
    def prompts_only(self) -> bool:
        """Whether `for_prompts` made this builder."""
        return self.prompt_limit is not None

    @functools.cached_property
    def data(self) -> DataSources:
        """The sources, their readers and their split."""
        return DataSources(self.settings, self.heldout_count, "prompts" if self.prompts_only else "pairs")

    @property
    def sources(self) -> Sequence[SourceSettings]:
        """Empty if the task generates the problems."""
        return self.data.sources

    @property
    def task(self) -> Task | None:
        """The one that `data.task` names."""
        return self.data.task

    @property
    def limits(self) -> Layout:
        """The longest prompt and reply. A setting of 0 takes what is usual, or half the context if that is less."""
        half = self.model.max_context // 2
        length = self.model.canvas_length
        canvases = self.settings.max_canvases or max(1, min(_AUTOMATIC_REPLY_TOKENS, half) // length)
        usual = self.settings.max_prompt_tokens or min(_AUTOMATIC_PROMPT_TOKENS, half)
        prompt_tokens = usual if self.prompt_limit is None else self.prompt_limit
        return Layout(prompt_tokens, canvases, length, self.tokenizer.stop_tokens[0])

    @functools.cached_property
    def cache(self) -> Path:
        """The folder of the token cache, which is made if need be."""
        try:
            folder = user_path(self.settings.cache) if self.settings.cache else cache_folder("tokens")
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise UsageError(
                f"Cannot keep token files in {error.filename or 'the cache folder'}: {error.strerror}. "
                "Choose a folder with --config.data.cache=DIR."
            ) from error
        return folder

    def encoder(self, source: SourceSettings) -> Encoder:
        """What tokenises one source."""
        return Encoder(self.tokenizer, self.data.reader(source), self.data.split, self.model.vocab_size, self.vision)

    def _generated(self) -> Dataset[Any]:
        excluded = self.data.excluded()
        rows = generated_rows(self.data.generator(), self.encoder(SourceSettings("")), self.limits, excluded, self.seed)
        trained_on = self.inherited().plus(generator=Generated.of(self.settings, excluded))
        return self._mix([rows], [1.0], digest(sorted(excluded)), trained_on, is_plain_text=False)

    def _from_files(self) -> Dataset[Any]:
        stores = [self._tokenise(source) for source in self.sources]
        records = [store for store in stores if not store.files[0].holds_documents]
        if not records:
            self.data.refuse_idle("to plain text", "task", "max_prompt_tokens", "max_canvases")
        elif len(records) == len(stores):
            self.data.refuse_idle("to records", *TEXT_KEYS)
        inherited = self.inherited()
        sides = self.data.split.sides(
            lambda: (entries for store in records for _, entries in fitting(store, self.limits)), inherited.hashes
        )

        def rows_of(source: SourceSettings, store: TokenStore) -> SourceRows:
            if store in records:
                return record_rows(source.path, store, self.limits, sides, self.cache, self.prompts_only)
            data = self.settings
            limits = self.limits._replace(prompt_tokens=data.text_prompt_tokens, canvases=data.text_canvases)
            corpus = Corpus(store, limits, self.tokenizer.for_plain_text(True).prompt(""), self.seed, self.cache)
            most_heldout = -(-self.heldout_count // len(stores))
            return corpus.split(source.path, data.heldout_fraction, most_heldout, inherited.hashes)

        sources = list(map(rows_of, self.sources, stores))
        trained_on = inherited.plus(hashes for source in sources for hashes in source.hashes)
        return self._mix(sources, self.data.weights, self._fingerprint(stores), trained_on, is_plain_text=not records)

    def _tokenise(self, source: SourceSettings) -> TokenStore:
        data = self.settings
        encoder = self.encoder(source)
        reader = encoder.reader
        task = [data.task, data.task_args, registry.source_fingerprint("task", data.task)] if data.task else None
        template = [self.tokenizer.cache_key(), self.prompts_only and self.tokenizer.plain]
        is_version_1 = encoder.split.is_version_1
        rules = json.dumps([template, reader.job, repr(reader.columns), reader.encoding, is_version_1, task])
        files: list[TokenFile] = []
        notes = Notes()
        cached = functools.partial(token_file, encoder=encoder, rules=rules, cache=self.cache, task=data.task)
        for file in reader.each_file(source.path, lambda name: [cached(name)], notes):
            files.append(file)
            notes.update(file.notes)
            if file.holds_documents != files[0].holds_documents:
                text, records = (one.file for one in sorted((files[0], file), key=lambda one: not one.holds_documents))
                raise UsageError(
                    f"{text} holds plain text, and {records} prompts and responses. "
                    "Choose one kind with a glob, or mix them with data.sources."
                )
            if file.highest_token >= self.model.vocab_size:
                raise UsageError(f"{file.file} has the token {file.highest_token}, which the model's vocabulary lacks.")
            if len(files) == _MANY_FILES and all(one.entries == 1 for one in files):
                log.warning(f"{source.path}: a file for each document is slow to tokenise. Join them as JSONL.")
        notes.report(source.path)
        return TokenStore(files)

    def _fingerprint(self, stores: list[TokenStore]) -> str:
        """Of prompts alone, it covers those that fit, with every column, since a reward may read any."""
        if not self.prompts_only:
            return digest([[[file.fingerprint for file in store.files] for store in stores], self.data.weights])
        content = hashlib.sha256()
        counts = [0] * len(stores)
        for index, store in enumerate(stores):
            for number in itertools.chain.from_iterable(numbers for numbers, _ in fitting(store, self.limits)):
                content.update(store.record(number, 0).for_fingerprint.encode(errors="surrogatepass"))
                counts[index] += 1
        return digest([content.hexdigest(), counts, self.data.weights])

    def _mix(
        self, sources: list[SourceRows], weights: list[float], fingerprint: str, known: TrainedOn, is_plain_text: bool
    ) -> Dataset[Any]:
        layout = Layout(*map(max, zip(*(source.layout for source in sources), strict=True)))
        heldout = [one for source in sources for one in source.heldout]
        if self.prompts_only:  # A question that is in several sources is asked once.
            heldout = list({one.key: one for one in heldout}.values())
        return Dataset(
            sources=[source.train for source in sources],
            weights=weights,
            tokens_per_row=sum(weight * one.tokens_per_row for weight, one in zip(weights, sources, strict=True)),
            heldout=[one.row for one in heldout],
            layout=layout,
            tokenizer=self.tokenizer if self.prompts_only else self.tokenizer.for_plain_text(is_plain_text),
            fingerprint=fingerprint,
            task=self.task,
            problems=[one.problem for one in heldout if one.problem],
            trained_on=known,
            vision=self.vision() if layout.images else None,
        )
