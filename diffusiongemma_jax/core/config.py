"""Loads ml-collections configs and applies overrides. The ConfigDict goes no further than `to_settings`.

Every command imports this file, and `sample` and `bench` run without ml-collections. So each use imports it.
"""

from __future__ import annotations

import ast
import dataclasses
import importlib
import json
import pkgutil
import typing
from collections.abc import Mapping, Sequence
from typing import Any

from diffusiongemma_jax.core.errors import UsageError, unknown
from diffusiongemma_jax.core.registry import call_user_code, note_config_call, run_user_file
from diffusiongemma_jax.core.schema import check, flatten, parse
from diffusiongemma_jax.core.settings import Settings
from diffusiongemma_jax.core.suggestions import meant

if typing.TYPE_CHECKING:
    from ml_collections import ConfigDict

_PACKAGE = "diffusiongemma_jax.configs"
_LENGTHS = ("train.steps", "train.tokens", "train.epochs")  # A change to one replaces the config's own choice.
# Each key that names a component, and the key of that component's arguments.
_ARGUMENTS_OF = {
    "optimizer.name": "optimizer.args",
    **{key: f"{key}_args" for key in ("objective", "rl.advantage", "rl.policy_loss", "sft.loss", "data.task")},
    **{key: f"{key}_args" for key in ("sampler.mode", "sampler.accept", "sampler.stop", "rollout.sampler.mode")},
    **{key: f"{key}_args" for key in ("noise.schedule", "noise.times", "noise.corruption", "eval.task")},
}


def config_names() -> list[str]:
    """The names of the built-in configs."""
    modules = pkgutil.iter_modules(importlib.import_module(_PACKAGE).__path__)
    return sorted(module.name for module in modules if module.name not in ("base", "study"))


def python_config(name: str) -> ConfigDict:
    """A built-in config by name, or what `get_config()` returns in `FILE.py`. `FILE.py:TEXT` passes it `TEXT`."""
    from ml_collections import ConfigDict

    file, has_argument, argument = name.partition(".py:")
    if not has_argument and not name.endswith(".py"):
        if name not in config_names():
            raise unknown("config", name, config_names(), "A config of your own is a path that ends in .py or .json.")
        return importlib.import_module(f"{_PACKAGE}.{name}").get_config()
    file = f"{file}.py" if has_argument else name
    arguments = [argument] if has_argument else []
    module = run_user_file(file)
    config = call_user_code(lambda: module.get_config(*arguments), file) if hasattr(module, "get_config") else None
    if not isinstance(config, ConfigDict):
        raise UsageError(f"{file} must define get_config(), returning an ml_collections.ConfigDict.")
    note_config_call(module, arguments)
    return config


def apply_overrides(config: ConfigDict, overrides: Sequence[tuple[str, str]], schema: type = Settings) -> None:
    """Applies each `--config.KEY=TEXT`."""
    values = [(key, text if type_of(key, schema) is str else read_value(text)) for key, text in overrides]
    apply_changes(config, values, schema)


def apply_changes(config: ConfigDict, changes: Sequence[tuple[str, Any]], schema: type = Settings) -> None:
    """Choosing another component drops the arguments that the config gave the old one."""
    current = flatten(config.to_dict())
    lengths = [key for key in _LENGTHS if dict(changes).get(key)]
    if len(lengths) > 1:
        raise UsageError(f"{lengths[0]} and {lengths[1]} both say how long to train. Give one.")
    for key in ("train.tokens", "train.epochs"):
        if lengths and key not in lengths and current.get(key):
            _set(config, key, 0.0)
    for key, value in changes:
        if key in _ARGUMENTS_OF and current.get(key) != value:
            _set(config, _ARGUMENTS_OF[key], {})
    for key, value in changes:
        _change(config, key, value, schema)


def _change(config: ConfigDict, key: str, value: Any, schema: type) -> None:
    value = check(key, value, type_of(key, schema))
    if isinstance(value, tuple):  # A config holds plain values only.
        value = tuple(dataclasses.asdict(item) if hasattr(item, "__dataclass_fields__") else item for item in value)
    if isinstance(value, dict):  # It adds to a group's keys, and leaves the others as they are.
        for name, item in value.items():
            _change(config, f"{key}.{name}", item, schema)
    else:
        _set(config, key, value)


def _set(config: ConfigDict, key: str, value: Any) -> None:
    from ml_collections import ConfigDict

    *parents, leaf = key.split(".")
    with config.unlocked(), config.ignore_type():
        node = config
        for parent in parents:
            if parent not in node:
                node[parent] = ConfigDict()
            node = node[parent]
            if not isinstance(node, ConfigDict):
                raise UsageError(f"Unknown key {key!r}: {parent} has no keys of its own.")
        with node.ignore_type():
            node[leaf] = value


def read_value(text: str) -> Any:
    """A number, list, dictionary or truth value written as JSON or as Python; otherwise the text itself."""
    for read in (json.loads, ast.literal_eval, int):
        try:
            return read(text)  # type: ignore[operator]
        except (ValueError, SyntaxError, TypeError):
            continue
    return text


def type_of(key: str, schema: type) -> Any:
    """The type of a dotted key of the dataclass `schema`. Refuses a key that it lacks."""
    hint: Any = schema
    for name in key.split("."):
        if typing.get_origin(hint) is dict:
            return Any
        hints = typing.get_type_hints(hint) if dataclasses.is_dataclass(hint) else {}
        if name not in hints:
            raise _unknown_key(key, schema)
        hint = hints[name]
    if dataclasses.is_dataclass(hint):
        raise UsageError(f"{key} is a group of keys. Set one of them, as in --config.{key}.NAME=VALUE.")
    return hint


def config_keys(schema: type = Settings) -> list[str]:
    """The dotted keys that have a default. Those of a run's own length and batch come first, as the likeliest meant."""
    return sorted(flatten(dataclasses.asdict(schema())), key=lambda key: not key.startswith(("train.", "optimizer.")))


def _unknown_key(key: str, schema: type) -> UsageError:
    keys = config_keys(schema)
    likely = meant(key, keys)
    if likely:
        return UsageError(f"Unknown config key {key!r}. Did you mean {likely!r}?")
    siblings = [known for known in keys if known.startswith(key.rpartition(".")[0] + ".")]
    groups = [field.name for field in dataclasses.fields(schema)]
    return unknown("config key", key, siblings or groups)


def to_settings(config: ConfigDict | Mapping[str, Any]) -> Settings:
    """A config as frozen, checked settings."""
    if "grid" in config:
        raise UsageError("This config is a study. Run it with `sweep`.")
    return parse(Settings, plain_values(config))


def plain_values(config: ConfigDict | Mapping[str, Any]) -> Mapping[str, Any]:
    """A config as nested dictionaries. Refuses a value that `config.json` could not hold."""
    from ml_collections import ConfigDict

    values = config.to_dict() if isinstance(config, ConfigDict) else config
    try:
        json.dumps(values)
    except TypeError as error:
        raise UsageError(f"A config holds only numbers, text, lists and dictionaries: {error}.") from error
    return values
