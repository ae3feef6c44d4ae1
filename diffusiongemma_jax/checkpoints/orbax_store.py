"""Orbax checkpoints. Weights, averaged weights, optimiser and progress are separate items, so sampling reads one."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
import tensorstore

from diffusiongemma_jax.core import buckets, checksums
from diffusiongemma_jax.core.checksums import MANIFEST, Checksums, Damage
from diffusiongemma_jax.core.errors import UsageError, brief
from diffusiongemma_jax.core.files import read_json_object, write_atomically
from diffusiongemma_jax.core.schema import parse
from diffusiongemma_jax.parallel import processes

_COMMIT_FILE = "commit_success.txt"  # Orbax's name
_SAMPLER = "sampler.json"  # It is added to a finished checkpoint, and so has a checksum of its own.
_COMMIT_TEXT = b"This checkpoint is whole.\n"


@dataclasses.dataclass(frozen=True)
class Progress:
    """With the seed, this is the data position and the random state: both are functions of the step."""

    step: int = 0
    examples: int = 0
    tokens: float = 0.0  # supervised ones; a float, because whole numbers here have 32 bits
    best_step: int | None = None
    best_score: tuple[float, ...] = ()
    kept_steps: tuple[int, ...] = ()  # by train.keep_every, and for good: resuming without it deletes none
    stage: dict[str, Any] = dataclasses.field(default_factory=dict)  # the objective's own state


def saved_steps(run: Path) -> list[int]:
    folders = (run / "checkpoints").glob("*")
    return sorted(int(entry.name) for entry in folders if entry.name.isdecimal() and not _is_unfinished(entry))


def _is_unfinished(folder: Path) -> bool:
    """On a disk, Orbax gives a folder its number once it is whole. A bucket cannot rename, so there it adds a file."""
    if buckets.in_bucket(folder):
        return folder.name.isdecimal() and not (folder / _COMMIT_FILE).exists()
    return ocp.path.step.TMP_DIR_SUFFIX in folder.name


def choose_step(run: Path, selector: str | None) -> int:
    """The step that `DIR`, `DIR@STEP` or `DIR@best` means."""
    steps = saved_steps(run)
    if not steps:
        raise UsageError(f"{run} has no checkpoint yet. Train until one is saved.")
    if selector is None:
        return steps[-1]
    numbered = int(selector) if selector.isdecimal() else None
    step = read_progress(run, steps[-1]).best_step if selector == "best" else numbered
    if step is None or step not in steps:
        why = " A best one needs train.keep_best and held-out data." if selector == "best" else ""
        raise UsageError(f"{run} has no checkpoint @{selector}. It has the steps {', '.join(map(str, steps))}.{why}")
    return step


def item_folder(run: Path, step: int, item: str) -> Path:
    return _step_folder(run, step) / item


def read_progress(run: Path, step: int) -> Progress:
    with _naming_damage(run, step, "progress"):
        _check(run, step, "progress")
        return parse(Progress, read_json_object(item_folder(run, step, "progress") / "metadata"))


def read_sampler(run: Path, step: int) -> dict[str, Any]:
    """The sampler settings that were chosen for this step's weights, if any."""
    path = _step_folder(run, step) / _SAMPLER
    try:
        return checksums.read_sealed_json(path)["sampler"] if path.exists() else {}
    except Damage as error:
        advice = "Restore it, or delete it to sample with the settings in config.json."
        raise UsageError(f"{path} is damaged ({error}). {advice}") from error


def write_sampler(run: Path, step: int, chosen: Mapping[str, Any]) -> None:
    """Adds sampler settings to a step that has been saved."""
    write_atomically(_step_folder(run, step) / _SAMPLER, checksums.sealed_json({"sampler": chosen}))


def read_item(run: Path, step: int, item: str, template: Any, check: bool = True) -> Any:
    """Restores the arrays that `template` has, with its types and shardings, whichever mesh saved them.

    `check` looks for damage in the whole item.
    """

    def check_share() -> None:
        with _naming_damage(run, step, item), _checking(run, step, item):
            pass

    if check and jax.process_count() > 1:  # First, because a read that failed in one process would hang the others.
        processes.on_each(check_share)
        check = False
    with _naming_damage(run, step, item), _checking(run, step, item) if check else contextlib.nullcontext():
        _drop_late_callbacks()
        placement = ocp.checkpoint_utils.construct_restore_args(template)
        arguments = ocp.args.PyTreeRestore(template, placement, partial_restore=isinstance(template, dict))
        with ocp.PyTreeCheckpointer() as checkpointer:
            return checkpointer.restore(buckets.absolute(item_folder(run, step, item)), args=arguments)


def _checking(run: Path, step: int, item: str) -> contextlib.AbstractContextManager[None]:
    """The processes share out the large files."""
    folder = _step_folder(run, step)
    stored = _stored_checksums(folder, item)
    if not stored:
        _check(run, step, item)
    return checksums.checking(folder, stored, processes.share)


def fingerprint_item(run: Path, step: int, item: str) -> str:
    """A hash of the checksums of all the item's files, and of their names, which differ from one save to the next."""
    folder = _step_folder(run, step)
    with _naming_damage(run, step, item):
        stored = _stored_checksums(folder, item)
        checksums.check(folder, stored, remember=True)
        names = [f"{item}/{name}" for name in checksums.names_in(folder / item)]
        found = stored or checksums.of_files(folder, names, remember=True)
    own = sorted((name, checksum) for name, checksum in found.items() if name.startswith(f"{item}/"))
    return hashlib.sha256(json.dumps(own).encode()).hexdigest()


def copy_item(run: Path, step: int, item: str, to: Path) -> None:
    """Gives the run directory `to` that step, with this item alone."""
    folder = _step_folder(run, step)
    for name in checksums.names_in(folder):
        if _belongs(name, item):
            buckets.link_or_copy(folder / name, _step_folder(to, step) / name)
    if buckets.in_bucket(to) and not (_step_folder(to, step) / _COMMIT_FILE).exists():
        (_step_folder(to, step) / _COMMIT_FILE).write_bytes(_COMMIT_TEXT)


def find_damage(run: Path, step: int, items: Iterable[str]) -> str:
    """What is missing, cut short or changed in a checkpoint, if anything."""
    for item in ("progress", *items):
        try:
            _check(run, step, item)
        except Exception as error:
            return _describe(run, step, item, error) + "."
    return ""


def _step_folder(run: Path, step: int) -> Path:
    return run / "checkpoints" / str(step)


def _belongs(name: str, item: str) -> bool:
    """The files at the top of a checkpoint belong to each of its items."""
    return name.startswith(f"{item}/") or "/" not in name


def _stored_checksums(folder: Path, item: str) -> Checksums:
    manifest = checksums.read_manifest(folder / MANIFEST) or {}
    return {name: checksum for name, checksum in manifest.items() if _belongs(name, item)}


def _check(run: Path, step: int, item: str) -> None:
    folder = _step_folder(run, step)
    stored = _stored_checksums(folder, item)
    if stored:
        checksums.check(folder, stored)
    elif item == "progress":
        read_json_object(folder / item / "metadata")
    else:
        _read_whole(buckets.absolute(folder / item))


def set_aside(run: Path, step: int) -> Path:
    """Never deleted: what looks like damage may be a file system's passing fault."""
    places = (run / "damaged" / (f"{step}-{copy}" if copy else str(step)) for copy in itertools.count())
    place = next(place for place in places if not place.exists())
    buckets.move_tree(_step_folder(run, step), place)
    return place


def clear_unfinished(run: Path) -> list[str]:
    """Deletes the saves that were cut short, and gives their steps. On a full disk, that makes room to go on."""
    folders = sorted(filter(_is_unfinished, (run / "checkpoints").glob("*")))
    for folder in folders:
        buckets.remove_tree(folder)
    return [folder.name.partition(".")[0] for folder in folders]


def _read_whole(folder: Path) -> None:
    """For a checkpoint without checksums. TensorStore raises if it reads from a file that is too short."""
    json.loads((folder / "_METADATA").read_bytes())
    place = f"{folder}/" if buckets.in_bucket(folder) else {"driver": "file", "path": f"{folder}/"}
    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": place}).result()
    keys = store.list().result()
    # It takes a missing index for an empty store, and a missing data file for empty values.
    if not keys or not all(store.read(key).result().value for key in keys):
        raise EOFError("a file is missing")


def _describe(run: Path, step: int, item: str, error: BaseException) -> str:
    if isinstance(error, Damage):
        return f"The checkpoint {_step_folder(run, step)} is truncated or damaged ({error})"
    cause = (isinstance(error, UsageError) and error.__cause__) or error
    return f"The checkpoint {item_folder(run, step, item)} is truncated or damaged ({brief(cause, 80)})"


@contextlib.contextmanager
def _naming_damage(run: Path, step: int, item: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax and TensorStore report damage in many ways, plain Exception among them.
        if "RESOURCE_EXHAUSTED" in str(error):
            raise
        earlier = [other for other in saved_steps(run) if other < step]
        fallback = f", or move that step's folder away to fall back on step {earlier[-1]}" if earlier else ""
        raise UsageError(f"{_describe(run, step, item, error)}. Restore it{fallback}.") from error


def _drop_late_callbacks() -> None:
    """When a read or write fails, Orbax closes its event loop, and TensorStore prints a traceback for every other."""
    if getattr(sys.unraisablehook, "func", None) is not _report_unless_late:
        sys.unraisablehook = functools.partial(_report_unless_late, sys.unraisablehook)
        warnings.filterwarnings("ignore", "coroutine 'async_serialize.* was never awaited", RuntimeWarning)


def _report_unless_late(report: Callable[[Any], object], event: Any) -> None:
    is_from_native_code = event.object is None
    if not (is_from_native_code and str(event.exc_value) == "Event loop is closed"):
        report(event)


class _Sealing(ocp.path.atomicity.TemporaryPathBase):
    """Orbax's last act of a save, once every process has written its part. The checksums come before the commit."""

    async def finalize(self) -> None:
        if self._checkpoint_metadata_store:
            self._checkpoint_metadata_store.wait_until_finished()
        folder: Any = self.get() if buckets.in_bucket(self.get()) else Path(self.get())
        checksums.seal(folder, to_come={_COMMIT_FILE: _COMMIT_TEXT})
        write_atomically(folder / _COMMIT_FILE, _COMMIT_TEXT)
        if not buckets.in_bucket(folder):
            folder.rename(self.get_final())


class _OnDisk(_Sealing, ocp.path.atomicity.AtomicRenameTemporaryPath):
    pass


class _InBucket(_Sealing, ocp.path.atomicity.CommitFileTemporaryPath):
    pass


class CheckpointWriter:
    """Saves in the background, and keeps the last few, every nth and the best.

    It also keeps those of format version 1, since a LoRA run of that version may need one, and has no copy of its own.
    """

    def __init__(self, run: Path, keep_last: int) -> None:
        _drop_late_callbacks()
        self._keep_last = keep_last
        self._progress = Progress()
        self._of_version_1 = [step for step in saved_steps(run) if not (_step_folder(run, step) / MANIFEST).exists()]
        sealing = _InBucket if buckets.in_bucket(run) else _OnDisk
        options = ocp.CheckpointManagerOptions(preservation_policy=self, temporary_path_class=sealing)
        self._manager = ocp.CheckpointManager(buckets.absolute(run / "checkpoints"), options=options)

    def save(self, progress: Progress, items: Mapping[str, Any]) -> None:
        self._progress = progress
        arrays = {name: ocp.args.StandardSave(tree) for name, tree in items.items()}
        arguments = ocp.args.Composite(progress=ocp.args.JsonSave(dataclasses.asdict(progress)), **arrays)
        self._manager.save(progress.step, args=arguments, force=True)

    def check(self) -> None:
        """Raises what a save in the background has raised, without waiting for one."""
        if not self._manager.is_saving_in_progress():
            self._manager.wait_until_finished()

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        """Orbax's `PreservationPolicy`."""
        steps = [checkpoint.step for checkpoint in checkpoints]
        kept = {*sorted(steps)[-self._keep_last :], self._progress.best_step, *self._progress.kept_steps}
        return [step in kept or step in self._of_version_1 for step in steps]

    def close(self) -> None:
        """Waits for the last save."""
        self._manager.close()
