"""Results for people to read."""

import math
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from diffusiongemma_jax.core.errors import printable
from diffusiongemma_jax.tasks.sudoku import BOXES

_MOST_SHOWN = 4000  # characters of a document
_TEXT_SCORES = (
    *("bits_per_byte", "ar_bits_per_byte"),
    *(f"{kind}_{measure}" for kind in ("sample", "reference") for measure in ("perplexity", "entropy")),
)


def print_example(title: str, prompt: str, supervised: str) -> None:
    """The supervised span is between ⟦ and ⟧, and in colour on a terminal."""
    shown = supervised if len(supervised) <= _MOST_SHOWN else f"{supervised[: _MOST_SHOWN - 200]} … {supervised[-200:]}"
    colour, plain = ("\x1b[32m", "\x1b[0m") if sys.stdout.isatty() and not os.environ.get("NO_COLOR") else ("", "")
    print(f"── {printable(title)}\n{printable(prompt)}{colour}⟦{printable(shown)}⟧{plain}\n")


def scores_table(scores: Mapping[str, Any]) -> str:
    def within(key: str, form: str) -> str:
        interval = scores.get(f"{key}_ci95")
        ends = f" (95% interval {interval[0]:{form}} to {interval[1]:{form}})" if interval else ""
        return f"{scores[key]:{form}}{ends}"

    rows = {}
    if scores["accuracy"] is not None:
        rows["accuracy"] = within("accuracy", ".1%").replace(" (", f" of {scores['n']} (")
    if "mean_score" in scores:
        rows["mean score"] = f"{scores['mean_score']:.3f}"
    if scores.get("trained_on"):
        rows["not new"] = f"{scores['trained_on']:,} of the {scores['n']:,} are among what this run was trained on"
    if scores.get("length_rate") and scores["accuracy"] is not None:
        rows["cut off"] = f"{scores['length_rate']:.1%} of the replies, by max_new_tokens"
    rows |= {key.replace("_at_", "@"): within(key, ".1%") for key in scores if key.startswith("pass_at_")}
    rows |= {key.replace("_", " "): within(key, ".3f") for key in _TEXT_SCORES if key in scores}
    rows |= {
        "effective steps": within("effective_steps", ".2f"),
        "loop rate": f"{scores['loop_rate']:.1%}",
        "tokens per forward": within("tokens_per_forward", ".2f"),
        "mean tokens": f"{scores['mean_tokens']:.1f}",
        "tokens per second": f"{scores['tokens_per_second']:,.0f} (not counting {scores['prefill_seconds']:.1f} s of "
        f"prefill and {scores['compile_seconds']:.1f} s of compilation)",
    }
    lines = [f"{name:22}{value}" for name, value in rows.items()]
    levels = scores.get("by_difficulty", [])
    if len(levels) > 1:
        lines.append(f"\n{'difficulty':22}{'n':>6}{'accuracy':>10}{'steps':>8}{'loops':>8}")
        for one in levels:
            name = printable(str(one["difficulty"]))[:21]
            accuracy = f"{one['accuracy']:.1%}" if "accuracy" in one else ""
            lines.append(f"{name:22}{one['n']:6}{accuracy:>10}{one['effective_steps']:8.2f}{one['loop_rate']:8.1%}")
    return "\n".join(lines)


def columns(lines: Sequence[Sequence[str]]) -> str:
    cells = [[printable(" ".join(cell.split())) for cell in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def print_sudoku_steps(puzzle: str, grids: Sequence[tuple[str, str]]) -> None:
    """The puzzle, then each titled grid. A space in a grid is a cell that the sampler has not accepted."""
    import rich.columns
    import rich.console
    import rich.text

    size = math.isqrt(len(puzzle))
    height, width = BOXES[size]

    def draw(title: str, cells: str) -> rich.text.Text:
        text = rich.text.Text(title + "\n")
        for place, (cell, clue) in enumerate(zip(cells.ljust(len(puzzle)), puzzle, strict=False)):
            row, column = divmod(place, size)
            digit = "." if cell in " 0" else cell if cell in "123456789" else "?"
            text.append(digit, "" if clue != "0" else "dim" if digit == "." else "bold green")
            if column + 1 < size:
                text.append("  " if (column + 1) % width == 0 else " ")
            else:
                text.append("\n\n" if (row + 1) % height == 0 and row + 1 < size else "\n")
        return text

    panels = [draw("puzzle", puzzle), *(draw(title, cells) for title, cells in grids)]
    rich.console.Console().print(rich.columns.Columns(panels, padding=(0, 4)))
