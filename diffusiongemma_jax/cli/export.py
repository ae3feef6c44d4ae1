"""`diffusiongemma export`."""

import json
import signal

from absl import flags

from diffusiongemma_jax.cli import generation_flags
from diffusiongemma_jax.cli.arguments import Command, Overrides
from diffusiongemma_jax.core.files import user_path


def _define(values: flags.FlagValues) -> None:
    generation_flags.define_checkpoint(values)
    flags.DEFINE_string("to", None, "The folder to write, which must be new or empty.", flag_values=values)
    text = "float32, bfloat16, or auto (the default), which rounds nothing: float32 for a run, or a folder's own type."
    flags.DEFINE_string("dtype", "auto", text, flag_values=values)
    text = "Write a LoRA run as a PEFT adapter, without its base."
    flags.DEFINE_boolean("adapter", False, text, flag_values=values)


def _run(values: flags.FlagValues, overrides: Overrides) -> None:
    from diffusiongemma_jax.checkpoints.export import export

    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that what was written is cleared away.
    try:
        options = {"base": values.base, "averaged": values.averaged, "adapter": values.adapter}
        export(values.checkpoint, values.to, values.dtype, **options)
    finally:
        signal.signal(signal.SIGTERM, usual)
    size = sum(path.stat().st_size for path in user_path(values.to).rglob("*") if path.is_file())
    summary = f"Wrote {size / 1e6:,.1f} MB to {values.to}."
    print(json.dumps({"to": values.to, "bytes": size}) if values.json else summary)


COMMAND = Command(
    summary="Write a Hugging Face folder: a whole model with LoRA merged, or a PEFT adapter.",
    examples=[
        "--checkpoint=runs/mine@best --to=exported --dtype=bfloat16",
        "--checkpoint=runs/lora --to=adapter --adapter",
    ],
    define=_define,
    run=_run,
    required=["checkpoint", "to"],
)
