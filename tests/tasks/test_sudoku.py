import random

import pytest

import diffusiongemma_jax as dg
from diffusiongemma_jax.tasks import Problem, Sudoku
from diffusiongemma_jax.tasks.task import heldout_problems, nth_problem
from tests import reference


@pytest.mark.parametrize(("size", "low", "high", "count"), [(4, 4, 12, 150), (6, 8, 25, 150), (9, 30, 45, 8)])
def test_a_puzzle_has_its_blanks_and_exactly_one_solution(size, low, high, count):
    task, rng = Sudoku(size, low, high), random.Random(0)
    problems = [task.generate(rng) for _ in range(count)]
    for problem in problems:
        assert reference.sudoku_solutions(problem.prompt) == [problem.answer]
        assert task.is_correct(problem, problem.answer) and task.read(problem) == problem
    blanks = {problem.prompt.count("0") for problem in problems}
    assert blanks == set(range(low, high + 1)) if count > 100 else blanks <= set(range(low, high + 1))


def test_the_generator_reaches_every_4x4_grid():
    rng = random.Random(0)
    assert {Sudoku(4, 1, 1).generate(rng).answer for _ in range(5000)} == set(reference.sudoku_solutions("0" * 16))


def test_the_verifier_accepts_exactly_the_solutions():
    puzzle, rng = "1000000000000002", random.Random(0)
    solutions = reference.sudoku_solutions(puzzle)
    grids = reference.sudoku_solutions("0" * 16)
    damaged = [grid[:place] + rng.choice("012345x") + grid[place + 1 :] for grid in solutions for place in range(16)]
    latin_square = "1234214334214312"[:4] + "2341" + "3412" + "4123"
    assert len(solutions) > 1
    for grid in [*grids, *damaged, latin_square, "", solutions[0][:-1], solutions[0] + "1"]:
        assert Sudoku().is_correct(Problem(puzzle, solutions[0]), grid) == (grid in solutions)
    assert not Sudoku().is_correct(Problem("0" * 16), latin_square)


def test_held_out_puzzles_are_never_trained_on_even_where_puzzles_are_few():
    task = Sudoku(4, 1, 1)  # 4,608 puzzles in all
    validation, test = (
        {problem.prompt for problem in heldout_problems(task, split, 200)} for split in ("validation", "test")
    )
    excluded = {nth_problem(task, "train", index).prompt for index in range(100)}
    train = {nth_problem(task, "train", index, seed, excluded).prompt for index in range(2000) for seed in (0, 1)}
    assert len(validation) == len(test) == 200 and len(train) > 2000
    assert not (validation & test or train & (validation | test | excluded))


@pytest.mark.parametrize(
    ("puzzle", "message"),
    [("140432014020000", "leading zeros"), ("5" + "0" * 15, "1 to 4"), ("11" + "0" * 14, "repeat")],
)
def test_a_malformed_puzzle_is_refused(puzzle, message):
    with pytest.raises(ValueError, match=message):
        Sudoku().read(Problem(puzzle))


@pytest.mark.parametrize("arguments", [(5, 1, 2), (4, 3, 13), (6, 9, 8)])
def test_impossible_settings_are_refused(arguments):
    with pytest.raises(dg.UsageError):
        Sudoku(*arguments)


PUZZLE, SOLUTION = "0234341.21434321", "1234341221434321"


@pytest.mark.parametrize(
    "line", [f"7f3a09c1 {PUZZLE}  2.5", f"12,{PUZZLE},{SOLUTION}", f"9876543210987654\t{PUZZLE}", "0234 341. 2143 4321"]
)
def test_the_puzzle_is_found_among_a_lines_fields(line):
    assert Sudoku().read(Problem(line)).prompt == "0234341021434321"


@pytest.mark.parametrize("line", [f"{PUZZLE} {PUZZLE}", f"{PUZZLE[1:]} {SOLUTION}"])
def test_a_line_without_exactly_one_puzzle_is_refused(line):
    with pytest.raises(ValueError, match=r"2 puzzles|leading zeros"):
        Sudoku().read(Problem(line))


def test_a_grid_may_be_marked_or_in_rows():
    problem = Sudoku().read(Problem(PUZZLE))
    for reply in (f"Let me see.\n<answer>\n{SOLUTION}\n</answer>", rf"\boxed{{{SOLUTION}}}", "1234\n3412\n2143\n4321"):
        assert Sudoku().is_correct(problem, reply)
    assert [Sudoku(*task).can_generate(problem) for task in ((4, 1, 2), (4, 3, 5), (6, 1, 2))] == [True, False, False]
