"""A stored run's config, to start the same run again or to resume it."""

import contextlib
import dataclasses
import glob
import os
from pathlib import Path
from typing import Any

from diffusiongemma_jax.checkpoints.record import RunRecord, read_record
from diffusiongemma_jax.checkpoints.sources import split_selector
from diffusiongemma_jax.checkpoints.stored import Source
from diffusiongemma_jax.core import buckets
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.core.schema import parse
from diffusiongemma_jax.core.settings import Settings
from diffusiongemma_jax.model import ModelConfig
from diffusiongemma_jax.training.resuming import open_same_init
from diffusiongemma_jax.training.start import sampler_for


def config_of(file: Path, resuming: bool = False) -> dict[str, Any]:
    """The keys of a run's `config.json`, without those that it only took from `init` or from other keys.

    Left in, these would overrule a change to what they came from, and a sampler setting that the objective chooses.
    """
    record = read_record(file.parent, file.name)
    settings = _with_paths_from(record.settings, record.launched_in)
    source = None
    with contextlib.suppress(UsageError):  # Training says what is wrong, unless the user names another `init`.
        source = open_same_init(settings, file.parent, record)
    settings = dataclasses.replace(settings, sampler=_own_sampler_keys(record, source))
    if source:
        model = _unlike(settings.model, dataclasses.asdict(source.config))
        settings = dataclasses.replace(settings, model=model, vision={})
    if source and source.revision and not resuming:  # `DIR`, `DIR@best` or a hub id may have moved on.
        settings = dataclasses.replace(settings, init=f"{source.id}@{source.revision}")
    return dataclasses.asdict(settings)


def _own_sampler_keys(record: RunRecord, source: Source | None) -> dict[str, Any]:
    settings = record.settings
    given = {key: settings.sampler[key] for key in record.set_sampler_keys}
    usual = sampler_for(
        dataclasses.replace(settings, sampler=given),
        source.sampler if source else SamplerSettings(),
        source is not None and not source.denoises,
        parse(ModelConfig, settings.model, "model."),
    )
    return given | _unlike(settings.sampler, dataclasses.asdict(usual))


def _unlike(values: dict[str, Any], usual: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value != usual[key]}


def _with_paths_from(settings: Settings, folder: str) -> Settings:
    """A relative path means what it meant in the folder that the run was launched in, if that still has it."""
    if not folder or folder == os.getcwd():
        return settings

    def anchored(path: str) -> str:
        if not path or buckets.in_bucket(path):
            return path
        there = os.path.join(folder, path)
        return there if split_selector(there)[0].exists() or glob.glob(there, recursive=True) else path

    data = settings.data
    paths: dict[str, Any] = {key: anchored(getattr(data, key)) for key in ("path", "exclude", "cache")}
    sources = tuple(dataclasses.replace(source, path=anchored(source.path)) for source in data.sources)
    data = dataclasses.replace(data, **paths, sources=sources)
    return dataclasses.replace(settings, data=data, init=anchored(settings.init), base=anchored(settings.base))
