"""Opens a `SRC`: a run directory (`DIR`, `DIR@STEP`, `DIR@best`), or a model or PEFT adapter, by folder or hub id."""

import dataclasses
import functools
import logging
import os
import re
from collections.abc import Callable
from pathlib import Path

from diffusiongemma_jax.checkpoints import run, version_1
from diffusiongemma_jax.checkpoints.hub.download import download
from diffusiongemma_jax.checkpoints.hub.folder import Folder
from diffusiongemma_jax.checkpoints.hub.origin import Origin
from diffusiongemma_jax.checkpoints.hub.tensors import INDEX, SINGLE_FILE
from diffusiongemma_jax.checkpoints.peft.config import CONFIG as ADAPTER_CONFIG
from diffusiongemma_jax.checkpoints.peft.config import AdapterConfig, read_config
from diffusiongemma_jax.checkpoints.peft.source import adapter_source
from diffusiongemma_jax.checkpoints.record import RunRecord, holds_a_run, read_record
from diffusiongemma_jax.checkpoints.stored import EXPORT_MANIFEST, Source, hash_of
from diffusiongemma_jax.core import buckets, checksums
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.files import run_path
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.core.schema import flatten, parse
from diffusiongemma_jax.core.settings import DataSettings
from diffusiongemma_jax.model import ModelConfig, Params, VisionConfig
from diffusiongemma_jax.model.config import free_keys
from diffusiongemma_jax.model.decoder import DECODER
from diffusiongemma_jax.model.lora import abstract_adapters, scale_adapters
from diffusiongemma_jax.model.quantization import abstract_plain
from diffusiongemma_jax.model.vision import VISION
from diffusiongemma_jax.model.weights import is_self_conditioning, join_params, select

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+))?")

log = logging.getLogger(__name__)


def open_source(
    src: str | os.PathLike[str],
    averaged: bool = True,
    base: str | os.PathLike[str] | None = None,
    weights: bool = True,
    strict: bool = True,
) -> Source:
    """`base` says where the base of a LoRA run or a PEFT adapter is. Without `weights`, a folder need not hold any.

    `strict` refuses an unknown option in a folder's config. Turn it off for a folder that a stored run began from.
    """
    source = _open(os.fspath(src), averaged, os.fspath(base or ""), weights, strict)
    if base and not source.is_lora:
        raise UsageError(f"{src} is not a LoRA run or a PEFT adapter, so it has no base. Leave that out.")
    return source


def split_selector(name: str) -> tuple[Path, str | None]:
    """The folder of `DIR@STEP`, and what follows the @."""
    folder = run_path(name)
    if folder.exists() or "@" not in folder.name:
        return folder, None
    stem, _, selector = folder.name.rpartition("@")
    return folder.with_name(stem) if stem else folder.parent, selector


def _open(name: str, averaged: bool, base: str, weights: bool, strict: bool, as_base: bool = False) -> Source:
    """`as_base` opens the base of a PEFT adapter, which is a whole model."""
    folder, selector = split_selector(name)
    if not name or not folder.exists():
        # `runs/typo` is shaped like a hub id, but where `runs` exists it is a path.
        match = _HUB_ID.fullmatch(name)
        if match and not Path(match[1]).parent.exists():
            path = download(match[1], match[2], weights=False)
            with_weights = functools.cache(lambda: download(match[1], path.name, weights=True))
            if not as_base and _is_adapter(path, with_weights, base):
                config = read_config(path)
                its_base = _open_adapters_base(name, config, base, weights, strict)
                return adapter_source(with_weights(), config, its_base, match[1], path.name)
            return _from_folder(Folder(path, with_weights, weights, strict), match[1], path.name)
        advice = "Give a run directory, a Hugging Face folder or a hub id."
        raise UsageError(f"There is no checkpoint at {name!r}. {advice}")
    is_adapter = not as_base and _is_adapter(folder, lambda: folder, base)
    if not is_adapter and not (folder / "config.json").exists():
        raise UsageError(f"{folder} has no config.json. Give the run directory or Hugging Face folder that holds one.")
    if holds_a_run(folder):
        if as_base:
            raise UsageError(f"{folder} is a run, and not a Hugging Face model. Export it first.")
        return _open_run(folder, selector, averaged, base)
    if buckets.in_bucket(folder):
        raise UsageError(f"{folder} is a Hugging Face folder, and only runs are read from a bucket. Copy it to a disk.")
    if selector is not None:
        raise UsageError(f"{folder} is a Hugging Face folder, which has no steps. Leave out @{selector}.")
    if is_adapter:
        config = read_config(folder)
        its_base = _open_adapters_base(name, config, base, weights, strict)
        return adapter_source(folder, config, its_base, str(folder.resolve()), "")
    source = _from_folder(Folder(folder, lambda: folder, weights, strict), str(folder.resolve()), "")
    if weights:
        source.origin(True)  # A missing or truncated file is refused before data is read or a workdir made.
    return source


def _is_adapter(folder: Path, with_weights: Callable[[], Path], base: str) -> bool:
    """Some trainers leave an adapter beside a whole model, which may or may not have it merged in."""
    if not (folder / ADAPTER_CONFIG).exists():
        return False
    if base or not (folder / "config.json").exists():
        return True
    if not (folder / INDEX).exists() and not (with_weights() / SINGLE_FILE).exists():
        return True
    log.warning(f"{folder} holds both a whole model and an adapter. The adapter is applied only if you give --base.")
    return False


def _open_adapters_base(name: str, config: AdapterConfig, given: str, weights: bool, strict: bool) -> Source:
    place = given or config.base_model_name_or_path or ""
    advice = "Give it with --base=SRC (in training, --config.base=SRC)."
    if not place:
        raise UsageError(f"{name} is a PEFT adapter that names no base. {advice}")
    if not given and config.revision and _HUB_ID.fullmatch(place) and not Path(place).exists():
        place += f"@{config.revision}"
    try:
        return _open(place, True, "", weights, strict, as_base=True)
    except UsageError as error:
        raise UsageError(f"The base of the adapter {name} cannot be opened. {error} {advice}") from error


def _from_folder(folder: Folder, name: str, revision: str) -> Source:
    return Source(
        id=name,
        revision=revision,
        config=folder.config,
        tokenizer=folder.tokenizer,
        stop_tokens=folder.stop_tokens,
        sampler=folder.sampler,
        data=DataSettings(),
        denoises=folder.denoises,
        read_params=_with_vision(
            _checking_once(functools.partial(_read_folder, folder)), lambda: Origin(folder.path, folder.stored)
        ),
        fingerprint=functools.cache(lambda: hash_of(folder.fingerprint())),
        sampled_fingerprint=lambda: version_1.sampled_fingerprint(folder.weight_files()),
        origin=lambda tensors: Origin(folder.path, folder.stored if tensors else {}),
        keeps_origin=lambda: True,
        prequantized=folder.prequantized,
    )


def _read_folder(folder: Folder, template: Params, check: bool) -> Params:
    """An export has checksums only of its weights, since people edit its other files on purpose."""
    try:
        stored = (checksums.read_manifest(folder.path / EXPORT_MANIFEST) if check else None) or {}
        in_use = {name: checksum for name, checksum in stored.items() if folder.path / name in folder.weight_files()}
        with checksums.checking(folder.path, in_use):
            return folder.read_params(template)
    except checksums.Damage as error:
        advice = f"Restore it. If you changed the weights on purpose, delete {EXPORT_MANIFEST}."
        raise UsageError(f"The export {folder.path} is damaged ({error}). {advice}") from error


def _checking_once(read: Callable[[Params, bool], Params]) -> Callable[[Params], Params]:
    """A check covers all the weights, and they may be read a layer at a time."""
    is_checked = False

    def read_params(template: Params) -> Params:
        nonlocal is_checked
        params = read(template, not is_checked)
        is_checked = True
        return params

    return read_params


def _with_vision(read: Callable[[Params], Params], origin: Callable[[], Origin | None]) -> Callable[[Params], Params]:
    def read_params(template: Params) -> Params:
        text = select(template, lambda path: path[0] != VISION)
        params = read(text) if text else {}
        found = origin() if VISION in template else None
        return params | found.read_vision({VISION: template[VISION]}) if found else params

    return read_params


def _open_run(folder: Path, selector: str | None, averaged: bool, base: str) -> Source:
    from diffusiongemma_jax.checkpoints import orbax_store  # Orbax is slow to import, and only runs need it.

    record = read_record(folder)
    step = orbax_store.choose_step(folder, selector)
    item = "averaged" if averaged and record.settings.train.average_decay else "weights"
    weights = orbax_store.item_folder(folder, step, item)
    run.check_copy(folder, "tokenizer")
    sampler = parse(SamplerSettings, record.settings.sampler | orbax_store.read_sampler(folder, step), "sampler.")
    if record.began_in_version_1:  # It reads its data as it began to, but nobody chose that for prompts.
        sampler = dataclasses.replace(sampler, special_tokens=False)

    @functools.cache
    def origin() -> Origin | None:
        run.check_copy(folder, "origin")
        return Origin.from_copy(folder / "origin")

    def copy_to(place: Path) -> None:
        orbax_store.copy_item(folder, step, item, place)
        if step not in orbax_store.saved_steps(folder):
            raise UsageError(f"{folder} deleted its step {step} while this run was starting. Start it again.")
        run.copy_without_checkpoints(folder, place)

    source = Source(
        id=str(buckets.absolute(folder)),
        revision=str(step),
        config=parse(ModelConfig, record.settings.model, "model."),
        tokenizer=record.tokenizer,
        stop_tokens=record.stop_tokens,
        sampler=sampler,
        data=record.settings.data,
        read_params=_checking_once(functools.partial(orbax_store.read_item, folder, step, item)),
        fingerprint=functools.cache(lambda: orbax_store.fingerprint_item(folder, step, item)),
        sampled_fingerprint=lambda: version_1.sampled_fingerprint(map(weights.joinpath, checksums.names_in(weights))),
        origin=lambda tensors: origin(),
        is_run=True,
        copy_to=copy_to,
    )
    if record.base:
        return _on_its_base(source, record, base)
    if record.settings.vision:
        vision = parse(VisionConfig, record.settings.vision, "vision.")
        return dataclasses.replace(source, own_vision=lambda: vision)
    return dataclasses.replace(source, read_params=_with_vision(source.read_params, lambda: source.origin(True)))


def _on_its_base(stored: Source, record: RunRecord, moved_to: str) -> Source:
    """A LoRA run as a whole model. `stored` reads only what the run trained."""
    base = functools.cache(lambda: _open_base(stored.id, record, moved_to))
    lora = record.settings.lora

    def is_trained_whole(path: tuple[str, ...]) -> bool:
        """Such weights are the run's and not the base's."""
        if stored.config.has_decoder_weights:
            return path[0] == DECODER
        return is_self_conditioning(path) and not base().denoises

    def read_trained(template: Params) -> Params:
        trained = join_params(select(template, is_trained_whole), abstract_adapters(abstract_plain(template), lora))
        return scale_adapters(stored.read_params(trained), lora) if trained else {}

    def read_params(template: Params) -> Params:
        rest = select(template, lambda path: not is_trained_whole(path))
        return join_params(base().read_merged(rest) if rest else {}, read_trained(template))

    def copy_to(place: Path) -> None:
        base().copy_to(place / run.KEPT_INIT)
        stored.copy_to(place)

    return dataclasses.replace(
        stored,
        read_params=read_params,
        fingerprint=lambda: hash_of([stored.fingerprint(), lora.scale, base().fingerprint()]),
        copy_to=copy_to,
        origin=lambda tensors: base().origin(tensors),
        is_lora=True,
        base=base,
        read_trained=read_trained,
        keeps_origin=lambda: not lora.targets and lora.quantize == "none" and base().keeps_origin(),
        quantize=lora.quantize,
        own_vision=lambda: base().own_vision(),
        prequantized=lambda: base().prequantized_when_merged(),
    )


def _open_base(name: str, record: RunRecord, moved_to: str) -> Source:
    assert record.base is not None
    recorded = record.base.id + (f"@{record.base.revision}" if record.base.revision else "")
    kept = run_path(name) / run.KEPT_INIT
    own = [str(kept), recorded] if holds_a_run(kept) else [recorded]
    places = [(place, record.settings.base) for place in ([moved_to] if moved_to else own)]
    # The base may itself be a LoRA run, and then what has moved may be that run's own base.
    places += [(place, moved_to) for place in own if moved_to]
    errors = []
    for number, (place, its_base) in enumerate(places):
        try:
            base = _open(place, True, its_base, weights=True, strict=False)
            if moved_to and number and not base.is_lora:
                break
            difference = _difference(base, record)
            if not difference:
                return base
            errors.append(
                f"{place} is a different base: {difference}. {name} was trained on what came from {recorded}. "
                "Give that with --base=SRC."
            )
        except UsageError as error:
            advice = "" if moved_to else " If the base has moved, give --base=SRC (in training, --config.base=SRC)."
            errors.append(f"{name} holds only adapters, and its base cannot be opened. {error}{advice}")
    raise UsageError(errors[0])


def _difference(base: Source, record: RunRecord) -> str:
    """Its config counts too: a run computes with its own copy, but an export has the base's."""
    trained_on = flatten(record.settings.model)
    for key, value in flatten(dataclasses.asdict(base.config)).items():
        # Version 1 believed a config that called the head tied, whatever was stored.
        is_unused_head = key == "tie_embeddings" and trained_on[key] and record.began_in_version_1
        if key not in free_keys(base.config) and not is_unused_head and value != trained_on[key]:
            return f"its model.{key} is {value!r}, and not {trained_on[key]!r}"
    fingerprint = base.fingerprint_in(record.format_version)
    return "" if record.base and fingerprint == record.base.fingerprint else "its weights differ"
