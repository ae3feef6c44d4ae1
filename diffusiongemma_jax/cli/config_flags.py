"""The `--config` flag that `train` and `data` share."""

from absl import flags

from diffusiongemma_jax.cli.arguments import Overrides
from diffusiongemma_jax.core.config import apply_overrides, config_names, load_config, to_settings
from diffusiongemma_jax.core.settings import Settings


def define(values: flags.FlagValues) -> None:
    text = f"{', '.join(config_names())}, or FILE.py. Change any of its keys with --config.KEY=VALUE."
    flags.DEFINE_string("config", None, text, flag_values=values)


def settings(values: flags.FlagValues, overrides: Overrides) -> Settings:
    config = load_config(values.config)
    apply_overrides(config, overrides)
    return to_settings(config)
