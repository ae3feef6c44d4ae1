"""Writes sums of six digits, modulo 5, with and without their working: `write_sums.py FOLDER`."""

import itertools
import json
import random
import sys
from pathlib import Path

DIGITS, BASE, TEST_PROBLEMS = 6, 5, 512


def record(digits: tuple[int, ...], rng: random.Random) -> dict[str, str]:
    """Half have a thought, which is the running sums. Half of those write them out a second time, to no purpose."""
    sums = "".join(str(total % BASE) for total in itertools.accumulate(digits))
    thought = rng.choice(["", "", sums, f"{sums} {sums}"])
    return {"prompt": "".join(map(str, digits)), "thought": thought, "response": sums[-1]}


def main(folder: Path) -> None:
    folder.mkdir(parents=True)
    rng = random.Random(0)
    records = [record(digits, rng) for digits in itertools.product(range(BASE), repeat=DIGITS)]
    rng.shuffle(records)
    for split, part in {"test": records[:TEST_PROBLEMS], "train": records[TEST_PROBLEMS:]}.items():
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(one) + "\n" for one in part))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
