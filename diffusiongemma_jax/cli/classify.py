"""`classify`: a probability for each label, from one forward pass after the prompt's."""

import json
import os

from absl import flags

from diffusiongemma_jax.cli import generation_flags, prompt_flags
from diffusiongemma_jax.cli.arguments import Command, Overrides
from diffusiongemma_jax.core.errors import UsageError, printable
from diffusiongemma_jax.core.files import user_path
from diffusiongemma_jax.text.messages import for_display


def _define(values: flags.FlagValues) -> None:
    generation_flags.define_checkpoint(values)
    prompt_flags.define(values)
    generation_flags.define_columns(values)
    flags.DEFINE_multi_string("label", [], "A label. Repeat it for each.", flag_values=values)
    flags.DEFINE_string("labels", None, "A text file with one label a line.", flag_values=values)
    text = "The reply, with {} where the label goes (default: the label alone)."
    flags.DEFINE_string("template", "{}", text, flag_values=values)
    text = "diffusion, for one denoising step, or ar, for exact likelihoods. The default is the checkpoint's."
    flags.DEFINE_string("mode", None, text, flag_values=values)
    flags.DEFINE_integer("seed", 0, "The seed of the canvas's noise (default 0).", flag_values=values)
    flags.DEFINE_integer("batch_size", 8, "Prompts classified together (default 8).", flag_values=values)
    generation_flags.define_placement(values)


def _labels(values: flags.FlagValues) -> list[str]:
    if bool(values.label) == bool(values.labels):
        raise UsageError("Give either --label=TEXT for each label, or --labels=FILE.")
    if values.label:
        return list(values.label)
    from diffusiongemma_jax.data.files import lines, open_bytes, text_chunks

    file = str(user_path(values.labels))
    if not os.path.exists(file):
        raise UsageError(f"--labels names a file, and there is no {file}. To name a label, use --label=TEXT.")
    with open_bytes(file) as stream:
        return [line.strip() for line in lines(text_chunks(stream, file, values.encoding), file) if line.strip()]


def _run(values: flags.FlagValues, overrides: Overrides) -> None:
    prompts = prompt_flags.read(values)
    labels = _labels(values)

    from diffusiongemma_jax.checkpoints.sources import open_source
    from diffusiongemma_jax.sampling.model_info import ModelInfo, encode_classification

    source = open_source(values.checkpoint, values.averaged, values.base)
    # Before any weight is read.
    encode_classification(ModelInfo.of(source), prompts, labels, values.template, values.mode)
    options = {name: getattr(values, name) for name in ("template", "mode", "seed", "batch_size")}
    rows = generation_flags.load(source, values).classify(prompts, labels, **options)
    for prompt, row in zip(prompts, rows, strict=True):
        label = labels[row.argmax()]
        if values.json:
            probabilities = dict(zip(labels, row.tolist(), strict=True))
            print(json.dumps({"prompt": for_display(prompt), "label": label, "probabilities": probabilities}))
        else:
            print(f"{row.max():6.1%}  {printable(label)}")


COMMAND = Command(
    summary="Give each prompt its likeliest label, from one denoising step.",
    examples=[
        "--checkpoint=runs/intents --prompt='My card has not come.' --labels=intents.txt",
        "--checkpoint=runs/reviews --prompts=reviews.csv --label=good --label=bad --json",
    ],
    define=_define,
    run=_run,
    required=["checkpoint"],
)
