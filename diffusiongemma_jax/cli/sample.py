"""`diffusiongemma sample`."""

import dataclasses
import json
import logging

from absl import flags

from diffusiongemma_jax.cli import generation_flags
from diffusiongemma_jax.cli.arguments import Command, Overrides
from diffusiongemma_jax.cli.display import printable
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.data.records import Columns, read_prompts

log = logging.getLogger(__name__)


def _define(values: flags.FlagValues) -> None:
    generation_flags.define_checkpoint(values)
    flags.DEFINE_string("prompt", None, "One prompt.", flag_values=values)
    flags.DEFINE_string(
        "prompts", None, "A file: text with one prompt a line, or JSON, CSV or TSV records.", flag_values=values
    )
    generation_flags.define(values)


def _run(values: flags.FlagValues, overrides: Overrides) -> None:
    if (values.prompt is None) == (values.prompts is None):
        raise UsageError("Give either --prompt=TEXT or --prompts=FILE.")
    if values.prompts is not None:
        prompts = [record.prompt for record in read_prompts(values.prompts, Columns(values.prompt_column))]
    elif values.prompt_column:
        raise UsageError("--prompt_column applies only to --prompts=FILE.")
    else:
        prompts = [values.prompt]

    from diffusiongemma_jax.store.sources import open_source

    lm, options = generation_flags.load(open_source(values.checkpoint, values.averaged, values.base), values, prompts)
    outputs, timing = lm.generate_timed(prompts, **options)

    for prompt, output in zip(prompts, outputs, strict=True):
        if values.json:
            print(json.dumps({"prompt": prompt, **dataclasses.asdict(output)}))
        else:
            reply = printable(output.text) if lm.tokenizer else output.tokens
            print(reply if values.prompts is None else f"> {printable(str(prompt))}\n{reply}\n")
    tokens, forwards = sum(len(output.tokens) for output in outputs), sum(output.forwards for output in outputs)
    log.info(
        f"{tokens} tokens in {forwards} forwards and {timing.decode_seconds:.2f} s, "
        f"after {timing.prefill_seconds:.2f} s of prefill and {timing.compile_seconds:.1f} s of compilation."
    )


COMMAND = Command(
    summary="Generate replies.",
    examples=[
        "--checkpoint=runs/sudoku6 --prompt=103056456020230504064231012640645012",
        "--checkpoint=runs/text@best --prompts=prompts.txt --mode=ar --temperature=0.8 --json",
    ],
    define=_define,
    run=_run,
    required=["checkpoint"],
    on_a_mesh=True,
)
