"""Times a Sudoku run on mixed easy and hard puzzles, with slots refilled and with whole batches: `slots.py RUN`."""

import json
import sys

import diffusiongemma_jax as dg
from diffusiongemma_jax.tasks import Sudoku
from diffusiongemma_jax.tasks.task import heldout_problems

ROWS, PUZZLES = 8, 512


def main(run: str) -> None:
    lm, task = dg.load(run), Sudoku(size=6, min_blanks=8, max_blanks=25)
    prompts = [problem.prompt for problem in heldout_problems(task, "test", PUZZLES)]
    # A call with no more prompts than rows has none to refill with, and so waits for its slowest.
    for name, size in (("refilled", PUZZLES), ("whole batches", ROWS)) * 2:
        timings = [lm.generate_timed(prompts[at : at + size], batch_size=ROWS)[1] for at in range(0, PUZZLES, size)]
        live, computed = sum(one.live_rows for one in timings), sum(one.computed_rows for one in timings)
        seconds = sum(one.decode_seconds for one in timings)
        print(json.dumps({"slots": name, "live_rows": live, "live_share": live / computed, "seconds": seconds}))


if __name__ == "__main__":
    main(sys.argv[1])
