"""From the keys under `data` to a run's sources, their readers and their split. Every objective shares them."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from diffusiongemma_jax.core import registry
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.settings import DataSettings, SourceSettings
from diffusiongemma_jax.data.columns import NO_PASSAGE, Columns
from diffusiongemma_jax.data.reader import Reader
from diffusiongemma_jax.data.split import Split
from diffusiongemma_jax.tasks.task import GeneratedTask, Task, canonical_prompt

TEXT_KEYS = ("text_prompt_tokens", "text_canvases")
_COLUMN_KEYS = tuple(f"{field.name}_column" for field in dataclasses.fields(Columns))


@dataclass(frozen=True)
class DataSources:
    """Needs no tokenizer or model. The job `rl` reads prompts alone."""

    settings: DataSettings
    heldout_count: int
    job: Literal["pairs", "prompts"]

    @functools.cached_property
    def task(self) -> Task | None:
        data = self.settings
        if not data.task:
            self.refuse_idle("without data.task", "task_args")
            return None
        return registry.build("task", data.task, data.task_args, "data.task_args")

    @functools.cached_property
    def sources(self) -> Sequence[SourceSettings]:
        """Empty if the task generates the problems."""
        data = self.settings
        if data.sources:
            self.refuse_idle("beside data.sources, whose entries have their own", "path", *_COLUMN_KEYS)
        if data.sources or data.path:
            self.refuse_idle("to a file of your own", "exclude")
        columns = {key: getattr(data, key) for key in _COLUMN_KEYS}
        return data.sources or ([SourceSettings(data.path, **columns)] if data.path else [])

    @property
    def weights(self) -> list[float]:
        return [source.weight / sum(other.weight for other in self.sources) for source in self.sources]

    @property
    def split(self) -> Split:
        return Split(self.settings.heldout_fraction, self.heldout_count, self.settings.split == "version_1")

    def reader(self, source: SourceSettings) -> Reader:
        """The reader of one source, with its columns and encoding."""
        columns = Columns.of(source)
        if columns.text and len(columns.named) > 1:
            raise UsageError("text_column is for documents, and the other columns for records. Choose.")
        if self.job == "prompts" and (columns.text or columns.thought):
            raise UsageError("text_column and thought_column do not apply to a run that reads only prompts.")
        if self.split.is_version_1 and not columns.context:
            columns = dataclasses.replace(columns, context=NO_PASSAGE)  # as when the run began
        return Reader(self.job, columns, source.encoding or self.settings.encoding, self.task, self.job == "prompts")

    def generator(self) -> GeneratedTask:
        """The task, in a run without files."""
        if not isinstance(self.task, GeneratedTask):
            raise UsageError("There is nothing to train on. Give a file with --config.data.path=FILE.")
        self.refuse_idle("to generated problems", "heldout_fraction", *_COLUMN_KEYS[2:], *TEXT_KEYS)
        if not self.settings.exclude:
            self.refuse_idle("to generated problems without data.exclude", "encoding", *_COLUMN_KEYS[:2])
        return self.task

    def excluded(self) -> set[str]:
        """The prompts that the generator must not train on."""
        data = self.settings
        task = self.generator()
        reader = Reader("eval", Columns.of(data), data.encoding, task)
        records = reader.all_records(data.exclude) if data.exclude else []
        return {canonical_prompt(task, record.problem) for record in records}

    def refuse_idle(self, where: str, *keys: str) -> None:
        """Refuses any of `keys` that is set, as it would have no effect `where`."""
        for key in keys:
            value = getattr(self.settings, key)
            if value and value != getattr(DataSettings(), key):
                raise UsageError(f"data.{key} does not apply {where}. Leave it at its default.")
