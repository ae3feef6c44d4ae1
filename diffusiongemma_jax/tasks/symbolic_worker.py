"""math-verify, with limits on its time and memory and on what it may evaluate. Only a worker imports this module."""

import contextlib
import faulthandler
import logging
import re
import signal
from collections.abc import Callable
from typing import Any

import math_verify
import sympy
import sympy.physics.units  # `simplify` imports it, and it parses strings of its own, which is forbidden later.
from sympy.parsing import sympy_parser

from diffusiongemma_jax.tasks.formulas import list_items

CPU_SECONDS = 3.0  # for one comparison; time spent waiting for a core does not count
MEMORY_BYTES = 1 << 30

_LARGEST_EXPONENT = 100_000
_LARGEST_FACTORIAL = 10_000
# LaTeX alone: the other kind of extraction hands text to `parse_expr`. Its list of units would turn 2ab into 2.
_LATEX = math_verify.LatexExtractionConfig(
    boxed_match_priority=0,
    normalization_config=math_verify.LatexNormalizationConfig(malformed_operators=True, nits=True, units=False),
)


def set_up() -> Callable[[str, str], bool]:
    """Limits this process, and gives the function that it is to serve."""
    logging.disable()  # math-verify warns that its own time limit is off.
    forbid_evaluating_text()
    with contextlib.suppress(ImportError, ValueError):  # Windows has no such limit, and macOS may refuse it.
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    compare(r"\frac{x}{2}", r"\sqrt{x}")  # The first comparison imports much, which must not count against a reply.
    return _compare_in_time


def _compare_in_time(expected: str, found: str) -> bool:
    """The kernel ends the process, whatever code it is in. Windows has only the wall clock for that."""
    if not hasattr(signal, "SIGPROF"):
        faulthandler.dump_traceback_later(5 * CPU_SECONDS, exit=True)  # The worker cancels it after the call.
        return compare(expected, found)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    verdict = compare(expected, found)
    signal.setitimer(signal.ITIMER_PROF, 0)
    return verdict


def compare(expected: str, found: str) -> bool:
    """math-verify's verdict. It reads a list as a set, so the items that repeat are counted here."""
    if not _are_equal(expected, found):
        return False
    wanted = list_items(expected)
    given = list_items(found)
    if len(set(wanted)) == len(wanted) and len(set(given)) == len(given):
        return True
    return all(_count(item, wanted) == _count(item, given) for item in set(wanted))


def _count(item: str, items: list[str]) -> int:
    return sum(item == other or _are_equal(item, other) for other in items)


def _are_equal(expected: str, found: str) -> bool:
    """From the same state whatever was compared before."""
    sympy.core.cache.clear_cache()
    sympy.core.random.seed(0)
    gold = _parse(expected)
    given = _parse(found)
    if any(map(_is_huge, given)):
        return gold[:1] == given[:1]
    if gold and given and "%" not in expected + found and _are_far_apart(gold[0], given[0]):
        return False
    return math_verify.verify(gold, given, allow_set_relation_comp=True, timeout_seconds=None)


def forbid_evaluating_text() -> None:
    """SymPy turns a string into an expression with Python's `eval`, and the LaTeX parser gives it every numeral.

    `sympify` looks `parse_expr` up at each call, so it gets one that reads numerals and nothing else. Whatever
    imported the original by name ends in `eval_expr`.
    """

    def numeral(text: str, *_: Any, **__: Any) -> sympy.Number:
        if re.fullmatch(r"[-+]?[0-9]+(?:/[0-9]+)?", text):
            return sympy.Rational(*map(int, text.split("/")))
        if re.fullmatch(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,4})?", text):
            return sympy.Float(text)
        return refuse(text)

    def refuse(text: Any, *_: Any, **__: Any) -> Any:
        raise sympy.SympifyError(text)

    sympy_parser.parse_expr = numeral
    sympy_parser.eval_expr = refuse


def _parse(formula: str) -> list[Any]:
    """The expression if it parses, and then its normalised text."""
    return math_verify.parse(f"\\boxed{{{formula}}}", [_LATEX], extraction_mode="first_match", parsing_timeout=None)


def _is_huge(expression: Any) -> bool:
    """Whether it holds a power or a factorial that is not worth working out. The inner ones are looked at first."""
    if not isinstance(expression, sympy.Basic):
        return False
    for node in sympy.postorder_traversal(expression):
        if isinstance(node, sympy.Pow | sympy.factorial):
            limit = _LARGEST_EXPONENT if isinstance(node, sympy.Pow) else _LARGEST_FACTORIAL
            with contextlib.suppress(Exception):  # It is no number.
                if abs(node.args[-1].evalf(3)) > limit:
                    return True
    return False


def _are_far_apart(gold: Any, given: Any) -> bool:
    """math-verify rounds to a number of decimal places, and so takes 2^{-99} for 2^{-98}."""
    if not all(isinstance(one, sympy.Expr) and one.is_number for one in (gold, given)):
        return False
    try:
        return bool(gold != 0 and abs((given / gold).evalf() - 1) > 1e-3)
    except Exception:  # It has no finite value.
        return False
