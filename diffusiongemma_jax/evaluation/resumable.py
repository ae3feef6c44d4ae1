"""Generation that keeps each reply as it finishes, so that the same command goes on from where it was stopped."""

import contextlib
import dataclasses
import datetime
import hashlib
import json
import logging
import os
import re
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from diffusiongemma_jax.checkpoints.journal import Journal, append
from diffusiongemma_jax.checkpoints.stored import Source
from diffusiongemma_jax.core import registry
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.files import cache_folder, json_lines, user_path, write_atomically
from diffusiongemma_jax.core.identity import package_fingerprint
from diffusiongemma_jax.core.progress import Progress
from diffusiongemma_jax.data.images import by_content
from diffusiongemma_jax.lm import LanguageModel, prepare
from diffusiongemma_jax.parallel import processes
from diffusiongemma_jax.sampling.model_info import ModelInfo
from diffusiongemma_jax.sampling.options import components_of
from diffusiongemma_jax.sampling.outputs import Output, Timing

Line = Callable[[int, Output], dict[str, Any]]  # what a file of replies holds for the prompt with this index

_TOKENS = re.compile(rb'"tokens": (\[[\d, ]*\])')
_ANY_DATE = "2000-01-01"

log = logging.getLogger(__name__)


def replies_identity(
    source: Source, prompts: Sequence[Any], options: Mapping[str, Any], precision: Sequence[Any]
) -> dict[str, str]:
    """A hash of each thing that the replies depend on. Only rounding depends on the batch size and the mesh."""
    own = {name: options.get(name) for name in ("seed", "fixed", "gap", "regex", "stop_strings")}
    own["json_schema"] = json.dumps(options.get("json_schema"))  # The order of its keys is the reply's.
    settings, _ = ModelInfo.of(source).choose_sampler(options)
    # The journal has the day on which it began, so that a template's date is no obstacle to resuming on the next.
    undated = dataclasses.replace(source, tokenizer=source.tokenizer and source.tokenizer.on_date(_ANY_DATE))
    parts = {
        "the model": [undated.identity(), source.data.date, precision],
        "the prompts": [by_content(prompt) for prompt in prompts],
        "the sampler": [dataclasses.asdict(settings), own, registry.source_fingerprints(components_of(settings))],
        "the version of diffusiongemma-jax": package_fingerprint(),
    }
    return {name: _digest(value) for name, value in parts.items()}


def new_file(name: str, may_exist: bool = False) -> Path:
    path = user_path(name)
    if path.exists() and not may_exist:
        raise UsageError(f"{name} exists. Choose another file, as nothing is overwritten.")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise UsageError(f"Cannot write {name}: {path.parent} is not a folder that may be written to.")
    return path


class SavedReplies:
    """The replies to one list of prompts. Its journal is deleted when the `with` block ends without an error.

    The journal lies beside `file`, or without one in the user's cache folder. Only the first process writes.
    """

    def __init__(self, identity: Mapping[str, str] | None, file: str, line: Line) -> None:
        """Without an `identity`, nothing is kept."""
        self._line = line
        self._journal: Journal | None = None
        self._file: Path | None = None
        self._date, self._entries = processes.on_first(lambda: self._open(identity, file))
        self.outputs = {entry["index"]: Output(**entry["output"]) for entry in self._entries}

    def __enter__(self) -> "SavedReplies":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        if self._journal is None:
            return
        if error_type and self._entries:
            log.info(f"{len(self._entries):,} finished replies are kept. The same command resumes from there.")
        elif error_type and self._file:
            self._file.unlink(missing_ok=True)  # It is empty.
        self._journal.close(delete=not (error_type and self._entries))

    def generate(
        self, source: Source, lm: LanguageModel, prompts: Sequence[Any], options: Mapping[str, Any], ahead: int = 0
    ) -> Generator[Output, None, None]:
        """Every reply, in order, as soon as those before it are finished.

        Prompts are batched by their length, but with `ahead` only among that many at a time.
        """
        options = dict(options)
        batch_size = options.pop("batch_size")
        dated = lm.tokenizer and lm.tokenizer.on_date(source.data.date or self._date)
        generator, encoded = prepare(dataclasses.replace(lm, tokenizer=dated), prompts, options.pop("seed"), options)
        missing = [index for index in range(len(prompts)) if index not in self.outputs]
        size = ahead or len(prompts)
        groups = [missing[first : first + size] for first in range(0, len(missing), size)]
        setup = f"{batch_size} {lm.model.backend}"
        timing = Timing()
        finished = generator.as_finished(encoded, batch_size, timing, groups)
        with contextlib.closing(Progress("replies", len(self.outputs), len(prompts), processes.is_first())) as progress:
            for wanted in range(len(prompts)):
                while wanted not in self.outputs:
                    before = dataclasses.astuple(timing)
                    index, output = next(finished)
                    spent = [now - then for now, then in zip(dataclasses.astuple(timing), before, strict=True)]
                    self._add(index, output, {"timing": spent, "setup": setup})
                    progress.advance(len(self.outputs), f"{len(self.outputs):,} of {len(prompts):,} replies")
                yield self.outputs[wanted]

    def timing(self) -> Timing:
        """Of all the launches. If the batch size or the devices changed, the last ones' pace stands for all."""
        paced = [entry for entry in self._entries if entry["setup"] == self._entries[-1]["setup"]]
        timing = Timing(*map(sum, zip(*(entry["timing"] for entry in paced), strict=True)))
        tokens, paced_tokens = (sum(len(one["output"]["tokens"]) for one in some) for some in (self._entries, paced))
        return dataclasses.replace(timing, decode_seconds=timing.decode_seconds * tokens / paced_tokens)

    def finish(self, lines: Iterable[Mapping[str, Any]]) -> None:
        """Replaces the file's lines, which are in the order of finishing and not yet judged."""
        if self._file:
            write_atomically(self._file, json_lines(lines))

    def _add(self, index: int, output: Output, measured: dict[str, Any]) -> None:
        self.outputs[index] = output
        self._entries.append({"index": index, "output": dataclasses.asdict(output), **measured})
        if self._journal:
            self._journal.add(self._entries[-1])
        if self._file:
            append(self._file, json_lines([self._line(index, output)]))

    def _open(self, identity: Mapping[str, str] | None, file: str) -> tuple[str, list[dict[str, Any]]]:
        """The day on which the work began, and its entries so far."""
        today = datetime.date.today().isoformat()
        self._journal = None if identity is None else _journal_beside(file) if file else _journal_in_cache(identity)
        if identity is None or self._journal is None:
            return today, []
        header, entries = self._journal.read()
        if entries and header["identity"] != identity:
            self._journal.close(delete=False)
            changed = " and ".join(name for name in identity if identity[name] != header["identity"].get(name))
            raise UsageError(
                f"{file} holds {len(entries):,} replies of an unfinished command that differs in {changed}. "
                "Undo the change to resume it, or choose another file, as nothing is overwritten."
            )
        # A damaged line break joins two lines.
        if file and _lines_unknown(user_path(file), entries) > 2 * self._journal.damaged:
            self._journal.close(delete=False)
            new_file(file)  # Whatever it holds, the journal cannot give it back.
        if entries:
            log.info(f"Resuming after {len(entries):,} finished replies.")
        date = header["date"] if entries else today
        self._journal.begin({"identity": identity, "date": date}, entries)
        self._file = user_path(file) if file else None
        self.finish(self._line(entry["index"], Output(**entry["output"])) for entry in entries)
        return date, entries


def _lines_unknown(file: Path, entries: Sequence[Mapping[str, Any]]) -> int:
    """The lines of `file` that hold no reply of `entries`, but for a last one that a crash cut short."""
    known = {json.dumps(entry["output"]["tokens"]).encode() for entry in entries}
    *whole, rest = (file.read_bytes() if file.is_file() else b"").split(b"\n")
    found = (_TOKENS.search(line) for line in whole)
    return sum(match is None or match[1] not in known for match in found) + (rest[:1] not in (b"", b"{"))


def _journal_beside(file: str) -> Journal:
    path = user_path(file + ".unfinished")
    new_file(file, may_exist=path.exists())
    try:
        return Journal(path)
    except TimeoutError as error:
        raise UsageError(f"Another process is writing {file}. Stop it, or choose another file.") from error


def _journal_in_cache(identity: Mapping[str, str]) -> Journal | None:
    try:
        folder = cache_folder("replies")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return Journal(folder / _digest(identity))
    except TimeoutError:
        return None  # The same command is running, and keeps the same replies.
    except OSError as error:
        log.warning(f"The cache folder cannot be written to ({error.strerror}). To be able to resume, give --replies.")
        return None


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
