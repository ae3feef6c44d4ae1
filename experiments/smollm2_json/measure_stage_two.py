"""Scores checkpoints on sentences with new words, by stage two's reward and by exact match.

python experiments/smollm2_json/measure_stage_two.py FOLDER SRC [SRC ...]
"""

import json
import statistics
import sys
from pathlib import Path

import diffusiongemma_jax as dg
from diffusiongemma_jax.core.registry import run_user_file
from diffusiongemma_jax.data.reader import Reader
from diffusiongemma_jax.sampling.statistics import summarise

SENTENCES, STEPS = 96, 4


def main(folder: str, *sources: str) -> None:
    grounded = run_user_file(str(Path(__file__).with_name("stage_two.py"))).grounded
    records = Reader("eval").all_records(f"{folder}/test_new_words.jsonl")[:SENTENCES]
    for source in sources:
        lm = dg.load(source)
        outputs = lm.generate([record.prompt for record in records], max_steps=STEPS)
        pairs = list(zip(records, outputs, strict=True))
        rewards = [grounded(record.prompt, output.text, {}) for record, output in pairs]
        scores = {
            "reward": statistics.fmean(rewards),
            "standard_error": statistics.stdev(rewards) / len(rewards) ** 0.5,
            "exact": statistics.fmean(output.text.strip() == record.response for record, output in pairs),
        }
        print(json.dumps({"source": source, **scores, **summarise(outputs, lm.config.canvas_length)}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
