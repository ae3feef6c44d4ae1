"""Checks what a caller gives as a prompt, and turns it into token ids."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.hub.tokenizers import Tokenizer
from diffusiongemma_jax.model import ModelConfig


def encode_prompts(
    prompts: Iterable[Any], tokenizer: Tokenizer | None, config: ModelConfig, max_new_tokens: int
) -> list[list[int]]:
    """Ids for each string, list of messages or list of ids, each with room for `max_new_tokens` after it."""
    if isinstance(prompts, str | Mapping):
        raise UsageError("prompts is a list. For one prompt, pass [prompt].")
    encoded = []
    for number, prompt in enumerate(prompts, 1):
        name = f"Prompt {number}"
        ids = checked_ids(_tokenise(prompt, name, tokenizer), name, config.vocab_size)
        if len(ids) + max_new_tokens > config.max_context:
            raise UsageError(
                f"{name} is too long: its {len(ids)} tokens and max_new_tokens={max_new_tokens} pass the model's "
                f"context of {config.max_context}. Shorten the prompt, or lower max_new_tokens."
            )
        encoded.append(ids)
    return encoded


def checked_ids(tokens: Any, name: str, vocab_size: int, may_be_empty: bool = False) -> list[int]:
    """JAX would clamp an id that is out of range, and give a plausible wrong answer."""
    ids = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    if not isinstance(ids, Sequence) or not all(isinstance(token, int | np.integer) for token in ids):
        raise UsageError(f"{name} must be a flat list of whole-number token ids.")
    if not ids and not may_be_empty:
        raise UsageError(f"{name} is empty. Give at least one token.")
    for token in ids:
        if not 0 <= token < vocab_size:
            raise UsageError(f"{name}: the id {token} is outside the vocabulary of {vocab_size}.")
    return list(ids)


def _tokenise(prompt: Any, name: str, tokenizer: Tokenizer | None) -> Any:
    is_chat = isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt)
    if not is_chat and not isinstance(prompt, str):
        return prompt
    if tokenizer is None:
        raise UsageError("This checkpoint has no tokenizer, so prompts must be lists of token ids.")
    if is_chat and not all(isinstance(item, Mapping) and "role" in item for item in prompt):
        raise UsageError(f"{name}: every message needs a role and a content.")
    for text in (message.get("content") for message in prompt) if is_chat else [prompt]:
        if not isinstance(text, str) or text != text.encode(errors="replace").decode():
            raise UsageError(f"{name} is not valid Unicode text. Images and lists of parts are not supported.")
    return tokenizer.prompt(prompt)
