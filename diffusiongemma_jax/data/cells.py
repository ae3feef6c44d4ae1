"""A cell as text, or as a conversation."""

import re
from typing import Any, NamedTuple

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.data.tables import AMBIGUOUS, JSON_DECODER, column_name
from diffusiongemma_jax.hub.messages import IMAGE_TYPES, source_of, text_of

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "model", "gpt", "bot"), "assistant"),
}
# Leaving these out would train the model on a turn that says something else.
_UNSUPPORTED = ("tool_calls", "function_call")
_THOUGHTS = ("reasoning", "reasoning_content", "thinking")
_OPENS_OBJECTS = re.compile(r"\s*\[\s*\{")


class Turn(NamedTuple):
    role: str
    content: Any  # text, or a list of parts if there is an image among them
    supervised: bool = False
    thought: str | None = None


def as_text(place: str, name: str, value: Any) -> str:
    if value is AMBIGUOUS:
        raise UsageError(f"{place}: {name} has two values. Remove one.")
    if isinstance(value, int | float):  # From Parquet. In JSON, numbers are text already.
        if value != value:
            raise UsageError(f"{place}: {name} must be text, not NaN.")
        return str(value).lower()
    if not isinstance(value, str):
        raise UsageError(f"{place}: {name} must be text, not {'null' if value is None else repr(value)[:60]}.")
    if not value.isascii() and value != value.encode(errors="replace").decode():
        raise UsageError(f"{place}: {name} holds half of a Unicode surrogate pair. Remove it.")
    return str(value)


def holds_turns(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def parsed_turns(value: Any) -> Any:
    """The list of messages whose JSON is in a spreadsheet's cell. Any other value stays as it is."""
    if not isinstance(value, str) or not _OPENS_OBJECTS.match(value):
        return value
    try:
        parsed = JSON_DECODER.decode(value)
    except (ValueError, RecursionError):
        return value
    return parsed if parsed[0].keys() >= {"role", "content"} or parsed[0].keys() >= {"from", "value"} else value


def as_turns(place: str, name: str, value: Any) -> list[Turn]:
    """ShareGPT's `from` and `value` work too."""
    if not isinstance(value, list) or not value or not all(isinstance(message, dict) for message in value):
        raise UsageError(f'{place}: {name} must be a list of messages, such as [{{"role": "user", "content": "…"}}].')
    return [_turn(f"{place}, message {number}", message) for number, message in enumerate(value, 1)]


def _turn(place: str, message: dict[str, Any]) -> Turn:
    message = {column_name(key): value for key, value in message.items() if value is not None}
    named, content = message.get("role", message.get("from")), message.get("content", message.get("value"))
    if (role := _ROLES.get(column_name(str(named)))) is None:
        raise UsageError(f"{place}: the role must be system, user or assistant, not {named!r:.40}.")
    for key in _UNSUPPORTED:
        if message.get(key):
            raise UsageError(f"{place}: {key} is not supported. Remove it, to train on the content alone.")
    content = _parts(place, role, content) if isinstance(content, list) else as_text(place, "content", content)
    thoughts = {as_text(place, key, message[key]) for key in _THOUGHTS if message.get(key)}
    if len(thoughts) > 1 or (thoughts and role != "assistant"):
        raise UsageError(f"{place}: only the assistant has a thought, and only one, in {' or '.join(_THOUGHTS)}.")
    if (weight := as_text(place, "weight", message.get("weight", 1))) not in ("0", "1", "0.0", "1.0"):
        raise UsageError(f"{place}: weight must be 1, or 0 for a turn that is not trained on.")
    return Turn(role, content, role == "assistant" and float(weight) == 1, min(thoughts, default=None))


def _parts(place: str, role: str, content: list[Any]) -> Any:
    kinds = ("text", *IMAGE_TYPES) if role == "user" else ("text",)
    if not all(isinstance(part, dict) and part.get("type") in kinds for part in content):
        raise UsageError(f"{place}: only text is supported in a message's content, and images in a user's.")
    parts = [
        {"type": "text", "text": as_text(place, "text", part.get("text"))}
        if part["type"] == "text"
        else {"type": "image", "image": source_of(part)}
        for part in content
    ]
    return parts if any(part["type"] == "image" for part in parts) else text_of(parts)
