"""Compares two formulas with math-verify, in a process whose time and memory are limited.

SymPy can work for ever on a few characters, in compiled code that no signal handler interrupts. math-verify's own
time limit is an alarm, which fails off the main thread and cancels a reward's. So it runs in `symbolic_worker`.
"""

import functools
import itertools
import os
import re
import signal
from collections.abc import Callable

from diffusiongemma_jax.core.workers import Worker, WorkerFailed
from diffusiongemma_jax.tasks.formulas import are_same_time, are_same_words, without_text_commands
from diffusiongemma_jax.tasks.numbers import without_unit

_DEEPEST = 16  # brackets within brackets
# SymPy's path through a problem depends on the order of sets. No module is to be found in the working directory.
_ENVIRONMENT = {"PYTHONHASHSEED": "0", "PYTHONSAFEPATH": "1"}
# How a worker ends when a formula passes its limits.
_OVER_THE_LIMIT = {-signal.SIGPROF, -signal.SIGSEGV, -signal.SIGABRT} if hasattr(signal, "SIGPROF") else {1}
_BASE = re.compile(r"\d+_\{?(\d+)\}?")

_idle: list[Worker] = []  # A worker is taken out of this list while it is asked, so threads need no lock.


@functools.lru_cache(maxsize=4096)
def are_equal(expected: str, found: str) -> bool:
    """Whether two tidy formulas have the same value. One that cannot be compared within the limits has not."""
    if _as_text(expected) == _as_text(found):
        return True
    for are_same in (are_same_time, are_same_words):
        verdict = are_same(expected, found)
        if verdict is not None:
            return verdict
    expected = _for_the_parser(expected)
    found = _for_the_parser(found)
    if _as_text(expected) == _as_text(found):
        return True
    depths = itertools.accumulate((character in "([{") - (character in ")]}") for character in found)
    if max(depths, default=0) > _DEEPEST:
        return False
    if re.fullmatch(r"[\d.]+(?: [\d.]+)+", found):  # The parser would add `2 3` up.
        return False
    bases = [_BASE.fullmatch(one) for one in (expected, found)]
    if bases[1] and (not bases[0] or bases[0][1] != bases[1][1]):  # It would read 21_3 as 21.
        return False
    return _ask(expected, found)


def _for_the_parser(formula: str) -> str:
    """Without units, and with the products written out that the parser would take for mixed numbers, as in 2(3)."""
    formula = without_unit(formula)
    formula = re.sub(r"\\varnothing|∅|\\\{ ?\\\}", r"\\emptyset", formula)
    formula = re.sub(r"((?<![\w^])\d+|\)) ?\((?=\d|\\frac)", r"\1\\cdot(", formula)
    formula = re.sub(r"√ ?(?:(\w+)|\(([^()]*)\))", r"\\sqrt{\1\2}", formula)
    return re.sub(r"π|(?<![\\A-Za-z])pi\b", r"\\pi ", formula).replace("×", "\\times ").replace("÷", "/").strip()


def _as_text(formula: str) -> str:
    """A word is the same in either case, and a choice such as (B) with or without its brackets."""
    text = without_text_commands(formula)
    text = re.sub(r"(?<!\d) | (?!\d)", "", re.sub(r"^\(([A-Z])\)$", r"\1", text))
    return text.casefold() if text.isalpha() and len(text) > 1 else text


def _ask(expected: str, found: str) -> bool:
    try:
        worker = _idle.pop()
    except IndexError:
        worker = Worker(_set_up, _ENVIRONMENT)
    try:
        for _ in range(2):  # Something else may have killed the first process, which says nothing about the reply.
            try:
                return worker.call(expected, found)
            except WorkerFailed as failure:
                if failure.exit_code is None:
                    raise
                if failure.exit_code in _OVER_THE_LIMIT:
                    return False
        raise OSError("The process that compares formulas ended twice without an answer.")
    finally:
        _idle.append(worker)


def _set_up() -> Callable[[str, str], bool]:
    from diffusiongemma_jax.tasks import symbolic_worker

    return symbolic_worker.set_up()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)
