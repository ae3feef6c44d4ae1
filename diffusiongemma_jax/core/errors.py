"""The errors that the command line reports without a traceback."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """A mistake that the user can mend. The message names the cause and the fix; the exit code is 2."""


class NonFiniteError(FloatingPointError):
    """A model produced NaN or infinity. The exit code is 1."""


class PointsFailed(Exception):
    """A sweep or a suite finished, and wrote its results, without some of its points. The exit code is 1."""


def unknown(what: str, name: str, known: Iterable[str], hint: str = "") -> UsageError:
    """The error for a name that is not among `known`, with the nearest spelling if one is near."""
    choices = sorted(known)
    close = difflib.get_close_matches(name, choices, n=1, cutoff=0.75)
    advice = f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(choices) or '(none)'}."
    return UsageError(f"Unknown {what} {name!r}. {advice} {hint}".rstrip())


def brief(error: BaseException, limit: int = 160) -> str:
    """The start of a library's error, short enough to quote in one of ours."""
    line = next(iter(str(error).strip().splitlines()), type(error).__name__)
    return line if len(line) <= limit else line[:limit] + "…"
