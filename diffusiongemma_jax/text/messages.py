"""Messages, whose content is text or a list of text and image parts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from diffusiongemma_jax.core.errors import UsageError

Messages = Sequence[Mapping[str, Any]]

IMAGE_TYPES = ("image", "image_url")
_SOURCE_KEYS = ("image", "image_url", "path", "url")
# Templates drop an earlier turn's thought by design, and most pair a tool's result with its call by their order.
_MAY_GO_UNREAD = {"assistant": ("reasoning", "reasoning_content", "thinking"), "tool": ("tool_call_id", "name")}


def as_messages(prompt: str | Messages) -> Messages:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def only_turn(prompt: str | Messages) -> str:
    if [turn["role"] for turn in as_messages(prompt)] != ["user"] or images_in(prompt):
        raise UsageError(
            "This model continues text and has no chat template, so a prompt is text or a single user message. "
            "For conversations, use an instruction-tuned model, or put a chat_template.jinja in a base model's folder."
        )
    refuse_extra_keys(as_messages(prompt))
    return text_of(as_messages(prompt)[0]["content"])


def extra_keys(message: Mapping[str, Any]) -> list[str]:
    """The keys that hold something for the model besides a role and a content."""
    usual = ("role", "content", *_MAY_GO_UNREAD.get(message["role"], ()))
    return [key for key, value in message.items() if key not in usual and not _is_empty(value)]


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def refuse_extra_keys(messages: Messages) -> None:
    """For a model that reads only roles and contents."""
    for number, message in enumerate(messages, 1):
        keys = extra_keys(message)
        if keys:
            raise UsageError(
                f"This model has no place for {keys[0]!r} in message {number}. Remove it, or move it into the content."
            )


def parts_of(content: Any) -> Sequence[Mapping[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or ()


def text_of(content: Any, image: str = "") -> str:
    """With `image` for each image."""
    return "".join(image if part["type"] in IMAGE_TYPES else part["text"] for part in parts_of(content))


def source_of(part: Mapping[str, Any]) -> Any:
    """An image part's image, in the spellings of `transformers` and of OpenAI. None if it names none."""
    source = next((part[key] for key in _SOURCE_KEYS if part.get(key) is not None), None)
    return source["url"] if isinstance(source, Mapping) and "url" in source else source


def images_in(prompt: Any) -> list[Any]:
    turns = [turn for turn in prompt if isinstance(turn, Mapping)] if isinstance(prompt, list | tuple) else []
    parts = (part for turn in turns for part in parts_of(turn.get("content")))  # A tool call may have none.
    return [source_of(part) for part in parts if part["type"] in IMAGE_TYPES]


def map_images(prompt: Any, change: Callable[[Any], Any]) -> Any:
    """`prompt` with each image changed. Without any, it is returned as it is."""

    def changed(part: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"type": "image", "image": change(source_of(part))} if part["type"] in IMAGE_TYPES else part

    if not images_in(prompt):
        return prompt
    return [{**turn, "content": list(map(changed, turn["content"]))} if images_in([turn]) else turn for turn in prompt]


def for_display(prompt: Any) -> Any:
    """Without the content of an image that came inside its record, which can be megabytes of text."""
    return map_images(prompt, lambda one: "data:…" if isinstance(one, str) and one.startswith("data:") else one)
