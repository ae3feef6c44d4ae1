"""Has a converted model answer a file's prompts, and keeps those of its replies that the reward passes.

    python experiments/conversion/verified.py RUN FILE KEPT_FILE [--limit N]

The file's replies only score the model's own.
"""

import argparse
import json
from pathlib import Path

import diffusiongemma_jax as dg
from diffusiongemma_jax.cli.allocator import reuse_freed_memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("file")
    parser.add_argument("kept_file", type=Path)
    parser.add_argument("--limit", type=int, help="answers this many prompts, from the top of the file")
    arguments = parser.parse_args()
    reuse_freed_memory()

    # A large batch is bound by arithmetic, of which AR mode does the least.
    options = {"mode": "ar", "max_new_tokens": 72, "batch_size": 32, "dtype": "float32"}
    scores = dg.evaluate(arguments.run, task="exact_match", data=arguments.file, limit=arguments.limit, **options)
    replies = scores["replies"]
    kept = [json.dumps({"prompt": one["prompt"], "response": one["text"]}) for one in replies if one["correct"]]
    arguments.kept_file.write_text("\n".join(kept) + "\n", encoding="utf-8")
    print(f"Kept {len(kept):,} of {len(replies):,} replies.")


if __name__ == "__main__":
    main()
