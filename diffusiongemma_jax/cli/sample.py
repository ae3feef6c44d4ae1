"""`diffusiongemma sample`."""

import contextlib
import dataclasses
import json
import logging
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from absl import flags

from diffusiongemma_jax.cli import generation_flags, prompt_flags
from diffusiongemma_jax.cli.arguments import Command, Overrides
from diffusiongemma_jax.core.errors import UsageError, printable
from diffusiongemma_jax.data.notes import some_of
from diffusiongemma_jax.text.messages import for_display

if TYPE_CHECKING:
    from diffusiongemma_jax.lm import LanguageModel
    from diffusiongemma_jax.sampling.outputs import Output

_BATCHES_AHEAD = 32  # Prompts are sorted by length within this many, so that replies are printed along the way.

log = logging.getLogger(__name__)


def _define(values: flags.FlagValues) -> None:
    generation_flags.define_checkpoint(values)
    prompt_flags.define(values)
    text = "Diffusion: the start of each reply, in which each --gap is one token for the model to fill in."
    flags.DEFINE_string("fixed", None, text, flag_values=values)
    flags.DEFINE_string("gap", None, "The mark of a gap in --fixed (default _).", flag_values=values)
    flags.DEFINE_boolean("stream", False, "Print each canvas as it is finished.", flag_values=values)
    text = "Show each canvas being denoised: green is at least 90% sure, yellow 50%, and red less."
    flags.DEFINE_boolean("watch", False, text, flag_values=values)
    text = "A JSON file with the list of tools that the model may call, as in OpenAI's API."
    flags.DEFINE_string("tools", None, text, flag_values=values)
    generation_flags.define(values)


def _run(values: flags.FlagValues, overrides: Overrides) -> None:
    prompts = prompt_flags.read(values)
    if values.stream and values.watch:
        raise UsageError("--stream and --watch would draw over each other. Choose one.")
    for name in ("batch_size", "replies") if values.stream or values.watch else ():
        if values[name].present:
            raise UsageError(f"--{name} does not apply with --stream or --watch, which take one prompt at a time.")

    from diffusiongemma_jax.checkpoints.sources import open_source
    from diffusiongemma_jax.data.tools import read_tools

    infilling = {"fixed": None if values.fixed is None else [values.fixed] * len(prompts), "gap": values.gap}
    tools = {} if values.tools is None else {"tools": read_tools(values.tools)}
    source = open_source(values.checkpoint, values.averaged, values.base)
    options = generation_flags.checked_options(source, values, prompts, infilling | tools)
    if values.stream or values.watch:
        _warn_of_cuts(list(_one_by_one(generation_flags.load(source, values), prompts, options, values)))
        return

    def line(index: int, output: "Output") -> dict[str, Any]:
        return _as_json(prompts[index], output)

    with generation_flags.open_replies(source, values, prompts, options, line) as replies:
        lm = generation_flags.load(source, values)
        outputs = []
        in_order = replies.generate(source, lm, prompts, options, _BATCHES_AHEAD * options["batch_size"])
        with contextlib.closing(in_order):
            for prompt, output in zip(prompts, in_order, strict=True):
                _print(lm, prompt, output, values)
                outputs.append(output)
        replies.finish(map(_as_json, prompts, outputs))
    _warn_of_cuts(outputs)
    timing = replies.timing()
    tokens = sum(len(output.tokens) for output in outputs)
    forwards = sum(output.forwards for output in outputs)
    log.info(
        f"{tokens} tokens in {forwards} forwards and {timing.decode_seconds:.2f} s, "
        f"after {timing.prefill_seconds:.2f} s of prefill and {timing.compile_seconds:.1f} s of compilation."
    )


def _warn_of_cuts(outputs: list["Output"]) -> None:
    cut = [str(number) for number, output in enumerate(outputs, 1) if output.finish_reason == "length"]
    if cut and len(outputs) == 1:
        log.warning("The reply was cut off by max_new_tokens.")
    elif cut:
        log.warning(f"{len(cut):,} of {len(outputs):,} replies were cut off by max_new_tokens: {some_of(cut, 10)}.")


def _one_by_one(
    lm: "LanguageModel", prompts: list[Any], options: dict[str, Any], values: flags.FlagValues
) -> Iterator["Output"]:
    from diffusiongemma_jax.cli.watch import watched
    from diffusiongemma_jax.lm import prepare
    from diffusiongemma_jax.sampling import Until
    from diffusiongemma_jax.sampling.streaming import chunks

    del options["batch_size"]
    generator, encoded = prepare(lm, prompts, options["seed"], options)
    spell = lm.tokenizer.spell if lm.tokenizer else lambda tokens: "".join(f"{token} " for token in tokens)
    for index, (prompt, one) in enumerate(zip(prompts, encoded, strict=True)):
        if values.watch:
            *_, last = watched(generator.follow(one, index, Until.PASS), spell)
            _print(lm, prompt, last.so_far, values)
            yield last.so_far
            continue
        if not values.json:
            print(_heading(prompt, values), end="")
        for chunk in chunks(generator.follow(one, index, Until.TOKENS)):
            if values.json:
                new = {"index": index, "text": chunk.text, "thought": chunk.thought, "tokens": chunk.tokens}
                print(json.dumps({"chunk": new}), flush=True)
            else:
                print(printable(chunk.thought), end="", flush=True, file=sys.stderr)
                print(printable(chunk.text) if lm.tokenizer else spell(chunk.tokens), end="", flush=True)
        assert chunk.output is not None
        if values.json:
            _print(lm, prompt, chunk.output, values)
        else:
            print(_calls(chunk.output) + ("" if values.prompts is None else "\n"))
        yield chunk.output


def _heading(prompt: Any, values: flags.FlagValues) -> str:
    return "" if values.prompts is None else f"> {printable(str(for_display(prompt)))}\n"


def _calls(output: "Output") -> str:
    """A line for each tool call, to follow the reply's text."""
    lines = [printable(json.dumps(call["function"], ensure_ascii=False)) for call in output.tool_calls]
    return "\n".join([""] * bool(output.text) + lines)


def _as_json(prompt: Any, output: "Output") -> dict[str, Any]:
    return {"prompt": for_display(prompt), **dataclasses.asdict(output)}


def _print(lm: "LanguageModel", prompt: Any, output: "Output", values: flags.FlagValues) -> None:
    if values.json:
        print(json.dumps(_as_json(prompt, output)), flush=True)
        return
    if output.thought:
        log.info(f"Thought: {printable(output.thought)}")
    reply = printable(output.text) + _calls(output) if lm.tokenizer else output.tokens
    print(f"{_heading(prompt, values)}{reply}" + ("" if values.prompts is None else "\n"), flush=True)


COMMAND = Command(
    summary="Generate replies.",
    examples=[
        "--checkpoint=runs/sudoku6 --prompt=103056456020230504064231012640645012 --watch",
        "--checkpoint=runs/text@best --prompts=prompts.txt --mode=ar --temperature=0.8 --json",
        "--checkpoint=google/diffusiongemma-26B-A4B-it --image=photo.jpg --prompt='Where is this?' --think --stream",
    ],
    define=_define,
    run=_run,
    required=["checkpoint"],
    on_a_mesh=True,
)
