"""Checks what a caller gives as a prompt, and turns it into token ids."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.model import ModelConfig, VisionConfig
from diffusiongemma_jax.text.images import PromptImage, token_grid
from diffusiongemma_jax.text.messages import IMAGE_TYPES, as_messages, images_in, parts_of
from diffusiongemma_jax.text.tokenizers import Tokenizer
from diffusiongemma_jax.text.tools import checked_tools


class Encoded(NamedTuple):
    tokens: list[int]
    images: tuple[PromptImage, ...] = ()
    fixed: Sequence[int | None] | None = None  # the start of the reply, with None in its gaps


class PromptTooLong(UsageError):
    """For callers who have advice of their own."""

    def __init__(self, message: str, name: str = "", tokens: int = 0) -> None:
        super().__init__(message)
        self.name = name
        self.tokens = tokens


def encode_prompts(
    prompts: Iterable[Any],
    tokenizer: Tokenizer | None,
    config: ModelConfig,
    max_new_tokens: int,
    vision: Callable[[], VisionConfig],
) -> list[Encoded]:
    """Ids for each string, list of messages or list of ids, each with room for `max_new_tokens` after it."""
    if isinstance(prompts, str | Mapping):
        raise UsageError("prompts is a list. For one prompt, pass [prompt].")
    encoded = []
    for number, prompt in enumerate(prompts, 1):
        name = f"Prompt {number}"
        one = encode_prompt(prompt, name, tokenizer, config, vision)
        if len(one.tokens) + max_new_tokens > config.max_context:
            raise PromptTooLong(
                f"{name} is too long: its {len(one.tokens)} tokens and max_new_tokens={max_new_tokens} pass the "
                f"model's context of {config.max_context}. Shorten the prompt, or lower max_new_tokens.",
                name,
                len(one.tokens),
            )
        encoded.append(one)
    return encoded


def encode_prompt(
    prompt: Any, name: str, tokenizer: Tokenizer | None, config: ModelConfig, vision: Callable[[], VisionConfig]
) -> Encoded:
    if isinstance(prompt, Encoded):
        return prompt
    is_chat = is_conversation(prompt)
    if not is_chat and not isinstance(prompt, str):
        if not isinstance(prompt, Iterable):
            raise UsageError(f"{name} is {prompt!r:.40}, and must be text, messages or a list of token ids.")
        return Encoded(checked_ids(prompt, name, config.vocab_size))
    if tokenizer is None:
        raise UsageError("This checkpoint has no tokenizer, so prompts must be lists of token ids.")
    if is_chat and not all(isinstance(item, Mapping) and isinstance(item.get("role"), str) for item in prompt):
        raise UsageError(f"{name}: every message needs a role and a content.")
    for message in as_messages(prompt):
        if message.get("content") is not None or not message.get("tool_calls"):
            _check_content(message.get("content"), name)
    try:
        encoded = tokenise_prompt(prompt, tokenizer, vision)
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from error
    return encoded._replace(tokens=checked_ids(encoded.tokens, name, config.vocab_size))


def tokenise_prompt(prompt: Any, tokenizer: Tokenizer, vision: Callable[[], VisionConfig]) -> Encoded:
    """`vision` is called only if there is an image. Each image's one mark becomes as many tokens as it has."""
    images = images_in(prompt)
    if not images:
        return Encoded(tokenizer.prompt(prompt))
    config = vision()
    marked = tokenizer.prompt(prompt)
    if marked.count(config.image_token) != len(images):
        raise UsageError(
            f"A prompt with {len(images)} images has {marked.count(config.image_token)} image marks after the chat "
            "template. Use a template that takes images. With special_tokens on, keep its mark out of the text."
        )
    tokens: list[int] = []
    placed: list[PromptImage] = []
    for token in marked:
        if token == config.image_token:
            image = images[len(placed)]
            rows, columns = token_grid(image, config)
            placed.append(PromptImage(image, len(tokens) + 1, rows, columns))
            tokens += [config.begin_token, *[token] * (rows * columns), config.end_token]
        else:
            tokens.append(token)
    return Encoded(tokens, tuple(placed))


def is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt)


def with_thinking(tokenizer: Tokenizer | None, think: bool | None) -> Tokenizer | None:
    """Refuses a switch that would change nothing."""
    if think is None:
        return tokenizer and tokenizer.for_thinking(None)
    if tokenizer is None or tokenizer.for_thinking(True).prompt("?") == tokenizer.for_thinking(False).prompt("?"):
        raise UsageError("think does not apply: this checkpoint has no chat template with a thinking switch.")
    return tokenizer.for_thinking(think)


def offering_tools(tokenizer: Tokenizer | None, prompts: Iterable[Any], options: Mapping[str, Any]) -> Tokenizer | None:
    """With the `tools` among the keywords of `generate`."""
    tools = options.get("tools")
    if tools is None or not checked_tools(tools):
        return tokenizer
    if tokenizer is None or not all(isinstance(prompt, str) or is_conversation(prompt) for prompt in prompts):
        raise UsageError("tools does not apply to token ids, which are used as given. Pass text or messages.")
    for name in ("json_schema", "regex"):
        if options.get(name) is not None:
            raise UsageError(f"{name} covers the whole answer, and so leaves no room for a call. Leave out tools.")
    return tokenizer.with_tools(tools)


def with_fixed(
    encoded: Encoded,
    template: Any,
    gap: str,
    name: str,
    prompt: Any,
    tokenizer: Tokenizer | None,
    config: ModelConfig,
    stops: Sequence[int],
    max_new_tokens: int,
) -> Encoded:
    """`encoded`, the tokens of `prompt`, with the start of its reply fixed as `template` says."""
    fixed = encode_fixed(() if template is None else template, gap, name, prompt, tokenizer, config.vocab_size, stops)
    if len(fixed) > max_new_tokens:
        raise UsageError(f"{name} has {len(fixed)} tokens. Raise max_new_tokens from {max_new_tokens}.")
    tokens = encoded.tokens
    if tokenizer and isinstance(template, str) and (isinstance(prompt, str) or is_conversation(prompt)):
        # In the prompt, as in vLLM, whose authors found it far worse in the canvas.
        tokens = tokens + tokenizer.unwritten_thought(prompt)
    if len(tokens) + max_new_tokens > config.max_context:
        raise UsageError(f"{name} follows an empty thought, for which the context has no room. Lower max_new_tokens.")
    return encoded._replace(tokens=tokens, fixed=fixed)


def encode_fixed(
    template: Any, gap: str, name: str, prompt: Any, tokenizer: Tokenizer | None, vocab_size: int, stops: Sequence[int]
) -> list[int | None]:
    """The start of a reply, from text in which each `gap` is one token, or from a list of ids and None."""
    if isinstance(template, str):
        if tokenizer is None:
            raise UsageError("This checkpoint has no tokenizer, so fixed must hold lists of token ids and None.")
        _check_content(template, name)
        pieces = [[*_mid_text(piece, tokenizer), None] for piece in template.split(gap)]
        template = [*_reply_opening(prompt, tokenizer), *(token for piece in pieces for token in piece)][:-1]
    if not isinstance(template, list | tuple):
        raise UsageError(f"{name} must be text, or a list of token ids with None for each gap.")
    checked_ids([token for token in template if token is not None], name, vocab_size, may_be_empty=True)
    if any(token in stops for token in template[:-1]):
        raise UsageError(f"{name} goes on after a stop token, where the reply would end. Remove it.")
    return list(template)


def _mid_text(text: str, tokenizer: Tokenizer) -> list[int]:
    """The tokens of `text` after other text. Alone, it would get a space before it from SentencePiece."""
    alone = tokenizer.document(text).tolist()
    before = tokenizer.document("\n").tolist()
    if tokenizer.spell(before + alone) == tokenizer.spell(before) + text:
        return alone
    together = tokenizer.document("\n" + text).tolist()
    return together[len(before) :] if together[: len(before)] == before else alone


def _reply_opening(prompt: Any, tokenizer: Tokenizer) -> list[int]:
    """What the template puts before every answer, such as an empty thought."""
    if not isinstance(prompt, str) and not is_conversation(prompt):
        return []
    return list(os.path.commonprefix([tokenizer.reply(prompt, answer) for answer in "A7"]))  # noqa: RUF071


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


def _check_content(content: Any, name: str) -> None:
    for part in parts_of(content) if isinstance(content, str | list | tuple) else [None]:
        if not isinstance(part, Mapping) or part.get("type") not in ("text", *IMAGE_TYPES):
            raise UsageError(f"{name}: a message's content is text, or a list of parts whose type is text or image.")
        text = part.get("text") if part["type"] == "text" else ""
        if not isinstance(text, str) or text != text.encode(errors="replace").decode():
            raise UsageError(f"{name} is not valid Unicode text.")
