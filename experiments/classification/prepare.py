"""Writes Banking77 as `train.jsonl`, `heldout.jsonl` and `test.jsonl`, with each intent's name in plain words."""

import argparse
import csv
import json
import random
from pathlib import Path

HELDOUT = 500


def shuffled_records(path: Path) -> list[dict[str, str]]:
    """The files are in order of intent. Once shuffled, their first rows are a random sample."""
    with path.open(newline="", encoding="utf-8") as file:
        records = [
            {"prompt": row["text"].strip(), "response": row["category"].lower().rstrip("?").replace("_", " ")}
            for row in csv.DictReader(file)
        ]
    random.Random(0).shuffle(records)
    return records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    train, test = shuffled_records(args.train), shuffled_records(args.test)
    scored = {record["prompt"].lower() for record in train[:HELDOUT] + test}
    kept = [record for record in train[HELDOUT:] if record["prompt"].lower() not in scored]
    args.folder.mkdir(parents=True, exist_ok=True)
    for name, records in {"train": kept, "heldout": train[:HELDOUT], "test": test}.items():
        (args.folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        print(f"{name}: {len(records):,}")


if __name__ == "__main__":
    main()
