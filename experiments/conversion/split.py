"""Deals a training file's lines at random: half to the conversion, 256 to validation, and the rest to stage two.

python experiments/conversion/split.py FILE FOLDER
"""

import random
import sys
from pathlib import Path

VALIDATION = 256


def main(file: Path, folder: Path) -> None:
    lines = sorted(set(file.read_text(encoding="utf-8").splitlines()))
    random.Random(0).shuffle(lines)
    half = len(lines) // 2
    parts = {"convert": lines[:half], "validation": lines[half:][:VALIDATION], "stage_two": lines[half:][VALIDATION:]}
    for name, part in parts.items():
        (folder / f"{name}.jsonl").write_text("\n".join(part) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
