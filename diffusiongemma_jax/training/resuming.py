"""What a run fixes at its start, and keeps when it resumes: its date, its split, and the very weights of its `init`."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path

from diffusiongemma_jax.checkpoints import run, version_1
from diffusiongemma_jax.checkpoints.record import RunRecord, holds_a_run, read_record
from diffusiongemma_jax.checkpoints.sources import open_source, split_selector
from diffusiongemma_jax.checkpoints.stored import Source
from diffusiongemma_jax.core import buckets
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.settings import Settings
from diffusiongemma_jax.parallel import processes
from diffusiongemma_jax.text.dates import parse_date
from diffusiongemma_jax.text.hub_tokenizer import HubTokenizer
from diffusiongemma_jax.training.start import open_init

log = logging.getLogger(__name__)


def fix_keys(settings: Settings, stored: RunRecord | None, source: Source | None) -> Settings:
    """Resolves `data.date` and `data.split`. A run that began in format version 1 keeps its defaults too."""
    if stored and stored.began_in_version_1:
        settings = version_1.with_its_defaults(settings, isinstance(stored.tokenizer, HubTokenizer))
        version_1.warn_of_its_limits(settings)
    date = settings.data.date
    split = settings.data.split
    if stored:
        date = date or stored.settings.data.date
        split = split or stored.settings.data.split
    elif source and (source.data.path or source.data.sources):
        split = split or source.data.split  # What `init` held out stays held out.
    date = processes.on_first(lambda: parse_date(date).isoformat())  # Hosts may start on both sides of midnight.
    return dataclasses.replace(settings, data=dataclasses.replace(settings.data, date=date, split=split or "question"))


def open_same_init(settings: Settings, workdir: Path, stored: RunRecord) -> Source | None:
    """`init` as the run in `workdir` began with it, though `DIR`, `DIR@best` or a hub id may have moved on since."""
    source = _find_same_weights(settings, workdir, stored) or open_init(settings, strict=False)
    if source and stored.began_in_version_1 and stored.settings.model["tie_embeddings"]:
        # Version 1 believed a config that called the head tied, whatever was stored.
        source = dataclasses.replace(source, config=dataclasses.replace(source.config, tie_embeddings=True))
    return source


def _find_same_weights(settings: Settings, workdir: Path, stored: RunRecord) -> Source | None:
    if not (settings.init and settings.init_weights):
        return None
    for place in places_of_init(settings.init, workdir, stored):
        with contextlib.suppress(UsageError):  # If none is right, `init` as it is given says what is wrong.
            source = open_source(place, base=settings.base, strict=False)
            if stored.fingerprints.get("init") == source.fingerprint_in(stored.format_version):
                if source.is_run:
                    log.info(f"init is step {source.revision} of {settings.init}, as when this run began.")
                return source
    return None


def places_of_init(init: str, workdir: Path, stored: RunRecord) -> Iterator[str]:
    """Where the weights that a run began from may be. Nowhere, if `init` names another step or another model."""
    from diffusiongemma_jax.checkpoints.orbax_store import saved_steps  # Orbax takes seconds to import.

    folder, selector = split_selector(init)
    start = stored.start
    kept = workdir / run.KEPT_INIT
    is_as_given = init == stored.settings.init
    if not (is_as_given or selector in (None, "best", start and start.revision)):
        return
    is_same_place = is_as_given or (start is not None and str(buckets.absolute(folder)) == start.id)
    if holds_a_run(folder):
        its_id = read_record(folder).id
        if holds_a_run(kept) and read_record(kept).id == its_id and (its_id or is_same_place):
            yield str(kept)
        # Version 1 recorded the step only for LoRA.
        yield from (f"{folder}@{step}" for step in ([start.revision] if start else saved_steps(folder)))
    elif is_same_place and not folder.exists():
        if holds_a_run(kept):
            yield str(kept)
        elif start and start.revision:
            yield f"{start.id}@{start.revision}"  # a hub id, at its commit
