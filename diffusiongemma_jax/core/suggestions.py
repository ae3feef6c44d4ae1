"""What a user meant by a name that we lack: its abbreviation, or the name that other tools give the same thing."""

import difflib
from collections.abc import Iterable

# What `transformers`, TRL, vLLM and others call it, and our names for it, the likeliest first.
_SYNONYMS = {
    "model": ("checkpoint", "init"),
    "model_name_or_path": ("checkpoint", "init"),
    "checkpoint": ("init",),
    "output_dir": ("workdir", "to"),
    "output": ("workdir", "to", "replies"),
    "out": ("workdir", "to", "replies"),
    "dataset": ("data", "path"),
    "data": ("path",),
    "train_file": ("path",),
    "max_tokens": ("max_new_tokens",),
    "max_length": ("max_new_tokens",),
    "steps": ("max_steps",),
    "max_steps": ("steps",),
    "num_steps": ("max_steps", "steps"),
    "num_train_epochs": ("epochs",),
    "per_device_train_batch_size": ("batch_size",),
    "gradient_accumulation_steps": ("microbatches",),
    "gradient_checkpointing": ("remat",),
    "max_grad_norm": ("clip_norm",),
    "warmup_ratio": ("warmup_fraction",),
    "warmup_steps": ("warmup_fraction",),
    "logging_steps": ("log_every",),
    "save_steps": ("checkpoint_every",),
    "report_to": ("log_to",),
    "r": ("rank",),
}


def meant(name: str, known: Iterable[str]) -> str | None:
    """The one of `known` that the dotted `name` most likely stands for, if any is likely."""
    names = list(known)
    group, _, word = name.replace("-", "_").rpartition(".")
    siblings = [one for one in names if one.rpartition(".")[0].endswith(group)]
    searches = (
        lambda: [one for one in names if f".{one}".endswith(f".{group}.{word}" if group else f".{word}")],
        lambda: [one for ours in _SYNONYMS.get(word, ()) for one in siblings if _last(one) == ours],
        lambda: _ending_in(word, names),
        lambda: [one for one in (*siblings, *names) if len(word) > 1 and _initials(_last(one)) == word],
        lambda: [one for one in siblings if len(word) > 3 and _last(one).startswith(word)],
        # By the last word alone, or a shared group would make any two keys look alike.
        lambda: [one for close in _spelt_like(word, map(_last, siblings)) for one in _ending_in(close, siblings)],
        lambda: [] if siblings else _spelt_like(name, names),
    )
    return next((found[0] for search in searches for found in [search()] if found), None)


def _last(name: str) -> str:
    return name.rpartition(".")[2]


def _initials(word: str) -> str:
    return "".join(part[:1] for part in word.split("_"))


def _ending_in(word: str, names: list[str]) -> list[str]:
    return [name for name in names if _last(name) == word]


def _spelt_like(word: str, words: Iterable[str]) -> list[str]:
    return difflib.get_close_matches(word, list(words), n=1, cutoff=0.75)
