"""Checks and encodes what `generate` and `classify` are given, with no weight read."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Array

from diffusiongemma_jax.checkpoints.stored import Source
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.core.schema import check
from diffusiongemma_jax.model import ModelConfig, VisionConfig
from diffusiongemma_jax.sampling import Sampler
from diffusiongemma_jax.sampling.classification import Layout, ar_layout, one_step_layout
from diffusiongemma_jax.sampling.constraints import CONSTRAINTS, Constraint, build_constraint, constraint_in
from diffusiongemma_jax.sampling.options import choose_sampler
from diffusiongemma_jax.text.labels import Labels, encode_labels
from diffusiongemma_jax.text.messages import Messages
from diffusiongemma_jax.text.prompts import (
    Encoded,
    PromptTooLong,
    encode_prompts,
    is_conversation,
    offering_tools,
    with_fixed,
    with_thinking,
)
from diffusiongemma_jax.text.tokenizers import Tokenizer

TokenIds = Sequence[int] | np.ndarray | Array
PromptLike = str | Messages | TokenIds


class ModelInfo(NamedTuple):
    """All that requests and problems are checked against, for which no weight is read."""

    config: ModelConfig
    tokenizer: Tokenizer | None
    stop_tokens: tuple[int, ...]
    sampler: SamplerSettings
    vision: Callable[[], VisionConfig]
    source: Source | None

    @classmethod
    def of(cls, source: Source) -> "ModelInfo":
        vision = functools.cache(source.vision)
        return cls(source.config, source.tokenizer, source.stop_tokens, source.sampler, vision, source)

    def choose_sampler(self, options: Mapping[str, Any]) -> tuple[SamplerSettings, Sampler]:
        """For the keywords of `generate`, of which those that are not the sampler's are ignored."""
        own = {
            name: value for name, value in options.items() if name not in ("seed", "batch_size", "gap", *CONSTRAINTS)
        }
        return choose_sampler(self.sampler, own, self.stop_tokens, self.config)

    def constraint(self, options: Mapping[str, Any]) -> Constraint | None:
        """The `json_schema`, `regex` or `stop_strings` among the keywords of `generate`, checked."""
        name = constraint_in(options)
        if name is None:
            return None
        settings, sampler = self.choose_sampler(options)
        tokenizer = tokenizer_for(self.tokenizer, settings)
        return build_constraint(name, options, sampler, tokenizer, self.config.vocab_size)


def encode_requests(
    model: ModelInfo, prompts: Sequence[PromptLike], options: Mapping[str, Any]
) -> tuple[SamplerSettings, Sampler, list[Encoded]]:
    """Checks all that `generate` is given."""
    settings, sampler = model.choose_sampler(options)
    model.constraint(options)
    prompts = prompts if isinstance(prompts, str | Mapping) else list(prompts)
    tokenizer = offering_tools(tokenizer_for(model.tokenizer, settings), prompts, options)
    encoded = encode_prompts(prompts, tokenizer, model.config, settings.max_new_tokens, model.vision)
    fixed = options.get("fixed")
    gap = options.get("gap")
    if options.get("think") is not None and not all(isinstance(one, str) or is_conversation(one) for one in prompts):
        raise UsageError("think does not apply to token ids, which are used as given. Pass text or messages.")
    if gap is not None and (fixed is None or not check("gap", gap, str)):
        raise UsageError("gap applies only with fixed, and may not be empty.")
    if fixed is None:
        return settings, sampler, encoded
    if not isinstance(fixed, list | tuple) or len(fixed) != len(encoded):
        raise UsageError(f"fixed is a list with an entry for each of the {len(encoded)} prompts.")
    if options.get("think") and any(isinstance(template, str) for template in fixed):
        raise UsageError("Fixed text starts the reply, and so leaves no room for a thought. Leave out think.")
    limits = model.config, model.stop_tokens, settings.max_new_tokens
    for index, (prompt, template) in enumerate(zip(prompts, fixed, strict=True)):
        name = f"The fixed text of prompt {index + 1}"
        encoded[index] = with_fixed(encoded[index], template, gap or "_", name, prompt, tokenizer, *limits)
    return settings, sampler, encoded


def encode_classification(
    model: ModelInfo, prompts: Sequence[Any], labels: Any, template: str, mode: str | None
) -> tuple[list[Encoded], Labels, Layout]:
    """Checks all that `classify` is given."""
    usual = "ar" if model.sampler.mode == "ar" else "diffusion"
    mode = check("mode", mode or usual, Literal["diffusion", "ar"])
    # The label comes first, with no thought before it.
    tokenizer = tokenizer_for(model.tokenizer, replace(model.sampler, think=model.sampler.think and False))
    labels = labels.tolist() if hasattr(labels, "tolist") else labels
    replies = encode_labels(labels, template, tokenizer, model.config.vocab_size)
    layout = ar_layout(replies) if mode == "ar" else one_step_layout(replies, model.config)
    prompts = prompts if isinstance(prompts, str | Mapping) else list(prompts)
    longest = len(replies.opening) + max(map(len, replies.tokens))
    try:
        encoded = encode_prompts(prompts, tokenizer, model.config, longest, model.vision)
    except PromptTooLong as error:
        sizes = f"its {error.tokens} tokens and a label's {longest} pass the context of {model.config.max_context}"
        raise UsageError(f"{error.name} is too long: {sizes}. Shorten it.") from error
    for index, prompt in enumerate(prompts):
        if tokenizer and isinstance(labels[0], str) and (isinstance(prompt, str) or is_conversation(prompt)):
            encoded[index] = encoded[index]._replace(tokens=encoded[index].tokens + tokenizer.unwritten_thought(prompt))
    return encoded, replies, layout


def tokenizer_for(tokenizer: Tokenizer | None, settings: SamplerSettings) -> Tokenizer | None:
    return with_thinking(tokenizer and tokenizer.with_special_tokens(settings.special_tokens), settings.think)
