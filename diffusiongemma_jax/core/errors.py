"""The errors that the command line reports without a traceback, and how any text is made safe to show."""

import re
from collections.abc import Iterable

from diffusiongemma_jax.core.suggestions import meant

# Control characters but for tab and newline, lone surrogates, and the two non-characters that XML forbids.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


class UsageError(ValueError):
    """A mistake that the user can mend. The message names the cause and the fix; the exit code is 2."""


class NonFiniteError(FloatingPointError):
    """A model produced NaN or infinity. The exit code is 1."""


class PointsFailed(Exception):
    """A sweep or a suite finished, and wrote its results, without some of its points. The exit code is 1."""


def unknown(what: str, name: str, known: Iterable[str], hint: str = "") -> UsageError:
    """The error for a name that is not among `known`, with the one that was likely meant."""
    choices = sorted(known)
    close = meant(name, choices)
    advice = f"Did you mean {close!r}?" if close else f"Choose from: {', '.join(choices) or '(none)'}."
    return UsageError(f"Unknown {what} {name!r}. {advice} {hint}".rstrip())


def brief(error: BaseException, limit: int = 160) -> str:
    """The start of a library's error, short enough to quote in one of ours."""
    line = next(iter(str(error).strip().splitlines()), type(error).__name__)
    return line if len(line) <= limit else line[:limit] + "…"


def printable(text: str) -> str:
    """Spells out the characters that would drive a terminal or break an SVG."""
    return _UNPRINTABLE.sub(_spelt, text)


def _spelt(match: re.Match[str]) -> str:
    code = ord(match[0])
    return f"\\x{code:02x}" if code < 0x100 else f"\\u{code:04x}"
