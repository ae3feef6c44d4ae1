"""The flags with which `sample` and `classify` are given their prompts."""

from typing import Any

from absl import flags

from diffusiongemma_jax.core.errors import UsageError


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("prompt", None, "One prompt.", flag_values=values)
    flags.DEFINE_string(
        "prompts", None, "A file: text with one prompt a line, or JSON, CSV or TSV records.", flag_values=values
    )
    flags.DEFINE_multi_string("image", [], "An image to put before --prompt. May be repeated.", flag_values=values)


def read(values: flags.FlagValues) -> list[Any]:
    if (values.prompt is None) == (values.prompts is None):
        raise UsageError("Give either --prompt=TEXT or --prompts=FILE.")
    if values.prompts is not None:
        from diffusiongemma_jax.data.columns import Columns
        from diffusiongemma_jax.data.reader import Reader

        if values.image:
            raise UsageError("--image applies only to --prompt. In a file, use --image_column or image parts.")
        reader = Reader("sample", Columns.of(values), values.encoding)
        return [record.prompt for record in reader.all_records(values.prompts)]
    if values.prompt_column or values.image_column or values.context_column or values.encoding:
        raise UsageError("--encoding and the flags that name a column apply only to --prompts=FILE.")
    parts = [*({"type": "image", "image": path} for path in values.image), {"type": "text", "text": values.prompt}]
    return [[{"role": "user", "content": parts}] if values.image else values.prompt]
