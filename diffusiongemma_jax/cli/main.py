"""`diffusiongemma COMMAND`: parses flags, and turns errors into short messages and exit codes."""

import io
import logging
import os
import sys
from collections.abc import Sequence

from diffusiongemma_jax import __version__
from diffusiongemma_jax.cli import (
    bench,
    chat,
    classify,
    data,
    evaluate,
    export,
    plan,
    report,
    sample,
    serve,
    sweep,
    train,
)
from diffusiongemma_jax.cli.allocator import reuse_freed_memory
from diffusiongemma_jax.cli.arguments import Command
from diffusiongemma_jax.core.errors import NonFiniteError, PointsFailed, UsageError, brief, printable, unknown
from diffusiongemma_jax.core.memory import claim_device_memory

COMMANDS: dict[str, Command] = {
    "train": train.COMMAND,
    "sample": sample.COMMAND,
    "classify": classify.COMMAND,
    "chat": chat.COMMAND,
    "serve": serve.COMMAND,
    "eval": evaluate.COMMAND,
    "data": data.COMMAND,
    "export": export.COMMAND,
    "sweep": sweep.COMMAND,
    "report": report.COMMAND,
    "plan": plan.COMMAND,
    "bench": bench.COMMAND,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit code: 2 for a user's mistake, and 1 for any other known failure."""
    reuse_freed_memory()
    claim_device_memory()
    _log_to_stderr()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model may write what the locale cannot show.
    try:
        _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except UsageError as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return 2
    except BrokenPipeError:  # As with `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (NonFiniteError, OSError, PointsFailed) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return 1
    except RuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        advice = "Use a smaller batch, a larger mesh or quantisation; in training, train.microbatches or train.remat."
        print(f"error: Out of memory ({brief(error)}). {advice}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0


def _dispatch(arguments: list[str]) -> None:
    if not arguments:
        raise UsageError(f"Name a command: {', '.join(COMMANDS)}. `diffusiongemma --help` describes them.")
    name, *rest = arguments
    if name in ("-h", "--help", "help"):
        listed = "\n".join(f"  {name:10}{command.summary}" for name, command in COMMANDS.items())
        print(f"usage: diffusiongemma COMMAND [FLAGS]\n\n{listed}\n\n`diffusiongemma COMMAND --help` gives its flags.")
        print(f"\nexample:\n  diffusiongemma train {train.COMMAND.examples[0]}")
    elif name == "--version":
        print(__version__)
    elif name not in COMMANDS:
        raise unknown("command", name, COMMANDS)
    elif {"-h", "--help"} & set(rest):
        print(COMMANDS[name].help(name))
    else:
        COMMANDS[name].execute(rest)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because the progress bar replaces sys.stderr to print above itself.
        level = "warning: " if record.levelno >= logging.WARNING else ""
        print(level + printable(record.getMessage()), file=sys.stderr)


def _log_to_stderr() -> None:
    logger = logging.getLogger("diffusiongemma_jax")
    logger.handlers = [_StderrHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax and Grain narrate there, and repeat what they raise.
