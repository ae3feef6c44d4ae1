"""Writes the prompts of the open-chat run: `chat_train.jsonl`, with prompts alone, and `chat_test.jsonl`.

python experiments/conversion/chat_prompts.py instruction-data.json GSM8K_TRAIN.jsonl
"""

import json
import random
import sys
from pathlib import Path

HELD_OUT = 32  # from each source


def write(path: str, records: list[dict[str, str]]) -> None:
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")


def main(instructions_file: str, gsm8k_file: str) -> None:
    instructions = {
        f"{record['instruction']}\n\n{record['input']}".strip(): record["output"]
        for record in json.loads(Path(instructions_file).read_text(encoding="utf-8"))
    }
    with open(gsm8k_file, encoding="utf-8") as lines:
        questions = {record["question"]: record["answer"] for record in map(json.loads, lines)}

    train, test = [], []
    for source in (instructions, questions):
        prompts = random.Random(0).sample(list(source), len(source))
        test += [{"prompt": prompt, "response": source[prompt]} for prompt in prompts[:HELD_OUT]]
        train += [{"prompt": prompt} for prompt in prompts[HELD_OUT:]]
    write("chat_train.jsonl", train)
    write("chat_test.jsonl", test)


if __name__ == "__main__":
    main(*sys.argv[1:])
