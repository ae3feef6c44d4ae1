"""Orbax checkpoints. Weights, averaged weights, optimiser and progress are separate items, so sampling reads one."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp
import tensorstore

from diffusiongemma_jax.core import buckets
from diffusiongemma_jax.core.errors import UsageError, brief
from diffusiongemma_jax.core.files import read_json_object
from diffusiongemma_jax.core.schema import parse


@dataclasses.dataclass(frozen=True)
class Progress:
    """With the seed, this is the data position and the random state: both are functions of the step."""

    step: int = 0
    examples: int = 0
    tokens: float = 0.0  # supervised ones; a float, because whole numbers here have 32 bits
    best_step: int | None = None
    best_score: tuple[float, ...] = ()
    kept_steps: tuple[int, ...] = ()  # by train.keep_every, and for good: resuming without it deletes none


def saved_steps(run: Path) -> list[int]:
    folders = (run / "checkpoints").glob("*")
    return sorted(int(entry.name) for entry in folders if entry.name.isdecimal() and not _is_unfinished(entry))


def _is_unfinished(folder: Path) -> bool:
    """On a disk, Orbax gives a folder its number once it is whole. A bucket cannot rename, so there it adds a file."""
    if buckets.in_bucket(folder):
        return folder.name.isdecimal() and not (folder / "commit_success.txt").exists()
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
    return run / "checkpoints" / str(step) / item


def read_progress(run: Path, step: int) -> Progress:
    try:
        return parse(Progress, read_json_object(item_folder(run, step, "progress") / "metadata"))
    except UsageError as error:
        raise _damaged(run, step, "progress", error.__cause__ or error) from error


def read_item(run: Path, step: int, item: str, template: Any) -> Any:
    """Restores the arrays that `template` has, with its types and shardings, whichever mesh saved them."""
    folder = buckets.absolute(item_folder(run, step, item))
    try:
        _check_whole(folder)
        placement = ocp.checkpoint_utils.construct_restore_args(template)
        arguments = ocp.args.PyTreeRestore(template, placement, partial_restore=isinstance(template, dict))
        with ocp.PyTreeCheckpointer() as checkpointer:
            return checkpointer.restore(folder, args=arguments)
    except Exception as error:  # Orbax and TensorStore report damage in many ways, plain Exception among them.
        if "RESOURCE_EXHAUSTED" in str(error):
            raise
        raise _damaged(run, step, item, error) from error


def find_damage(run: Path, step: int, items: Iterable[str]) -> str:
    """What is missing or cut short in a checkpoint, if anything. It is quick at any size."""
    for item in ("progress", *items):
        folder = item_folder(run, step, item)
        try:
            read_json_object(folder / "metadata") if item == "progress" else _check_whole(buckets.absolute(folder))
        except Exception as error:
            return f"The checkpoint {folder} is truncated or damaged ({brief(error.__cause__ or error, 80)})."
    return ""


def set_aside(run: Path, step: int) -> Path:
    """Never deleted: what looks like damage may be a file system's passing fault."""
    places = (run / "damaged" / (f"{step}-{copy}" if copy else str(step)) for copy in itertools.count())
    place = next(place for place in places if not place.exists())
    buckets.move_tree(run / "checkpoints" / str(step), place)
    return place


def clear_unfinished(run: Path) -> list[str]:
    """Deletes the saves that were cut short, and gives their steps. On a full disk, that makes room to go on."""
    folders = sorted(filter(_is_unfinished, (run / "checkpoints").glob("*")))
    for folder in folders:
        buckets.remove_tree(folder)
    return [folder.name.partition(".")[0] for folder in folders]


def _check_whole(folder: Path) -> None:
    """Walks the item's index, to see that each file is as long as it says, without reading the arrays.

    Orbax would find out too, but in the middle of many reads, each of which then prints a traceback.
    """
    json.loads((folder / "_METADATA").read_bytes())
    place: Any = f"{folder}/" if buckets.in_bucket(folder) else {"driver": "file", "path": f"{folder}/"}
    store, size_of = tensorstore.KvStore.open(place).result(), functools.cache(buckets.size_of)
    nodes = [tensorstore.ocdbt.dump(store).result()["versions"][-1]["root"]["location"]]
    while nodes:
        for entry in tensorstore.ocdbt.dump(store, nodes.pop()).result()["entries"]:
            if "location" in entry:
                nodes.append(entry["location"])
            elif "indirect_value" in entry:
                _, base, name, offset, length = entry["indirect_value"].split(":")
                if size_of(folder / base / name) < int(offset) + int(length):
                    raise EOFError(f"{base}{name} is too short")


def _damaged(run: Path, step: int, item: str, error: BaseException) -> UsageError:
    earlier = [other for other in saved_steps(run) if other < step]
    fallback = f", or move that step's folder away to fall back on step {earlier[-1]}" if earlier else ""
    folder = item_folder(run, step, item)
    return UsageError(f"The checkpoint {folder} is truncated or damaged ({brief(error, 80)}). Restore it{fallback}.")


class CheckpointWriter:
    """Saves in the background, and keeps the last few, every nth and the best."""

    def __init__(self, run: Path, keep_last: int) -> None:
        self._keep_last, self._progress = keep_last, Progress()
        options = ocp.CheckpointManagerOptions(preservation_policy=self)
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
        return [step in kept for step in steps]

    def close(self) -> None:
        """Waits for the last save."""
        self._manager.close()
