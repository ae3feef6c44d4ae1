"""`serve`: an OpenAI-compatible server."""

import contextlib
import importlib.util
import json
import logging
import os
import re

from absl import flags

from diffusiongemma_jax.cli import generation_flags
from diffusiongemma_jax.cli.arguments import Command, Overrides
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.schema import check, parse
from diffusiongemma_jax.serving.addresses import listen
from diffusiongemma_jax.serving.limits import USUAL_CONTEXT, Limits

_LIMITS = {
    "batch_size": f"The replies that are generated together (default {Limits.batch_size}).",
    "max_context": f"The most tokens in a prompt and its reply (default {USUAL_CONTEXT}, or the model's if less).",
    "min_context": "The length at which rows start. Each doubling compiles (default 256 on a CPU, else max_context).",
    "cache_tokens": f"The prefix cache's size in tokens; 0 turns it off (default {Limits.cache_tokens}).",
    "max_requests": f"The most requests that may run or wait (default {Limits.max_requests}).",
    "max_request_bytes": f"The largest request (default {Limits.max_request_bytes}).",
}
_SECONDS_TO_FINISH = 10  # for requests that are under way at Ctrl-C

log = logging.getLogger(__name__)


def _define(values: flags.FlagValues) -> None:
    generation_flags.define_checkpoint(values)
    flags.DEFINE_integer("port", 8000, "The port (default 8000); 0 takes a free one.", flag_values=values)
    flags.DEFINE_string("host", "127.0.0.1", "The address (default 127.0.0.1). Others need a key.", flag_values=values)
    text = "The key that requests must send. DIFFUSIONGEMMA_API_KEY does the same, and is hidden from other users."
    flags.DEFINE_string("api_key", None, text, flag_values=values)
    flags.DEFINE_string("name", None, "What requests call the model (default: as --checkpoint).", flag_values=values)
    for name, text in _LIMITS.items():
        flags.DEFINE_integer(name, getattr(Limits, name), text, flag_values=values)
    generation_flags.define_sampler(values)
    generation_flags.define_placement(values)


def _run(values: flags.FlagValues, overrides: Overrides) -> None:
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn"))):
        raise UsageError("serve needs an extra: pip install 'diffusiongemma-jax[serve]'.")
    limits = parse(Limits, {name: values[name].value for name in _LIMITS}, "--")
    api_key = os.environ.get("DIFFUSIONGEMMA_API_KEY", "") if values.api_key is None else values.api_key
    if not re.fullmatch(r"[!-~]*", api_key) or values.api_key == "":
        raise UsageError("An API key is printable ASCII with no spaces, and may not be empty.")
    listener, url = listen(values.host, check("--port", values.port, int, at_least=0, at_most=65535), api_key)

    import uvicorn

    from diffusiongemma_jax.checkpoints.sources import open_source
    from diffusiongemma_jax.serving.app import create_app
    from diffusiongemma_jax.serving.engine import Engine

    with listener:
        source = open_source(values.checkpoint, values.averaged, values.base)
        model = generation_flags.with_flags_as_defaults(source, values)
        limits.check_fits(model.config.max_context)
        engine = Engine(generation_flags.load(source, values), limits)
        engine.compile(model.choose_sampler({})[1])
        name = values.name or values.checkpoint
        config = uvicorn.Config(
            create_app(engine, model, name, api_key),
            lifespan="off",
            ws="none",
            log_level="warning",
            timeout_keep_alive=75,  # Longer than clients keep an idle connection, or one may send as it closes.
            timeout_graceful_shutdown=_SECONDS_TO_FINISH,
        )
        log.info(f"Serving {name!r} at {url}, in {model.sampler.mode} mode. Ctrl-C stops it.")
        if values.json:
            print(json.dumps({"url": url, "model": name}), flush=True)
        with engine, contextlib.suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


COMMAND = Command(
    summary="Answer requests in OpenAI's API. The sampler's flags set their defaults.",
    examples=[
        "--checkpoint=runs/converted --port=8000",
        "--checkpoint=google/diffusiongemma-26B-A4B-it --name=diffusiongemma --max_context=16384",
    ],
    define=_define,
    run=_run,
    required=["checkpoint"],
)
