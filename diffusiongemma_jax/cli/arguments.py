"""Commands and their flags, on absl."""

import logging
import os
import re
import shlex
import shutil
import sys
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from absl import flags

from diffusiongemma_jax.core.config import apply_overrides, config_keys, config_names, to_settings
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.registry import run_user_file
from diffusiongemma_jax.core.settings import Settings
from diffusiongemma_jax.core.suggestions import meant
from diffusiongemma_jax.training.config_files import load_config

Overrides = list[tuple[str, str]]

_OVERRIDE = re.compile(r"--(no)?config\.([^=]*)(?:=(.*))?", re.DOTALL)


@dataclass(frozen=True)
class Command:
    """One command: its help, its flags, and the function that runs it."""

    summary: str
    examples: Sequence[str]
    define: Callable[[flags.FlagValues], None]
    run: Callable[[flags.FlagValues, Overrides], None]
    required: Sequence[str]
    on_a_mesh: bool = False  # so that a launcher may start it as several processes
    notes: str = ""  # for its help, after the flags

    def help(self, name: str) -> str:
        """What `--help` prints."""
        values = self._flags()
        required = "".join(f"--{flag}=… " for flag in self.required)
        lines = [f"usage: diffusiongemma {name} {required}[FLAGS]", "", self.summary, ""]
        for flag in values:
            text = (values[flag].help or "").partition(";\n")[0]
            lines.append(textwrap.fill(text, 100, initial_indent=f"  --{flag:19} ", subsequent_indent=" " * 24))
        examples = [f"  diffusiongemma {name} {example}" for example in self.examples]
        return "\n".join([*lines, *(["", self.notes] if self.notes else []), "", "examples:", *examples])

    def execute(self, arguments: list[str]) -> None:
        """Parses the flags, loads the plugins, and runs the command."""
        values = self._flags()
        arguments, overrides = _split_overrides(arguments) if "config" in values else (arguments, [])
        try:
            _, *extra = values(["diffusiongemma", *arguments])
        except flags.UnrecognizedFlagError as error:
            raise _unknown_flag(error.flagname, list(values)) from error
        except flags.Error as error:
            raise UsageError(f"{error}. See --help.") from error
        if extra:
            raise UsageError(
                f"Unexpected argument {extra[0]!r}. Flags look like --name=value; quote a value with spaces."
            )
        for flag in self.required:
            if not values[flag].value:
                raise UsageError(f"--{flag} is required, as in: {self.examples[0]}")
        if "JAX_NUM_PROCESSES" in os.environ and self.on_a_mesh:
            _join_processes()  # Before a user's file can touch JAX.
        for file in values.plugin:
            run_user_file(file)
        self.run(values, overrides)

    def _flags(self) -> flags.FlagValues:
        values = flags.FlagValues()
        self.define(values)
        plugin = "A Python file that registers components of your own. May be repeated."
        flags.DEFINE_multi_string("plugin", [], plugin, flag_values=values)
        only_json = "Print only JSON on standard output, one object a line."
        flags.DEFINE_boolean("json", False, only_json, flag_values=values)
        return values


def _unknown_flag(name: str, known: list[str]) -> UsageError:
    """A config key may have been given as a flag, or a flag as a config key."""
    keys = [f"config.{key}" for key in config_keys()] if "config" in known else []
    likely = meant(name.removeprefix("config."), [*known, *keys])
    advice = f"Did you mean '--{likely}'?" if likely else "--help lists the flags."
    return UsageError(f"Unknown flag '--{name}'. {advice}")


def _join_processes() -> None:
    from diffusiongemma_jax.parallel import processes

    processes.join(patience=20)  # One that fails alone should not keep the others' devices for long.
    # The collectives' libraries print there too, so results get a descriptor of their own.
    results = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)
    os.dup2(2, 1)
    sys.stdout = results if processes.is_first() else open(os.devnull, "w", errors="replace")  # noqa: SIM115
    if not processes.is_first():
        logging.getLogger("diffusiongemma_jax").setLevel(logging.WARNING)


def _split_overrides(arguments: list[str]) -> tuple[list[str], Overrides]:
    """Takes out `--config.KEY=VALUE`, `--config.KEY VALUE`, `--config.KEY` and `--noconfig.KEY`."""
    rest = []
    overrides = []
    pending = list(arguments)
    while pending:
        argument = pending.pop(0)
        match = _OVERRIDE.fullmatch(argument)
        if match is None:
            rest.append(argument)
            continue
        negated, key, value = match.groups()
        if value is None:
            has_value = pending and not negated and not pending[0].startswith("--")
            value = pending.pop(0) if has_value else str(not negated)
        overrides.append((key, value))
    return rest, overrides


def command_line(*arguments: str) -> str:
    """A command that the user can paste, whether or not their environment is activated."""
    script = Path(sys.executable).with_name("diffusiongemma")
    if Path(shutil.which("diffusiongemma") or "") == script:
        program = ["diffusiongemma"]
    elif script.exists():
        program = [str(script.relative_to(Path.cwd()) if script.is_relative_to(Path.cwd()) else script)]
    else:
        program = [sys.executable, "-m", "diffusiongemma_jax"]
    return shlex.join([*program, *arguments])


def define_config(values: flags.FlagValues) -> None:
    """The `--config` flag that `train`, `data` and `plan` share."""
    text = (
        f"{', '.join(config_names())}, FILE.py, or a run's config.json. Change any of its keys with --config.KEY=VALUE."
    )
    flags.DEFINE_string("config", None, text, flag_values=values)


def workdir_name(values: flags.FlagValues) -> str:
    """`--workdir`, or by default `runs/NAME`, after the config."""
    if values.workdir == "":
        raise UsageError("--workdir is empty. Give a path, or leave the flag out.")
    return values.workdir or str(Path("runs") / Path(values.config.partition(".py:")[0]).stem)


def define_log_to(values: flags.FlagValues) -> None:
    """The flag that `train` and `sweep` share."""
    text = "Also send the metrics to wandb, mlflow or a writer of your own. May be repeated."
    flags.DEFINE_multi_string("log_to", [], text, flag_values=values)


def configured_settings(values: flags.FlagValues, overrides: Overrides) -> Settings:
    """What `--config` and its overrides ask for."""
    config = load_config(values.config)
    apply_overrides(config, overrides)
    return to_settings(config)
