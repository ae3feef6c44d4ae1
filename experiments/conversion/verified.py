"""Has a converted model answer a file's prompts, and keeps those of its replies that the reward passes.

    python experiments/conversion/verified.py RUN FILE KEPT_FILE [--limit N]

The file's replies only score the model's own.
"""

import argparse
import json
from pathlib import Path

import diffusiongemma_jax as dg
from diffusiongemma_jax.cli.allocator import reuse_freed_memory
from diffusiongemma_jax.data.reader import Reader
from diffusiongemma_jax.tasks import ExactMatch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("file")
    parser.add_argument("kept_file", type=Path)
    parser.add_argument("--limit", type=int, help="answers this many prompts, from the top of the file")
    arguments = parser.parse_args()
    reuse_freed_memory()

    problems = [record.problem for record in Reader("eval").all_records(arguments.file)][: arguments.limit]
    lm = dg.load(arguments.run, dtype="float32")
    # A large batch is bound by arithmetic, of which AR mode does the least.
    outputs = lm.generate([problem.prompt for problem in problems], mode="ar", max_new_tokens=72, batch_size=32)
    kept = [
        json.dumps({"prompt": problem.prompt, "response": output.text})
        for problem, output in zip(problems, outputs, strict=True)
        if ExactMatch().is_correct(problem, output.text)
    ]
    arguments.kept_file.write_text("\n".join(kept) + "\n", encoding="utf-8")
    print(f"Kept {len(kept):,} of {len(problems):,} replies.")


if __name__ == "__main__":
    main()
