"""A run directory: what it holds, which run it belongs to, and who may write to it. docs/formats.md has the layout."""

import contextlib
import dataclasses
import importlib.metadata
import json
import logging
import platform
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from diffusiongemma_jax import __version__
from diffusiongemma_jax.core import buckets
from diffusiongemma_jax.core.errors import UsageError, brief
from diffusiongemma_jax.core.files import read_json_object, write_atomically
from diffusiongemma_jax.core.schema import flatten, parse
from diffusiongemma_jax.core.settings import SamplerSettings, Settings
from diffusiongemma_jax.hub.byte_tokenizer import ByteTokenizer
from diffusiongemma_jax.hub.origin import Origin
from diffusiongemma_jax.hub.tokenizers import HubTokenizer, Tokenizer
from diffusiongemma_jax.model import ModelConfig
from diffusiongemma_jax.parallel import processes
from diffusiongemma_jax.store import locks

FORMAT, FORMAT_VERSION = "diffusiongemma-jax-run", 1

_PATHS = ("init", "data.path", "data.exclude", "data.sources", "data.cache", "base")
# What may differ on resuming: it leaves the updates alone, or a fingerprint stands for it.
_MAY_CHANGE = (
    *("mesh.", "train.microbatches", "train.remat", "train.steps", "train.tokens"),
    *("train.log_every", "train.eval_every", "train.checkpoint_every", "train.keep_"),
    *("rollout.slots", "rollout.measure_kl", "rollout.save_every"),
    *("reward.on_error", "reward.timeout", "reward.workers"),
    *_PATHS,
)
_UNFINISHED = ".unfinished"
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain")

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Base:
    """The checkpoint that a LoRA run's adapters belong to."""

    id: str
    revision: str
    fingerprint: str


@dataclasses.dataclass(frozen=True)
class RunRecord:
    """The contents of `config.json`."""

    settings: Settings  # with every model and sampler key filled in
    tokenizer: Tokenizer
    stop_tokens: tuple[int, ...]
    fingerprints: dict[str, str]  # of the data, of `init` and of each user's part
    parameter_bytes_per_device: int
    base: Base | None = None


def is_run(config: dict[str, Any]) -> bool:
    return config.get("format") == FORMAT


def read_record(folder: Path) -> RunRecord:
    path = folder / "config.json"
    saved = read_json_object(path)
    if not is_run(saved):
        raise UsageError(f"{folder} is not a run directory, and is not empty. Choose another --workdir.")
    if saved.get("format_version") != FORMAT_VERSION:
        raise UsageError(
            f"{folder} has format version {saved.get('format_version')}, and this release reads {FORMAT_VERSION}. "
            "Upgrade diffusiongemma-jax."
        )
    try:
        # A key that a later release adds takes its default here, and so is no difference on resuming.
        keys = [field.name for field in dataclasses.fields(Settings) if field.name in saved]
        settings = parse(Settings, {key: saved[key] for key in (*keys, "model", "sampler")})
        model = parse(ModelConfig, settings.model, "model.")
        sampler = parse(SamplerSettings, settings.sampler, "sampler.")
        settings = dataclasses.replace(settings, model=dataclasses.asdict(model), sampler=dataclasses.asdict(sampler))
        stop_tokens, plain = tuple(saved["stop_tokens"]), saved["tokenizer"]["plain_text"]
        tokenizers: dict[str, Tokenizer] = {
            "bytes": ByteTokenizer(plain),
            "huggingface": HubTokenizer(folder / "tokenizer", stop_tokens, plain),
        }
        tokenizer = tokenizers[saved["tokenizer"]["kind"]]
        base = parse(Base, saved["lora_base"]) if settings.lora.rank else None
        size = saved["parameter_bytes_per_device"]
        return RunRecord(settings, tokenizer, stop_tokens, saved["fingerprints"], size, base)
    except (KeyError, TypeError, UsageError) as error:
        raise UsageError(f"{path} is damaged ({type(error).__name__}: {brief(error)}). Restore it.") from error


def _write_record(folder: Path, record: RunRecord) -> None:
    from_hub = isinstance(record.tokenizer, HubTokenizer)
    versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    saved = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "versions": {"diffusiongemma-jax": __version__, "python": platform.python_version(), **versions},
        **dataclasses.asdict(record.settings),
        "tokenizer": {"kind": "huggingface" if from_hub else "bytes", "plain_text": record.tokenizer.plain},
        "stop_tokens": record.stop_tokens,
        "fingerprints": record.fingerprints,
        "parameter_bytes_per_device": record.parameter_bytes_per_device,
        "lora_base": record.base and dataclasses.asdict(record.base),
    }
    write_atomically(folder / "config.json", json.dumps(saved, indent=2) + "\n")


@contextlib.contextmanager
def claim(folder: Path, record: RunRecord) -> Iterator[Callable[[], None]]:
    """Holds `folder` for this run, as `locks.hold` does. Nothing is written to one that holds something else."""
    _check_belongs(folder, record)
    with locks.hold(folder) as check_held:
        _check_belongs(folder, record)  # Another process may have come and gone since the first look.
        yield check_held


def begin(folder: Path, record: RunRecord, step: int, origin: Callable[[], Origin | None]) -> None:
    """Records the settings under which a claimed run goes on from `step`, and at its start copies what it keeps."""
    steps = record.settings.train.steps
    if step and (before := read_record(folder).settings.train.steps) != steps:
        log.info(f"train.steps grew from {before} to {steps}: warm-up and decay now stretch over {steps} steps.")
    _write_record(folder, record)
    (folder / _UNFINISHED).touch()
    if step:
        return
    for name in ("tokenizer", "origin"):
        buckets.remove_tree(folder / name)
    if isinstance(record.tokenizer, HubTokenizer):
        with buckets.staged(folder / "tokenizer") as place:
            record.tokenizer.save(place)
    if record.base is None and (found := origin()):
        with buckets.staged(folder / "origin") as place:
            found.copy(place)


def finish(folder: Path) -> None:
    (folder / _UNFINISHED).unlink(missing_ok=True)


def is_unfinished(folder: Path) -> bool:
    """Its log may be whole even so: the last checkpoint comes after it."""
    return (folder / _UNFINISHED).exists()


def check_agreed(record: RunRecord) -> None:
    """Hosts have their own copies of configs and data. If these differed, they would hang or learn nonsense."""
    first, *others = processes.on_each(lambda: _identity(record))
    for number, other in enumerate(others, 1):
        if keys := [key for key in first | other if first.get(key) != other.get(key)]:
            raise UsageError(f"Processes 0 and {number} differ in {', '.join(keys[:4])}. Give every host the same.")


def check_shared(folder: Path) -> None:
    """Once it has been claimed. Each process writes its own shards of a checkpoint there."""
    if not (folder / locks.LOCK).exists():
        raise UsageError(f"Not every process can see {folder}. Put --workdir on a file system that all hosts share.")


def training_identity(record: RunRecord) -> dict[str, Any]:
    """What decides the final weights, up to rounding."""
    return {key: value for key, value in _identity(record).items() if key == "train.steps" or not _may_change(key)}


def _identity(record: RunRecord) -> dict[str, Any]:
    settings = flatten(json.loads(json.dumps(dataclasses.asdict(record.settings))))
    return {key: value for key, value in settings.items() if key not in _PATHS} | record.fingerprints


def _check_belongs(folder: Path, record: RunRecord) -> None:
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file. Choose another --workdir.")
    if not (folder / "config.json").exists():
        if folder.exists() and any(not entry.name.startswith(".") for entry in folder.iterdir()):
            raise UsageError(f"{folder} is not a run directory, and is not empty. Choose another --workdir.")
        return
    differences, log_file = _differences(read_record(folder), record), folder / "metrics.jsonl"
    # A run that died before its first step, as for want of memory, left nothing to protect.
    if differences and (any(folder.glob("checkpoints/*")) or (log_file.exists() and buckets.size_of(log_file))):
        listed = "; ".join(differences[:4]) + (f"; and {len(differences) - 4} more" if differences[4:] else "")
        raise UsageError(f"{folder} holds a different run: {listed}. Choose another --workdir, or undo the change.")


def _may_change(key: str) -> bool:
    return any(key.startswith(free) if free.endswith((".", "_")) else key == free for free in _MAY_CHANGE)


def _differences(old: RunRecord, new: RunRecord) -> list[str]:
    before, after = (flatten(json.loads(json.dumps(dataclasses.asdict(run.settings)))) for run in (old, new))
    differences = [
        f"{key} was {before.get(key)!r} and is now {after.get(key)!r}"
        for key in before | after
        if before.get(key) != after.get(key) and not _may_change(key)
    ]
    if after["train.steps"] < before["train.steps"]:
        differences.append(f"train.steps was {before['train.steps']} and may only grow")
    changed = (
        key for key in old.fingerprints | new.fingerprints if old.fingerprints.get(key) != new.fingerprints.get(key)
    )
    return [*differences, *(f"the content of {key} has changed" for key in changed)]
