"""`chat`: a conversation in the terminal, with each canvas shown as it is denoised."""

import contextlib
import dataclasses
import json
import logging
import re
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from absl import flags

from diffusiongemma_jax.cli import generation_flags
from diffusiongemma_jax.cli.arguments import Command, Overrides
from diffusiongemma_jax.core.errors import UsageError, printable
from diffusiongemma_jax.core.schema import check
from diffusiongemma_jax.serving.limits import Limits

if TYPE_CHECKING:
    from diffusiongemma_jax.sampling.model_info import ModelInfo
    from diffusiongemma_jax.sampling.outputs import Output
    from diffusiongemma_jax.serving.engine import Engine

_MOST_CACHED = 32768  # tokens of earlier turns
_HELP = "/clear starts again, /undo takes back a turn, and /exit or Ctrl-D ends. End a line with \\ to go on."

log = logging.getLogger(__name__)


def _define(values: flags.FlagValues) -> None:
    generation_flags.define_checkpoint(values)
    flags.DEFINE_string("system", None, "A system message.", flag_values=values)
    flags.DEFINE_integer("seed", 0, "The seed of the random draws (default 0).", flag_values=values)
    text = "Show each canvas being denoised, which is the default on a terminal; --nowatch does not."
    flags.DEFINE_boolean("watch", None, text, flag_values=values)
    generation_flags.define_sampler(values)
    generation_flags.define_placement(values)


def _run(values: flags.FlagValues, overrides: Overrides) -> None:
    from diffusiongemma_jax.checkpoints.sources import open_source
    from diffusiongemma_jax.sampling.model_info import encode_requests
    from diffusiongemma_jax.serving.engine import Engine

    check("--seed", values.seed, int, at_least=0)
    source = open_source(values.checkpoint, values.averaged, values.base)
    model = generation_flags.with_flags_as_defaults(source, values)
    opening = [{"role": "system", "content": values.system}] if values.system else []
    # A model that cannot hold a conversation is refused now, and not at its second turn.
    trial = [*opening, *({"role": role, "content": "?"} for role in ("user", "assistant", "user"))]
    encode_requests(model, [trial], {"max_new_tokens": 1})

    context = model.config.max_context
    limits = Limits(batch_size=1, min_context=512, max_context=context, cache_tokens=min(context, _MOST_CACHED))
    engine = Engine(generation_flags.load(source, values), limits)
    engine.compile(model.choose_sampler({})[1])
    turns: list[dict[str, Any]] = []
    with engine:
        for text in _typed():
            if text.strip() == "/exit":
                return
            if text.strip() in ("/clear", "/undo"):
                turns = turns[:-2] if text.strip() == "/undo" else []
                continue
            if sys.stdin.isatty() and re.fullmatch(r"/\w+", text.strip()):
                log.info(_HELP)
                continue
            asked = {"role": "user", "content": text}
            try:
                reply = _reply(engine, model, [*opening, *turns, asked], values)
            except (UsageError, KeyboardInterrupt) as error:
                if not sys.stdin.isatty():  # A script's later lines would build on a turn that is missing.
                    raise
                log.warning(f"{str(error) or 'Stopped.'} This turn is left out of the conversation.")
                continue
            turns += [asked, {"role": "assistant", "content": reply.text}]


def _typed() -> Iterator[str]:
    """Each message, until the input ends."""
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        with contextlib.suppress(ImportError):  # Windows edits lines without it.
            import readline  # noqa: F401
        log.info(_HELP)
    shows_marks = is_terminal and sys.stdout.isatty()
    lines: list[str] = []
    with contextlib.suppress(EOFError):
        while True:
            try:
                line = input(("… " if lines else "> ") if shows_marks else "")
            except KeyboardInterrupt:
                if not is_terminal:
                    raise
                log.info("\nCtrl-D ends the conversation.")
                lines = []
                continue
            lines.append(line.removesuffix("\\"))
            if not line.endswith("\\"):
                yield from filter(str.strip, ["\n".join(lines)])
                lines = []
    yield from filter(str.strip, ["\n".join(lines)])


def _reply(engine: "Engine", model: "ModelInfo", messages: list[dict[str, Any]], values: flags.FlagValues) -> "Output":
    """Generates and prints it."""
    from diffusiongemma_jax.cli.watch import watched
    from diffusiongemma_jax.sampling import Until
    from diffusiongemma_jax.sampling.model_info import encode_requests
    from diffusiongemma_jax.serving.jobs import Job
    from diffusiongemma_jax.text.prompts import PromptTooLong

    assert model.tokenizer is not None
    try:
        _, sampler, (prompt,) = encode_requests(model, [messages], {"max_new_tokens": 1})
    except PromptTooLong as error:
        sizes = f"{error.tokens} tokens, for a context of {model.config.max_context}"
        raise UsageError(f"The conversation is too long: {sizes}. /clear starts again.") from error
    most = min(model.sampler.max_new_tokens, model.config.max_context - len(prompt.tokens))
    watches = sys.stderr.isatty() if values.watch is None else values.watch
    job = Job(prompt, sampler, most, model.tokenizer, values.seed, reports=Until.PASS if watches else Until.DONE)
    began = time.perf_counter()
    with contextlib.closing(engine.follow(job)) as snapshots:
        for snapshot in watched(snapshots, model.tokenizer.spell) if watches else snapshots:
            reply = snapshot.so_far
    if values.json:
        print(json.dumps({"prompt": messages[-1]["content"], **dataclasses.asdict(reply)}), flush=True)
        return reply
    if reply.thought:
        log.info(f"Thought: {reply.thought}")
    print(printable(reply.text), flush=True)
    cut = ", cut off by max_new_tokens" if reply.finish_reason == "length" else ""
    log.info(f"({len(reply.tokens)} tokens in {reply.forwards} forwards and {time.perf_counter() - began:.1f} s{cut})")
    return reply


COMMAND = Command(
    summary="Talk with a model in the terminal.",
    examples=["--checkpoint=runs/converted", "--checkpoint=google/diffusiongemma-26B-A4B-it --think"],
    define=_define,
    run=_run,
    required=["checkpoint"],
)
