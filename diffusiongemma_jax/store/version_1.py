"""Runs of format version 1: what they left unsaid, and how they took fingerprints."""

import contextlib
import dataclasses
import datetime
import hashlib
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from diffusiongemma_jax.core import buckets
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.files import read_json_object
from diffusiongemma_jax.core.settings import RolloutSettings, Settings

_SAMPLE_BYTES = 1 << 16
_SAMPLES = 1024


def migrate(settings: Settings, folder: Path, has_hub_tokenizer: bool) -> Settings:
    """A stored run's settings, with the keys that version 2 added or changed."""
    data = dataclasses.replace(settings.data, date=start_day(folder))
    sampler = settings.sampler | {"special_tokens": has_hub_tokenizer}
    return with_its_defaults(dataclasses.replace(settings, data=data, sampler=sampler), has_hub_tokenizer)


def with_its_defaults(settings: Settings, has_hub_tokenizer: bool, chosen: Collection[str] = ()) -> Settings:
    """What `settings` meant in version 1, where a default has changed since. The keys in `chosen` stay as they are."""
    data, rollout, reward = settings.data, settings.rollout, settings.reward
    if not data.split:
        data = dataclasses.replace(data, split="version_1")
    if has_hub_tokenizer and "data.special_tokens" not in chosen:
        data = dataclasses.replace(data, special_tokens=True)
    is_default = rollout.encoder_weight == RolloutSettings().encoder_weight and "rollout.encoder_weight" not in chosen
    if is_default and settings.objective != "sft":
        rollout = dataclasses.replace(rollout, encoder_weight=0.0)
    if reward.threshold in (None, 0) and "reward.threshold" not in chosen:
        has_reward = settings.objective != "sft" and any(reward.weights.values())
        reward = dataclasses.replace(reward, threshold=0.0 if has_reward else None)
    return dataclasses.replace(settings, data=data, rollout=rollout, reward=reward)


def start_day(folder: Path) -> str:
    """From the name of the first TensorBoard file. Without one, from the oldest checkpoint, which a copy keeps too."""
    names = (path.name for path in (folder / "tensorboard").glob("*"))
    seconds = [float(match[1]) for name in names if (match := re.search(r"tfevents\.(\d{10})\.", name))]
    if not seconds:
        for path in folder.glob("checkpoints/*/_CHECKPOINT_METADATA"):
            with contextlib.suppress(KeyError, TypeError, UsageError):  # A damaged checkpoint is no evidence.
                seconds.append(read_json_object(path)["init_timestamp_nsecs"] / 1e9)
    return (datetime.date.fromtimestamp(min(seconds)) if seconds else datetime.date.today()).isoformat()


def sampled_fingerprint(paths: Iterable[Path]) -> str:
    """Hashes files whole up to 64 MiB, and larger ones at 1,024 evenly spaced places."""
    digest = hashlib.sha256()
    for path in sorted(paths):
        size = buckets.size_of(path)
        digest.update(size.to_bytes(8, "little"))
        for span in buckets.read_spans(path, range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)), _SAMPLE_BYTES):
            digest.update(span)
    return digest.hexdigest()
