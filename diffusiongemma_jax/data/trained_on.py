"""What a run and the runs before it were trained on, so that a score can say how much of its test is not new."""

import dataclasses
import io
import json
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from diffusiongemma_jax.checkpoints.record import read_record
from diffusiongemma_jax.checkpoints.stored import Source
from diffusiongemma_jax.checkpoints.version_1 import has_rollouts
from diffusiongemma_jax.core import registry
from diffusiongemma_jax.core.errors import UsageError, brief
from diffusiongemma_jax.core.files import run_path, write_atomically
from diffusiongemma_jax.core.settings import DataSettings, Settings
from diffusiongemma_jax.data.notes import Notes
from diffusiongemma_jax.data.records import Record
from diffusiongemma_jax.data.sources import DataSources
from diffusiongemma_jax.data.split import NO_HASHES, is_among, matching_hashes, question_hash
from diffusiongemma_jax.tasks.task import Problem, canonical_prompt, split_of

FILE = "trained_on.npz"


class Generated(NamedTuple):
    """A task whose generator made the problems."""

    task: str
    task_args: dict[str, Any]
    excluded: list[int]  # the hashes of the questions in `data.exclude`

    @classmethod
    def of(cls, data: DataSettings, excluded: Iterable[str]) -> "Generated":
        return cls(data.task, data.task_args, sorted(map(question_hash, excluded)))

    def could_make(self, problems: Sequence[Problem]) -> np.ndarray:
        """A generator is endless, so this counts all that it may have made."""
        if self.task not in registry.names("task"):  # A user's own, whose plugin was not given.
            return np.zeros(len(problems), bool)
        task = registry.build("task", self.task, self.task_args, "data.task_args")
        can_generate = getattr(task, "can_generate", lambda problem: True)
        excluded = set(self.excluded)

        def could(problem: Problem) -> bool:
            try:
                problem = task.read(problem)
            except ValueError:
                return False
            prompt = canonical_prompt(task, problem)
            is_training = split_of(prompt) == "train" and question_hash(prompt) not in excluded
            return is_training and bool(can_generate(problem))

        return np.array([isinstance(problem.prompt, str) and could(problem) for problem in problems], bool)


@dataclass(frozen=True, eq=False)
class TrainedOn:
    """The questions and documents of a run's training data, as hashes, and the generators that it drew from."""

    hashes: np.ndarray = dataclasses.field(default_factory=lambda: NO_HASHES)  # of questions and documents, in order
    generators: tuple[Generated, ...] = ()

    def plus(self, hashes: Iterable[np.ndarray] = (), generator: Generated | None = None) -> "TrainedOn":
        """With a later run's data too."""
        generators = (*self.generators, generator) if generator else self.generators
        return TrainedOn(np.unique(np.concatenate([self.hashes, *hashes])), generators)

    def has(self, hashes: Sequence[int]) -> np.ndarray:
        """Whether each of `hashes` was trained on."""
        return is_among(np.array(hashes, np.uint64), self.hashes)

    def count(self, as_asked: Sequence[Any], problems: Sequence[Problem]) -> int:
        """How many of `problems` are not new. `as_asked` has each one's `Record.as_asked`."""
        is_known = self.has([one for prompt in as_asked for one in matching_hashes(prompt)]).reshape(-1, 2).any(1)
        return int(np.any([is_known, *(one.could_make(problems) for one in self.generators)], 0).sum())

    def save(self, run: Path) -> None:
        content = io.BytesIO()
        np.savez(content, hashes=self.hashes, generators=json.dumps(self.generators))
        write_atomically(run / FILE, content.getvalue())


def trained_on(source: Source | None) -> TrainedOn | None:
    """None if it is not known, as for a published checkpoint."""
    if source is None or not source.is_run:
        return None
    path = run_path(source.id) / FILE
    if not path.exists():
        return _from_its_data(read_record(path.parent).settings)
    try:
        with np.load(io.BytesIO(path.read_bytes()), allow_pickle=False) as stored:
            generators = json.loads(str(stored["generators"]))
            return TrainedOn(stored["hashes"], tuple(Generated(*one) for one in generators))
    except (ValueError, KeyError, EOFError, NotImplementedError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path} is damaged ({brief(error)}). Restore it, or delete it.") from error


def _from_its_data(settings: Settings) -> TrainedOn | None:
    """Format version 1 kept no hashes. They are made again if the run's records are still where they were."""
    data = DataSources(settings.data, settings.train.eval_examples, "prompts" if has_rollouts(settings) else "pairs")
    try:
        if not data.sources:
            return TrainedOn().plus(generator=Generated.of(settings.data, data.excluded()))
        hashes = []
        for source in data.sources:
            for item in data.reader(source).read(source.path, Notes()):
                if not isinstance(item, Record):
                    return None  # A corpus may be far too large to read again.
                key, question, _ = data.split.hashes(item)
                hashes.append((key, question))
    except UsageError:
        return None
    keys, questions = np.array(hashes, np.uint64).T
    sides = data.split.sides(lambda: [{"key": keys, "question": questions}])
    return TrainedOn().plus([questions[~sides.is_held_out(keys)]])
