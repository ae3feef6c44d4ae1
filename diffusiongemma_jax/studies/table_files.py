"""Tables as CSV and as LaTeX. In both, the user's text stays text."""

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from diffusiongemma_jax.core.errors import printable

_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")
_LATEX = str.maketrans(
    {
        **{character: "\\" + character for character in "&%$#_{}"},
        **{character: f"{{{character}}}" for character in "[]*"},  # At a row's start, `\\` would take them as its own.
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)
_MINUS = re.compile(r"(?<![^ (])-(?=\d)")


def as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    widest_first = sorted(rows, key=len, reverse=True)
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in widest_first for key in row)) or ["name"])
    writer.writerow({key: _cell(key) for key in writer.fieldnames})
    writer.writerows({key: _cell(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def _cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    if isinstance(value, str):
        value = printable(value)
        return "'" + value if value.lstrip().startswith(_FORMULA_STARTS) else value
    if isinstance(value, float):
        return float(f"{value:.10g}")
    return json.dumps(value) if isinstance(value, list | tuple | dict) else value


def as_latex(lines: Sequence[Sequence[str]]) -> str:
    """A `tabular` for the `booktabs` package, from a header and rows whose second column is a name."""
    header, *rows = (" & ".join(map(_latex_cell, line)) + r" \\" for line in lines)
    columns = "rl" + "r" * (len(lines[0]) - 2)
    parts = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*parts, r"\end{tabular}", ""])


def _latex_cell(text: str) -> str:
    return _MINUS.sub("$-$", printable(" ".join(text.split())).translate(_LATEX))
