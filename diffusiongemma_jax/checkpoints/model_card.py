"""The README.md of an export: where the model came from, how it was trained, and how to run it.

A card is meant to be published. So it names a file or a folder without its path, and takes only listed settings.
"""

import contextlib
import json
import os
import re
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from diffusiongemma_jax.checkpoints.hub.config import family_of
from diffusiongemma_jax.checkpoints.record import RunRecord, holds_a_run, read_record
from diffusiongemma_jax.checkpoints.run import KEPT_INIT
from diffusiongemma_jax.checkpoints.stored import LazyModel, Source
from diffusiongemma_jax.core.errors import UsageError, printable
from diffusiongemma_jax.core.files import run_path

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_IN_HUB_CACHE = re.compile(r".*[/\\]models--([\w.-]+?)--([\w.-]+)[/\\]snapshots[/\\]\w+", re.ASCII)
_HUB_DATA = "hf://datasets/"


class _Stage(NamedTuple):
    record: RunRecord
    step: str


def model_card(model: LazyModel, stored: Source | None, averaged: bool = False, is_adapter: bool = False) -> str:
    """`stored` is `model` itself, or else what a model in memory was loaded from."""
    stages = _stages(stored)
    base = _base(stored, stages)
    is_lora = stored is not None and stored.is_lora
    origin = model.origin(False)
    is_diffusiongemma = origin is not None and family_of(origin.config).denoises

    tags = ["diffusiongemma-jax", *(["text-diffusion"] if model.denoises else []), *(["lora"] if is_lora else [])]
    front = {"base_model": base, "library_name": "peft" if is_adapter else "transformers", "tags": tags}
    front |= {"pipeline_tag": "text-generation", "datasets": _hub_data(stages)}
    kind = "text diffusion model" if model.denoises else "language model"
    origins = f", from {_code(base)}" if base else ""
    sections = [
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in front.items() if value), "---"]),
        f"# {'A LoRA adapter for a' if is_adapter else 'A'} {kind}",
        f"Exported by diffusiongemma-jax{origins}.",
        "## Training",
    ]
    if model is not stored:
        sections.append("The weights were exported from memory, so any changes made to them there are not recorded.")
    elif not stages:
        sections.append("The weights came from a Hugging Face folder, which has no record of their training.")
    elif averaged and stages[-1].record.settings.train.average_decay:
        sections.append("These are the averaged weights (EMA) of the last run below.")
    for number, stage in enumerate(stages, 1):
        sections += [f"### Run {number}"] if len(stages) > 1 else []
        sections.append("\n".join(f"- {name}: {value}" for name, value in _training(stage).items() if value))
    sections += ["## Running it", *_usage(model, base, is_adapter, is_diffusiongemma)]
    return "\n\n".join(sections) + "\n"


def _stages(stored: Source | None) -> list[_Stage]:
    """The run, after those that it started from, as far back as it keeps them."""
    if stored is None or not stored.is_run:
        return []
    stages: list[_Stage] = []
    folder = run_path(stored.id)
    step = stored.revision
    with contextlib.suppress(UsageError):  # The weights need no earlier run's record.
        while holds_a_run(folder):
            record = read_record(folder)
            stages.insert(0, _Stage(record, step))
            folder /= KEPT_INIT
            step = record.start.revision if record.start else ""
    return stages


def _base(stored: Source | None, stages: list[_Stage]) -> str:
    """The Hugging Face model that it all began from: a hub id, or else the name of a folder."""
    while stored and stored.base:
        stored = stored.base()
    if stored and not stored.is_run:
        place = stored.id
    else:
        start = stages[0].record.start if stages else None
        is_run = start is not None and start.revision.isdecimal() and not _HUB_ID.fullmatch(start.id)
        place = start.id if start and not is_run else ""
    cached = _IN_HUB_CACHE.fullmatch(place)
    if cached:
        return f"{cached[1]}/{cached[2]}"
    return place if _HUB_ID.fullmatch(place) else re.sub(r"[^\w.-]", "_", _last_name(place), flags=re.ASCII)


def _training(stage: _Stage) -> dict[str, str]:
    settings = stage.record.settings
    train = settings.train
    lora = settings.lora
    optimizer = settings.optimizer
    start = stage.record.start
    if start is None:
        began = "random weights" if not (settings.init and settings.init_weights) else _code(_last_name(settings.init))
    else:
        began = _code(start.id if _HUB_ID.fullmatch(start.id) else _last_name(start.id))
        began += f" at {_code(start.revision)}" if start.revision else ""
    files = [path if path.startswith(_HUB_DATA) else _last_name(path) for path in _data_paths(stage)]
    targets = ", ".join(lora.targets) or "no shared matrix"
    return {
        "Objective": _code(settings.objective),
        "Started from": began,
        "Data": ", ".join(map(_code, files)),
        "Task": settings.data.task and _code(settings.data.task),
        "Rewards": ", ".join(map(_code, settings.reward.weights)),
        "Steps": f"{stage.step} of {train.steps}, with a batch size of {train.batch_size}",
        "Optimiser": f"{_code(optimizer.name)}, at a rate of {optimizer.learning_rate} ({optimizer.schedule})",
        "LoRA": f"rank {lora.rank}, alpha {lora.alpha or lora.rank:g}, on {targets}" if lora.rank else "",
        "Base quantised to": lora.quantize if lora.quantize != "none" else "",
        "Frozen": ", ".join(train.freeze),
        "Canvas": f"{settings.model['canvas_length']} tokens{', shifted' if settings.model['shifted'] else ''}",
        "Noise": _code(settings.sampler["corruption"]),
        "Seed": str(settings.seed),
    }


def _usage(model: LazyModel, base: str, is_adapter: bool, is_diffusiongemma: bool) -> list[str]:
    kind = "DiffusionGemmaForBlockDiffusion" if is_diffusiongemma else "AutoModelForCausalLM"
    if is_adapter:
        imports = f"from peft import PeftModel\nfrom transformers import {kind}"
        loading = f'base = {kind}.from_pretrained("{base}")\nmodel = PeftModel.from_pretrained(base, "MODEL")'
    else:
        imports = f"from transformers import {kind}"
        loading = f'model = {kind}.from_pretrained("MODEL")'
    usage = [
        "`MODEL` is this folder, or its hub id." + (" If the base has moved, add `--base`." if is_adapter else ""),
        '```sh\ndiffusiongemma sample --checkpoint=MODEL --prompt="Hello"\n```',
        f"```python\n{imports}\n\n{loading}\n```",
    ]
    config = model.config
    if model.denoises and (config.shifted or not is_diffusiongemma):
        usage.append("`transformers` runs only the autoregressive mode. Diffusion needs the files in `diffusion/`.")
    elif config.decoder_rank and not is_adapter:
        usage.append(
            "`transformers` lacks the decoder's own adapters, which are in `diffusion/`, so its replies differ."
        )
    elif is_adapter and is_diffusiongemma:
        usage.append(
            "Do not merge it in `peft`: the encoder and the decoder share weights, which would get both updates."
        )
    return usage


def _data_paths(stage: _Stage) -> list[str]:
    data = stage.record.settings.data
    return [source.path for source in data.sources] or ([data.path] if data.path else [])


def _hub_data(stages: list[_Stage]) -> list[str]:
    paths = [path for stage in stages for path in _data_paths(stage) if path.startswith(_HUB_DATA)]
    return sorted({path.removeprefix(_HUB_DATA).partition(",")[0] for path in paths})


def _last_name(path: str) -> str:
    """With either kind of slash. A home folder is named after its user."""
    name = PureWindowsPath(path).name
    return "home" if name.startswith("~") or (name and name == Path(os.path.expanduser("~")).name) else name


def _code(text: str) -> str:
    """A Markdown code span, in which nothing is markup, whatever the text."""
    text = " ".join(printable(text).split()) or "."
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
