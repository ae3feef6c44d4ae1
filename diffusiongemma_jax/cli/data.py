"""`diffusiongemma data`."""

import json
from typing import TYPE_CHECKING, Any

from absl import flags

from diffusiongemma_jax.cli.arguments import Command, Overrides, configured_settings, define_config
from diffusiongemma_jax.cli.display import print_example
from diffusiongemma_jax.core.schema import check

if TYPE_CHECKING:
    from diffusiongemma_jax.data.batches import Example
    from diffusiongemma_jax.text.tokenizers import Tokenizer


def _define(values: flags.FlagValues) -> None:
    define_config(values)
    flags.DEFINE_integer("limit", 5, "The most examples to show from each source (default 5).", flag_values=values)


def _run(values: flags.FlagValues, overrides: Overrides) -> None:
    settings = configured_settings(values, overrides)
    limit = check("--limit", values.limit, int, at_least=1)

    from diffusiongemma_jax.core.sampler_settings import SamplerSettings
    from diffusiongemma_jax.model import Transformer
    from diffusiongemma_jax.objectives import Context
    from diffusiongemma_jax.objectives.objective import attach, build_objective, configured
    from diffusiongemma_jax.training.start import dataset_builder, open_init, sampler_for

    objective = build_objective(settings)
    settings = configured(objective, settings)
    source = open_init(settings, weights=False)
    builder = dataset_builder(settings, source)
    sampler = sampler_for(settings, source.sampler if source else SamplerSettings(), False, builder.model)
    attach(objective, Context(settings, Transformer(builder.model), sampler, builder, source))
    for place, example in objective.data.preview(limit):
        if values.json:
            print(json.dumps({"place": place, **_describe(builder.tokenizer, example)}))
        else:
            title = f"{place}: {len(example.prompt):,} tokens of prompt, {len(example.reply):,} supervised"
            print_example(title, *(builder.tokenizer.spell(list(map(int, part))) for part in example[:2]))


def _describe(tokenizer: "Tokenizer", example: "Example") -> dict[str, Any]:
    from diffusiongemma_jax.text.byte_tokenizer import ByteTokenizer

    prompt, reply = (list(map(int, part)) for part in example[:2])
    stops = bool(reply) and reply[-1] in tokenizer.stop_tokens
    # The marks around a byte-level prompt are not text, as those of a chat template are.
    marks = (ByteTokenizer.BOS, ByteTokenizer.REPLY) if isinstance(tokenizer, ByteTokenizer) else ()
    first = prompt[0] in marks
    last = len(prompt) > 1 and prompt[-1] in marks
    return {
        "prompt": tokenizer.spell(prompt[first : len(prompt) - last]),
        "response": tokenizer.spell(reply[: len(reply) - stops]),
        "stops": stops,
        "prompt_tokens": prompt,
        "response_tokens": reply,
    }


COMMAND = Command(
    summary="Show examples as the model gets them, with the supervised span marked.",
    examples=["--config=sft --config.data.path=chats.jsonl --config.init=HuggingFaceTB/SmolLM2-135M-Instruct"],
    define=_define,
    run=_run,
    required=["config"],
)
