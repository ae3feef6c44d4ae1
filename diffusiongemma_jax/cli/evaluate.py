"""`diffusiongemma eval`."""

import dataclasses
import json
import logging
from pathlib import Path

from absl import flags

from diffusiongemma_jax.cli import generation_flags
from diffusiongemma_jax.cli.arguments import Command, Overrides
from diffusiongemma_jax.cli.display import scores_table
from diffusiongemma_jax.core import registry
from diffusiongemma_jax.core.config import read_value
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.files import user_path, write_atomically
from diffusiongemma_jax.core.schema import parse
from diffusiongemma_jax.core.settings import EvalSettings
from diffusiongemma_jax.tasks.code import submission

_PROBLEM_FLAGS = {
    "task": f"{', '.join(registry.names('task'))}, text, or your own. The default is the run's task.",
    "task_args": 'The arguments as JSON, such as {"max_blanks": 22}, on top of those the run trained with.',
    "data": "A file of problems. Without it, the task generates problems that no run trains on.",
    "split": "Of generated problems: test (the default), or validation for choosing settings.",
    "response_column": "The file's response column, if it has an unusual name.",
    "difficulty_column": "A column by which to split the scores, in place of the task's own measure.",
    "verifier": "A reward, which may be your own. A reply is then right if it earns full marks: 1 or more.",
    "judge": "For text: the AR model under which to measure the samples' perplexity.",
}

log = logging.getLogger(__name__)


def _define(values: flags.FlagValues) -> None:
    generation_flags.define_checkpoint(values)
    for name, text in _PROBLEM_FLAGS.items():
        flags.DEFINE_string(name, "", text, flag_values=values)
    text = "With a graded --verifier, the score above which a reply is right."
    flags.DEFINE_float("verifier_threshold", None, text, flag_values=values)
    text = "The most problems to score (default: all of --data, or 512 generated ones)."
    flags.DEFINE_integer("limit", None, text, flag_values=values)
    flags.DEFINE_integer("samples", 1, "Replies to each problem, for pass@k (default 1).", flag_values=values)
    text = "For livecodebench: a new file in which to save the code, for that benchmark's own scorer."
    flags.DEFINE_string("submission", "", text, flag_values=values)
    generation_flags.define(values)


def _settings(values: flags.FlagValues) -> EvalSettings:
    names = [field.name for field in dataclasses.fields(EvalSettings) if field.name not in ("batch_size", "quantize")]
    given = {name: values[name].value for name in names if values[name].value != ""}
    return parse(EvalSettings, given | {"task_args": read_value(values.task_args or "{}")}, "--")


def _run(values: flags.FlagValues, overrides: Overrides) -> None:
    settings = _settings(values)
    if bool(values.submission) != (settings.task == "livecodebench"):
        raise UsageError("--task=livecodebench and --submission=FILE go together: code is saved, and never run here.")
    if values.submission and user_path(values.submission) == user_path(values.replies):
        raise UsageError("--replies and --submission name the same file. Give each its own.")

    from diffusiongemma_jax.checkpoints.sources import open_source
    from diffusiongemma_jax.evaluation.benchmarks import open_benchmark
    from diffusiongemma_jax.evaluation.resumable import new_file
    from diffusiongemma_jax.parallel import processes

    source = open_source(values.checkpoint, values.averaged, values.base)
    benchmark = open_benchmark(settings, source)
    options = generation_flags.checked_options(source, values, benchmark.prompts, benchmark.sampler_defaults)
    with generation_flags.open_replies(source, values, benchmark.requests, options, benchmark.line) as replies:
        # A command that was stopped at its very end has written this already.
        is_generated = len(replies.outputs) == len(benchmark.requests)
        code_file = values.submission and new_file(values.submission, may_exist=is_generated)
        lm = generation_flags.load(source, values)
        outputs = list(replies.generate(source, lm, benchmark.requests, options))
        scores, lines, _, _ = benchmark.score(lm, outputs, replies.timing(), **options)
        replies.finish(lines)
        if code_file and processes.is_first():
            _write_once(code_file, json.dumps(submission(lines), indent=1) + "\n")
        if scores["length_rate"] and settings.task != "text":
            log.warning(f"{scores['length_rate']:.1%} of the replies were cut off by max_new_tokens.")
        print(json.dumps(scores) if values.json else scores_table(scores), flush=True)


def _write_once(path: Path, text: str) -> None:
    if path.exists() and path.read_bytes() != text.encode():
        raise UsageError(f"{path} exists. Choose another file, as nothing is overwritten.")
    write_atomically(path, text)


COMMAND = Command(
    summary="Score quality and speed.",
    examples=[
        "--checkpoint=runs/sudoku6 --task=sudoku --max_steps=4",
        "--checkpoint=runs/mine --task=gsm8k --data=test.jsonl --samples=8 --replies=replies.jsonl --json",
        "--checkpoint=runs/shakespeare --task=text --data=heldout.txt --judge=HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
    define=_define,
    run=_run,
    required=["checkpoint"],
    on_a_mesh=True,
)
