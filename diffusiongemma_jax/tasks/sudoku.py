"""Sudoku. A prompt is the grid's digits in one line with 0 for a blank, and the reply is the solved grid."""

import functools
import math
import random
import re
from dataclasses import dataclass
from typing import Literal

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.core.schema import bounded
from diffusiongemma_jax.tasks.marks import Marked, marked_answers
from diffusiongemma_jax.tasks.task import Problem

BOXES = {4: (2, 2), 6: (2, 3), 9: (3, 3)}  # rows and columns of a box, by the grid's size
# Past these, random digging seldom or never finds a puzzle with one solution.
_MOST_BLANKS = {4: 12, 6: 26, 9: 57}


@functools.cache
def _units(size: int) -> tuple[tuple[int, int, int], ...]:
    """Each cell's row, column and box, numbered in one sequence."""
    height, width = BOXES[size]
    cells = (divmod(cell, size) for cell in range(size * size))
    return tuple((row, size + column, 2 * size + row // height * height + column // width) for row, column in cells)


class _Grid:
    """A grid under search, with the digits that each unit holds as a bit mask."""

    def __init__(self, size: int) -> None:
        self.digits = range(1, size + 1)
        self.all_digits = (2 << size) - 2
        self.units = _units(size)
        self.cells = [0] * size * size
        self.used = [0] * 3 * size

    def put(self, cell: int, digit: int) -> None:
        change = (1 << self.cells[cell] ^ 1 << digit) & self.all_digits
        self.cells[cell] = digit
        for unit in self.units[cell]:
            self.used[unit] ^= change

    def options(self, cell: int) -> int:
        row, column, box = self.units[cell]
        return self.all_digits & ~(self.used[row] | self.used[column] | self.used[box])

    def fill(self, rng: random.Random, cell: int = 0) -> bool:
        """Completes the grid by backtracking in random order, which can reach every solved grid."""
        if cell == len(self.cells):
            return True
        options = self.options(cell)
        digits = [digit for digit in self.digits if options >> digit & 1]
        rng.shuffle(digits)
        for digit in digits:
            self.put(cell, digit)
            if self.fill(rng, cell + 1):
                return True
        self.put(cell, 0)
        return False

    def solvable(self, cell: int, options: int, blanks: list[int]) -> bool:
        """Whether one of `options` in `cell` leads to a solution of `blanks`. The grid is left as it was."""
        for digit in self.digits:
            if options >> digit & 1:
                if not blanks:
                    return True
                self.put(cell, digit)
                tightest = min(blanks, key=lambda blank: self.options(blank).bit_count())
                others = [blank for blank in blanks if blank != tightest]
                solved = self.solvable(tightest, self.options(tightest), others)
                self.put(cell, 0)
                if solved:
                    return True
        return False

    def dig(self, rng: random.Random, count: int) -> bool:
        """Blanks `count` random cells, skipping any that would allow a second solution."""
        blanks: list[int] = []
        for cell in rng.sample(range(len(self.cells)), len(self.cells)):
            digit = self.cells[cell]
            self.put(cell, 0)
            if self.solvable(cell, self.options(cell) & ~(1 << digit), blanks):
                self.put(cell, digit)
            else:
                blanks.append(cell)
                if len(blanks) == count:
                    return True
        return False

    def __str__(self) -> str:
        return "".join(map(str, self.cells))


def _has_repeats(grid: str) -> bool:
    units = _units(math.isqrt(len(grid)))
    placed = [(unit, digit) for digit, cell in zip(grid, units, strict=True) if digit != "0" for unit in cell]
    return len(set(placed)) < len(placed)


def _puzzle_in(line: str) -> str:
    """The field that is a grid with blanks; a full grid beside it is its solution. Otherwise all of the line."""
    fields = re.split(r"""[\s,;:|"]+""", line.replace(".", "0"))
    grids = [field for field in fields if len(field) in (16, 36, 81) and field.isdecimal()]
    puzzles = [grid for grid in grids if "0" in grid and int(max(grid)) ** 2 <= len(grid)]
    if len(puzzles) > 1:
        raise ValueError(f"{line[:90]!r} holds {len(puzzles)} puzzles. Give one a line")
    return puzzles[0] if puzzles else "".join(line.split()).replace(".", "0")


@register("task", "sudoku")
@dataclass(frozen=True)
class Sudoku:
    """Generates puzzles with exactly one solution. Reads and checks puzzles of any of the three sizes."""

    size: int = 6
    min_blanks: int = bounded(8, at_least=1)
    max_blanks: int = bounded(18, at_least=1)

    def __post_init__(self) -> None:
        if self.size not in BOXES:
            raise UsageError(f"A Sudoku's size is 4, 6 or 9, not {self.size}.")
        if not self.min_blanks <= self.max_blanks <= _MOST_BLANKS[self.size]:
            raise UsageError(
                f"A Sudoku of size {self.size} needs min_blanks ≤ max_blanks ≤ {_MOST_BLANKS[self.size]}, "
                f"not {self.min_blanks} and {self.max_blanks}."
            )

    def generate(self, rng: random.Random) -> Problem:
        blanks = rng.randint(self.min_blanks, self.max_blanks)
        while True:
            grid = _Grid(self.size)
            grid.fill(rng)
            solution = str(grid)
            if grid.dig(rng, blanks):
                return Problem(str(grid), solution)

    def read(self, problem: Problem) -> Problem:
        """The prompt is the grid, or a line of fields of which one is the grid, such as `id puzzle rating`."""
        puzzle = _puzzle_in(problem.prompt)
        size = math.isqrt(len(puzzle))
        if size not in BOXES or size * size != len(puzzle):
            raise ValueError(
                f"a Sudoku has 16, 36 or 81 cells, and {problem.prompt[:90]!r} has {len(puzzle)} "
                "(a spreadsheet drops leading zeros and rounds long numbers unless the column is text)"
            )
        if not set(puzzle) <= set("0123456789"[: size + 1]):
            raise ValueError(f"a {size}×{size} Sudoku has the digits 1 to {size}, and 0 or . for a blank: {puzzle!r}")
        if _has_repeats(puzzle):
            raise ValueError(f"the clues of {puzzle} repeat a digit in a row, a column or a box")
        return Problem(puzzle, problem.answer and "".join(problem.answer.split()))

    def is_correct(self, problem: Problem, reply: str) -> bool:
        """Checks the rules and the clues, never a stored answer: a puzzle from elsewhere may have several."""
        puzzle = problem.prompt
        grid = "".join(next(marked_answers(reply, hashes=False), Marked(reply)).text.split())
        return (
            len(grid) == len(puzzle)
            and set(grid) <= set("123456789"[: math.isqrt(len(puzzle))])
            and all(clue in ("0", digit) for clue, digit in zip(puzzle, grid, strict=True))
            and not _has_repeats(grid)
        )

    def canonical(self, problem: Problem) -> str:
        """The digits, with 0 for a blank."""
        return _puzzle_in(problem.prompt)

    def can_generate(self, problem: Problem) -> bool:
        """By its size and its blanks."""
        puzzle = self.canonical(problem)
        return len(puzzle) == self.size**2 and self.min_blanks <= puzzle.count("0") <= self.max_blanks

    def difficulty(self, problem: Problem) -> int:
        """The blanks."""
        return problem.prompt.count("0")


@register("task", "sudoku4")
@dataclass(frozen=True)
class Sudoku4(Sudoku):
    size: Literal[4] = 4
    min_blanks: int = bounded(4, at_least=1)
    max_blanks: int = bounded(11, at_least=1)


@register("task", "sudoku6")
@dataclass(frozen=True)
class Sudoku6(Sudoku):
    size: Literal[6] = 6


@register("task", "sudoku9")
@dataclass(frozen=True)
class Sudoku9(Sudoku):
    size: Literal[9] = 9
    min_blanks: int = bounded(30, at_least=1)
    max_blanks: int = bounded(51, at_least=1)
