"""Opens a `SRC`: a run directory (`DIR`, `DIR@STEP`, `DIR@best`), a Hugging Face folder or a hub id."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from diffusiongemma_jax.core.errors import UsageError, brief
from diffusiongemma_jax.core.files import fingerprint_weights, read_json_object, user_path
from diffusiongemma_jax.core.schema import parse
from diffusiongemma_jax.core.settings import DataSettings, SamplerSettings
from diffusiongemma_jax.hub import config as hub_config
from diffusiongemma_jax.hub import tensors
from diffusiongemma_jax.hub.download import download
from diffusiongemma_jax.hub.tokenizers import HubTokenizer, Tokenizer
from diffusiongemma_jax.model import ModelConfig
from diffusiongemma_jax.model.transformer import Params
from diffusiongemma_jax.store import run

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Source:
    """A checkpoint whose weights have not been read yet."""

    config: ModelConfig
    tokenizer: Tokenizer | None
    stop_tokens: tuple[int, ...]
    sampler: SamplerSettings
    data: DataSettings  # what a run was trained on
    read_params: Callable[[Params], Params]  # from a template of shapes, types and shardings
    fingerprint: Callable[[], str]


def open_source(src: str | os.PathLike[str], averaged: bool = True) -> Source:
    name = os.fspath(src)
    folder, selector = user_path(name), None
    if not folder.exists() and "@" in folder.name:
        stem, _, selector = folder.name.rpartition("@")
        folder = folder.with_name(stem) if stem else folder.parent
    if not name or not folder.exists():
        # `runs/typo` is shaped like a hub id, but where `runs` exists it is a path.
        if _HUB_ID.fullmatch(name) and not Path(name).parent.exists():
            return _open_hugging_face(download(name, weights=False), lambda: download(name, weights=True))
        raise UsageError(
            f"There is no checkpoint at {name!r}. Give a run directory, a Hugging Face folder or a hub id."
        )
    if not (folder / "config.json").is_file():
        raise UsageError(f"{folder} has no config.json. Give the run directory or Hugging Face folder that holds one.")
    if run.is_run(read_json_object(folder / "config.json")):
        return _open_run(folder, selector, averaged)
    if selector is not None:
        raise UsageError(f"{folder} is a Hugging Face folder, which has no steps. Leave out @{selector}.")
    source = _open_hugging_face(folder, lambda: folder)
    tensors.read_headers(folder)  # A missing or truncated file is refused before data is read or a workdir made.
    return source


def _open_hugging_face(folder: Path, with_weights: Callable[[], Path]) -> Source:
    config, generation_file = read_json_object(folder / "config.json"), folder / "generation_config.json"
    generation = read_json_object(generation_file) if generation_file.exists() else {}
    try:
        model, sampler = hub_config.model_config(config), hub_config.sampler_settings(generation)
        stop_tokens = hub_config.stop_tokens(config, generation)
    except UsageError as error:
        raise UsageError(f"Cannot load {folder}: {error}") from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"The config in {folder} is malformed ({type(error).__name__}: {brief(error)}).") from error
    has_tokenizer = any((folder / file).exists() for file in ("tokenizer.json", "tokenizer.model"))
    return Source(
        config=model,
        tokenizer=HubTokenizer(folder, stop_tokens) if has_tokenizer else None,
        stop_tokens=stop_tokens,
        sampler=sampler,
        data=DataSettings(),
        read_params=lambda template: tensors.read_params(with_weights(), template),
        fingerprint=lambda: fingerprint_weights(tensors.weight_files(with_weights())),
    )


def _open_run(folder: Path, selector: str | None, averaged: bool) -> Source:
    from diffusiongemma_jax.store import checkpoints  # Orbax takes seconds to import, and only runs need it.

    record, steps = run.read_record(folder), checkpoints.saved_steps(folder)
    if not steps:
        raise UsageError(f"{folder} has no checkpoint yet. Train until one is saved.")
    step: int | None = steps[-1]
    if selector is not None:
        numbered = int(selector) if selector.isdecimal() else None
        step = checkpoints.read_progress(folder, steps[-1]).best_step if selector == "best" else numbered
    if step is None or step not in steps:
        why = " A best one needs train.keep_best and held-out data." if selector == "best" else ""
        raise UsageError(f"{folder} has no checkpoint @{selector}. It has the steps {', '.join(map(str, steps))}.{why}")
    item = "averaged" if averaged and record.settings.train.average_decay else "weights"
    files = [path for path in checkpoints.item_folder(folder, step, item).rglob("[!.]*") if path.is_file()]
    return Source(
        config=parse(ModelConfig, record.settings.model, "model."),
        tokenizer=record.tokenizer,
        stop_tokens=record.stop_tokens,
        sampler=parse(SamplerSettings, record.settings.sampler, "sampler."),
        data=record.settings.data,
        read_params=lambda template: checkpoints.read_item(folder, step, item, template),
        fingerprint=lambda: fingerprint_weights(files),
    )
