"""Data sets of the Hugging Face Hub. `datasets` fetches one, and its cached Arrow files are read like any others."""

import re
from typing import Any

from diffusiongemma_jax.core.errors import UsageError, brief, unknown

_SPELLING = "hf://datasets/OWNER/NAME[,config=NAME][,split=NAME][,revision=COMMIT]"
_NAME = re.compile(r"hf://datasets/\w[\w.-]*/\w[\w.-]*", re.ASCII)
_OPTIONS = ("config", "split", "revision")
# Some other formats hold pickles. `cache` reads what an earlier fetch left, when the Hub is out of reach.
_FORMATS = ("parquet", "arrow", "json", "csv", "text", "cache")


def is_hub_path(path: str) -> bool:
    """Only this spelling reaches the network, so a mistyped local path never does."""
    return path.startswith("hf://")


def fetch_files(path: str, for_training: bool) -> list[str]:
    """The Arrow files of one split, in order."""
    name, options = _parse(path)
    try:
        import datasets
    except ImportError as error:
        raise UsageError(f"Reading {name} needs `datasets`. Run: pip install 'diffusiongemma-jax[datasets]'") from error
    try:
        builder = datasets.load_dataset_builder(name, options.get("config"), revision=options.get("revision"))
        _check_builder(builder, name, options.get("revision"))
        available = list(map(str, builder.config.data_files or builder.info.splits))
        split = _choose_split(name, available, options.get("split"), for_training)
        builder.download_and_prepare()
        return [file["filename"] for file in builder.as_dataset(split).cache_files]
    except UsageError:
        raise
    except Exception as error:  # Its network and format errors have no common base.
        cause = " ".join(str(error).split()) or brief(error)
        raise UsageError(f"Cannot fetch {name}: {cause:.300} (The spelling is {_SPELLING}.)") from error


def _parse(path: str) -> tuple[str, dict[str, str]]:
    name, *parts = (part.strip() for part in path.split(","))
    pairs = [part.partition("=") for part in parts]
    options = {key: value for key, _, value in pairs if key in _OPTIONS and value}
    if not _NAME.fullmatch(name) or len(options) != len(parts):
        raise UsageError(f"{path} does not name a data set. The spelling is {_SPELLING}.")
    return name, options


def _check_builder(builder: Any, name: str, revision: str | None) -> None:
    if builder.name not in _FORMATS:
        raise UsageError(f"{name} is stored as {builder.name}. Only Parquet, Arrow, JSON, CSV and text are read.")
    if builder.name == "cache" and revision and not builder.hash.startswith(revision):
        # `datasets` would give the latest that it has, whatever was asked for.
        raise UsageError(f"The Hub is out of reach, and the cached copy of {name} is {builder.hash}, not {revision}.")


def _choose_split(name: str, available: list[str], asked: str | None, for_training: bool) -> str:
    if asked is None and for_training and "train" in available:
        return "train"
    if asked is None and not for_training and len(available) == 1:
        return available[0]
    if asked is None:
        raise UsageError(f"Choose a split of {name}, by adding ,split=NAME. It has: {', '.join(available)}.")
    if asked not in available:
        raise unknown(f"split of {name}", asked, available)
    return asked
