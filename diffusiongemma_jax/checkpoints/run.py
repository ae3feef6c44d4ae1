"""A run directory: what it holds, which run it belongs to, and who may write to it. docs/formats.md has the layout."""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from diffusiongemma_jax.checkpoints import locks
from diffusiongemma_jax.checkpoints.hub.origin import Origin
from diffusiongemma_jax.checkpoints.record import RunRecord, holds_a_run, read_record, write_record
from diffusiongemma_jax.core import buckets, checksums
from diffusiongemma_jax.core.checksums import Damage
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.files import write_atomically
from diffusiongemma_jax.core.schema import flatten
from diffusiongemma_jax.parallel import processes
from diffusiongemma_jax.text.hub_tokenizer import HubTokenizer

KEPT_INIT = "init"  # the folder of a run that holds the step that it began from

_PATHS = ("init", "fork", "data.path", "data.encoding", "data.exclude", "data.sources", "data.cache", "base")
_COPIES = ("tokenizer", "origin")
# What may differ on resuming: it leaves the updates alone, or a fingerprint stands for it.
_MAY_CHANGE = (
    *("mesh.", "train.microbatches", "train.remat", "train.steps", "train.tokens", "train.epochs"),
    *("train.log_every", "train.eval_every", "train.checkpoint_every", "train.keep_"),
    *("rollout.slots", "rollout.measure_kl", "rollout.save_every"),
    *("reward.on_error", "reward.timeout", "reward.workers"),
    *_PATHS,
)
_UNFINISHED = ".unfinished"

log = logging.getLogger(__name__)


def stored_work(folder: Path) -> RunRecord | None:
    """The run in `folder`. One that died before its first step, as for want of memory, left nothing to protect."""
    if not holds_a_run(folder):
        return None
    log_file = folder / "metrics.jsonl"
    has_work = any(folder.glob("checkpoints/*")) or (log_file.exists() and buckets.size_of(log_file))
    return read_record(folder) if has_work else None


def check_copy(folder: Path, name: str) -> None:
    """Refuses a run whose `tokenizer` or `origin` is damaged."""
    try:
        checksums.check_folder(folder / name)
    except Damage as error:
        raise UsageError(f"{folder / name} is damaged ({error}). Restore it.") from error


def copy_without_checkpoints(folder: Path, to: Path) -> None:
    """Call it last, since `config.json` makes `to` a run directory."""
    for name in _COPIES:
        for file in checksums.names_in(folder / name):
            buckets.link_or_copy(folder / name / file, to / name / file)
    for name in ("trained_on.npz", "config.json"):
        if (folder / name).exists():
            write_atomically(to / name, (folder / name).read_bytes())


@contextlib.contextmanager
def claim(folder: Path, record: RunRecord) -> Iterator[Callable[[], None]]:
    """Holds `folder` for this run, as `locks.hold` does. Nothing is written to one that holds something else."""
    _check_belongs(folder, record)
    with locks.hold(folder) as check_held:
        _check_belongs(folder, record)  # Another process may have come and gone since the first look.
        yield check_held


def begin(folder: Path, record: RunRecord, step: int, origin: Callable[[], Origin | None]) -> None:
    """Records the settings under which a claimed run goes on from `step`, and at its start copies what it keeps."""
    stored = stored_work(folder)
    if stored and step:
        before = stored.settings.train.steps
        steps = record.settings.train.steps
        if before != steps:
            log.info(f"train.steps grew from {before} to {steps}: warm-up and decay now stretch over {steps} steps.")
        if stored.format_version == 1:
            log.info(f"{folder} moves to format version 2. It keeps the checkpoints that it has, for any run on them.")
    if stored:
        start = record.start
        if stored.start and start and start.id == str(buckets.absolute(folder / KEPT_INIT)):
            start = dataclasses.replace(start, id=stored.start.id)  # where the run's own copy came from
        record = dataclasses.replace(record, id=stored.id, start=start)
    else:
        _remove_kept_init(folder)  # Any that is there is of another attempt.
    write_record(folder, record)
    (folder / _UNFINISHED).touch()
    if not step or _is_damaged(folder):
        _write_copies(folder, record, origin)


def _is_damaged(folder: Path) -> bool:
    try:
        for name in _COPIES:
            check_copy(folder, name)
    except UsageError as error:
        log.warning(f"{folder / name} is damaged ({error.__cause__}), and is copied again from init.")
        return True
    return False


def _write_copies(folder: Path, record: RunRecord, origin: Callable[[], Origin | None]) -> None:
    found = origin() if record.base is None else None  # It may be refused, and then nothing has been deleted.
    for name in _COPIES:
        buckets.remove_tree(folder / name)
    if isinstance(record.tokenizer, HubTokenizer):
        with buckets.staged(folder / "tokenizer") as place:
            record.tokenizer.save(place)
            checksums.seal(place)
    if found:
        with buckets.staged(folder / "origin") as place:
            found.copy(place)
            checksums.seal(place)


def keep_init(folder: Path, copy_to: Callable[[Path], None]) -> None:
    """Gives a run the step that it began from, which the run that saved it may delete at any time."""
    if not holds_a_run(folder / KEPT_INIT):
        _remove_kept_init(folder)
        copy_to(folder / KEPT_INIT)


def _remove_kept_init(folder: Path) -> None:
    (folder / KEPT_INIT / "config.json").unlink(missing_ok=True)  # First, so that a part is never taken for the whole.
    buckets.remove_tree(folder / KEPT_INIT)


def finish(folder: Path) -> None:
    (folder / _UNFINISHED).unlink(missing_ok=True)


def is_unfinished(folder: Path) -> bool:
    """Its log may be whole even so: the last checkpoint comes after it."""
    return (folder / _UNFINISHED).exists()


def check_agreed(record: RunRecord) -> None:
    """Hosts have their own copies of configs and data. If these differed, they would hang or learn nonsense."""
    first, *others = processes.on_each(lambda: _identity(record))
    for number, other in enumerate(others, 1):
        keys = _changed(first, other)
        if keys:
            raise UsageError(f"Processes 0 and {number} differ in {', '.join(keys[:4])}. Give every host the same.")


def check_shared(folder: Path) -> None:
    """Once it has been claimed. Each process writes its own shards of a checkpoint there."""
    if not (folder / locks.LOCK).exists():
        raise UsageError(f"Not every process can see {folder}. Put --workdir on a file system that all hosts share.")


def training_identity(record: RunRecord, also: Collection[str] = ()) -> dict[str, Any]:
    """What decides the final weights, up to rounding, and `also` some keys that may change on resuming."""
    always = {"train.steps", *also}
    return {key: value for key, value in _identity(record).items() if key in always or not _may_change(key, record)}


def _identity(record: RunRecord) -> dict[str, Any]:
    return {key: value for key, value in _flat_settings(record).items() if key not in _PATHS} | record.fingerprints


def _flat_settings(record: RunRecord) -> dict[str, Any]:
    """As JSON gives them back, so that a tuple equals its list."""
    return flatten(json.loads(json.dumps(dataclasses.asdict(record.settings))))


def _changed(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    return [key for key in before | after if before.get(key) != after.get(key)]


def _check_belongs(folder: Path, record: RunRecord) -> None:
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file. Choose another --workdir.")
    if not (folder / "config.json").exists():
        if folder.exists() and any(not entry.name.startswith(".") for entry in folder.iterdir()):
            raise UsageError(f"{folder} is not a run directory, and is not empty. Choose another --workdir.")
        return
    stored = stored_work(folder)
    if not stored:
        read_record(folder)  # Refuses a config.json that is not a run's.
        return
    found = differences(stored, record)
    if found:
        listed = "; ".join(found[:4]) + (f"; and {len(found) - 4} more" if found[4:] else "")
        raise UsageError(f"{folder} holds a different run: {listed}. Choose another --workdir, or undo the change.")


def _may_change(key: str, record: RunRecord) -> bool:
    if key == "data.date":
        return not record.tokenizer.writes_date
    return any(key.startswith(free) if free.endswith((".", "_")) else key == free for free in _MAY_CHANGE)


def differences(old: RunRecord, new: RunRecord) -> list[str]:
    """What keeps the stored run `old` from going on as `new`."""
    found = differences_in(old, new)
    steps = old.settings.train.steps
    return [*found, f"train.steps was {steps} and may only grow"] if new.settings.train.steps < steps else found


def differences_in(
    old: RunRecord, new: RunRecord, keys: tuple[str, ...] = ("",), contents: tuple[str, ...] = ("",)
) -> list[str]:
    """Among the config keys and the fingerprints that start so, and that may not change on resuming."""
    before = _flat_settings(old)
    after = _flat_settings(new)
    changed = [key for key in _changed(before, after) if key.startswith(keys) and not _may_change(key, new)]
    fingerprints = new.version_1_fingerprints() if old.format_version == 1 else new.fingerprints
    edited = [name for name in _changed(old.fingerprints, fingerprints) if name.startswith(contents)]
    return [
        *(f"{key} was {before.get(key)!r} and is now {after.get(key)!r}" for key in changed),
        *(f"the content of {name} has changed" for name in edited),
    ]
