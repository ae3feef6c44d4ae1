"""Runs of format version 1: what they left unsaid, and how they took fingerprints."""

import contextlib
import dataclasses
import datetime
import hashlib
import logging
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from diffusiongemma_jax.core import buckets
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.files import read_json_object
from diffusiongemma_jax.core.settings import RolloutSettings, Settings

_SAMPLE_BYTES = 1 << 16
_SAMPLES = 1024

log = logging.getLogger(__name__)


def migrate(settings: Settings, folder: Path, has_hub_tokenizer: bool) -> Settings:
    """A stored run's settings, with the keys that version 2 added or changed."""
    data = dataclasses.replace(settings.data, date=start_day(folder))
    sampler = settings.sampler | {"special_tokens": has_hub_tokenizer}
    return with_its_defaults(dataclasses.replace(settings, data=data, sampler=sampler), has_hub_tokenizer)


def with_its_defaults(settings: Settings, has_hub_tokenizer: bool, chosen: Collection[str] = ()) -> Settings:
    """What `settings` meant in version 1, where a default has changed since. The keys in `chosen` stay as they are."""
    data = settings.data
    rollout = settings.rollout
    reward = settings.reward
    if not data.split:
        data = dataclasses.replace(data, split="version_1")
    if has_hub_tokenizer and "data.special_tokens" not in chosen:
        data = dataclasses.replace(data, special_tokens=True)
    is_default = rollout.encoder_weight == RolloutSettings().encoder_weight and "rollout.encoder_weight" not in chosen
    if is_default and has_rollouts(settings):
        rollout = dataclasses.replace(rollout, encoder_weight=0.0)
    if reward.threshold in (None, 0) and "reward.threshold" not in chosen:
        has_reward = has_rollouts(settings) and any(reward.weights.values())
        reward = dataclasses.replace(reward, threshold=0.0 if has_reward else None)
    return dataclasses.replace(settings, data=data, rollout=rollout, reward=reward)


def has_rollouts(settings: Settings) -> bool:
    """Whether the objective is one of those that sampled in version 1."""
    return settings.objective in ("rl", "distill", "sdrl")


def warn_of_its_limits(settings: Settings) -> None:
    """For a run that is resuming."""
    if has_rollouts(settings) and not settings.rollout.encoder_weight:
        log.warning("This run began without rollout.encoder_weight, and so does not keep AR mode. A new run does.")


def start_day(folder: Path) -> str:
    """From the name of the first TensorBoard file. Without one, from the oldest checkpoint, which a copy keeps too."""
    matches = (re.search(r"tfevents\.(\d{10})\.", path.name) for path in (folder / "tensorboard").glob("*"))
    seconds = [float(match[1]) for match in matches if match]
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
