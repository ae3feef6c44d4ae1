"""Loads whatever `--config` names. It needs no JAX until that is a run's `config.json`."""

from typing import TYPE_CHECKING

from diffusiongemma_jax.core.config import python_config
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.files import read_json_object, run_path

if TYPE_CHECKING:
    from ml_collections import ConfigDict


def load_config(name: str) -> "ConfigDict":
    """A built-in config by name, a run's `config.json`, or what `get_config()` returns in `FILE.py`.

    `FILE.py:TEXT` passes `TEXT` to that function.
    """
    from ml_collections import ConfigDict

    if not name.endswith(".json") or ".py:" in name:
        return python_config(name)
    path = run_path(name)
    if not path.exists():
        raise UsageError(f"There is no config at {name}.")
    values = read_json_object(path)
    if "format" not in values:  # plain keys, as `train --dry_run` prints them
        return ConfigDict(values)
    from diffusiongemma_jax.training.rerun import config_of

    return ConfigDict(config_of(path))
