"""What a JSON schema does to a SNIPS model's accuracy and forwards.

    python experiments/conversion/schema.py RUN TRAINING_FILE TEST_FILE [--limit N]

The schema comes from the training file alone: one of its intents, and then slots that this intent has there. Their
order is the request's, so the slots are pattern properties, which may come in any order.
"""

import argparse
import collections
import json
from pathlib import Path
from typing import Any

import jsonschema
import numpy as np

import diffusiongemma_jax as dg


def read(path: Path) -> list[dict[str, str]]:
    return list(map(json.loads, path.read_text(encoding="utf-8").splitlines()))


def schema_of(responses: list[str]) -> dict[str, Any]:
    slots = collections.defaultdict(set)
    for response in map(json.loads, responses):
        slots[response.pop("intent")].update(response)

    def branch(intent: str) -> dict[str, Any]:
        return {
            "type": "object",
            "properties": {"intent": {"const": intent}},
            "required": ["intent"],
            "patternProperties": {f"^({'|'.join(sorted(slots[intent]))})$": {"type": "string"}},
            "additionalProperties": False,
        }

    return {"anyOf": [branch(intent) for intent in sorted(slots)]}


def is_valid(text: str, schema: dict[str, Any]) -> bool:
    try:
        return bool(jsonschema.Draft202012Validator(schema).is_valid(json.loads(text)))
    except json.JSONDecodeError:
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("training_file", type=Path)
    parser.add_argument("test_file", type=Path)
    parser.add_argument("--modes", nargs="+", default=["ar", "diffusion", "hybrid"])
    parser.add_argument("--limit", type=int, help="scores this many problems, drawn at random")
    parser.add_argument("--confidence", type=float, help="of diffusion mode, instead of the one that the run chose")
    args = parser.parse_args()

    schema = schema_of([record["response"] for record in read(args.training_file)])
    records = read(args.test_file)
    records = [records[index] for index in np.random.default_rng(0).permutation(len(records))[: args.limit]]
    prompts = [record["prompt"] for record in records]
    lm = dg.load(args.run, dtype="float32")
    for mode in args.modes:
        options: dict[str, Any] = {"mode": mode, "confidence": args.confidence if mode == "diffusion" else None}
        for given in (None, schema):
            outputs, timing = lm.generate_timed(prompts, json_schema=given, max_new_tokens=128, **options)
            forwards = sum(output.forwards for output in outputs)
            tokens = sum(len(output.tokens) for output in outputs)
            row = {
                "mode": mode,
                "schema": given is not None,
                "n": len(outputs),
                "exact": sum(one.text == record["response"] for one, record in zip(outputs, records, strict=True)),
                "valid": sum(is_valid(output.text, schema) for output in outputs),
                "cut_off": sum(output.finish_reason == "length" for output in outputs),
                "forwards_a_reply": forwards / len(outputs),
                "tokens_per_forward": tokens / forwards,
                "tokens_per_second": tokens / timing.decode_seconds,
            }
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
