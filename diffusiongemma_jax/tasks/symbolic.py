"""Compares two formulas with math-verify, in a process whose time and memory are limited.

SymPy can work for ever on a few characters, in compiled code that no signal handler interrupts. math-verify's own
time limit is an alarm, which fails off the main thread and cancels a reward's. So it runs in `symbolic_worker`.
"""

import atexit
import contextlib
import functools
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.tasks.formulas import are_same_time, are_same_words, without_text_commands
from diffusiongemma_jax.tasks.numbers import without_unit

_DEEPEST = 16  # brackets within brackets
_PROGRAM = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); from {__name__}_worker import serve; serve()"
# How a worker ends when a formula passes its limits.
_OVER_THE_LIMIT = {-signal.SIGPROF, -signal.SIGSEGV, -signal.SIGABRT} if hasattr(signal, "SIGPROF") else {1}
_BASE = re.compile(r"\d+_\{?(\d+)\}?")

# A worker is taken out of this list while it is asked, and put back only once it has answered. So threads need no
# lock, and a call that is interrupted leaves no answer behind for the next to read.
_idle: list[subprocess.Popen[str]] = []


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
    if _depth(found) > _DEEPEST or re.fullmatch(r"[\d.]+(?: [\d.]+)+", found):  # The parser would add `2 3` up.
        return False
    bases = [_BASE.fullmatch(one) for one in (expected, found)]
    if bases[1] and (not bases[0] or bases[0][1] != bases[1][1]):  # It would read 21_3 as 21.
        return False
    for _ in range(2):  # Something else may have killed the first, which says nothing about the reply.
        verdict = _ask(json.dumps([expected, found]))
        if verdict is not None:
            return verdict
    raise OSError("The process that compares formulas ended twice without an answer.")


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


def _depth(formula: str) -> int:
    depth = deepest = 0
    for character in formula:
        depth += (character in "([{") - (character in ")]}")
        deepest = max(deepest, depth)
    return deepest


def _ask(request: str) -> bool | None:
    """None if the worker ended for any reason but its limits."""
    try:
        worker = _idle.pop()
    except IndexError:
        worker = _start()
    assert worker.stdin and worker.stdout
    answer = ""
    try:
        with contextlib.suppress(BrokenPipeError):
            print(request, file=worker.stdin, flush=True)
            answer = worker.stdout.readline()
        if not answer:
            return False if worker.wait() in _OVER_THE_LIMIT else None
    finally:
        if not answer:
            _close(worker)
    _idle.append(worker)
    return json.loads(answer)


def _start() -> subprocess.Popen[str]:
    if importlib.util.find_spec("math_verify") is None:
        raise UsageError("Judging a formula needs math-verify. Install it with `pip install math-verify`.")
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _PROGRAM, json.dumps(sys.path, default=str)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONHASHSEED": "0"},  # SymPy's path through a problem depends on the order of sets.
        start_new_session=True,  # Ctrl-C does not reach it, so a training step can finish.
    )


def _close(worker: subprocess.Popen[str]) -> None:
    worker.kill()
    worker.wait()
    for pipe in filter(None, (worker.stdin, worker.stdout)):
        with contextlib.suppress(OSError):
            pipe.close()


@atexit.register
def _close_all() -> None:
    while _idle:
        _close(_idle.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)
