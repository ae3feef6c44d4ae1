"""A cell as text, or as a conversation."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.data.columns import Cells
from diffusiongemma_jax.data.delimited import ErrorValue
from diffusiongemma_jax.data.notes import Notes
from diffusiongemma_jax.data.tables import AMBIGUOUS, JSON_DECODER, column_name
from diffusiongemma_jax.data.tools import calls_in, json_in
from diffusiongemma_jax.text.messages import IMAGE_TYPES, source_of, text_of
from diffusiongemma_jax.text.tools import ToolCall

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "model", "gpt", "bot"), "assistant"),
    "tool": "tool",
}
_OF_A_RESULT = ("tool_call_id", "name")
_THOUGHTS = ("reasoning", "reasoning_content", "thinking")
# How other trainers say whether a turn is trained on. torchtune's `masked` says the opposite.
_TRAINED = ("weight", "loss_weight", "loss", "loss_mask", "train", "training", "trainable")
_MASKED = "masked"
_FLAGS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
_LIKE_A_MASK = re.compile("loss|train|mask|weight|learn|ignore|skip|supervis|label")
_PART_TYPES = ("text", *IMAGE_TYPES)
_PART_KEYS = {"type", "text", "image", "image_url", "path", "url"}
_OPENS_OBJECTS = re.compile(r"\s*\[\s*\{")


class Turn(NamedTuple):
    role: str
    content: Any  # text, or a list of parts if there is an image among them
    supervised: bool = False
    thought: str | None = None
    tool_calls: Sequence[ToolCall] = ()
    answers: Mapping[str, str] = {}  # which call a tool's result belongs to


def as_text(place: str, name: str, value: Any) -> str:
    """The cell of the column `name`. Refuses one that is neither text nor a number."""
    if value is AMBIGUOUS:
        raise UsageError(f"{place}: {name} has two values. Remove one.")
    if isinstance(value, ErrorValue):
        raise UsageError(f"{place}: {name} is {value}, a spreadsheet's mark of a failed formula. Mend or remove it.")
    if isinstance(value, int | float):  # From Parquet. In JSON, numbers are text already.
        if value != value:
            raise UsageError(f"{place}: {name} must be text, not NaN.")
        return str(value).lower()
    if not isinstance(value, str):
        raise UsageError(f"{place}: {name} must be text, not {'null' if value is None else repr(value)[:60]}.")
    if not value.isascii() and value != value.encode(errors="replace").decode():
        raise UsageError(f"{place}: {name} holds half of a Unicode surrogate pair. Remove it.")
    return str(value)


def role_of(name: Any) -> str | None:
    return _ROLES.get(column_name(str(name)))


def says_no(value: Any) -> bool:
    """Whether a cell is 0 or false, or is a list that holds one."""
    if isinstance(value, list):
        return any(map(says_no, value))
    return _FLAGS.get(str(value).strip().lower()) is False


def holds_turns(value: Any) -> bool:
    """Whether a cell is a list of messages."""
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


def as_turns(place: str, name: str, value: Any, notes: Notes) -> list[Turn]:
    """ShareGPT's `from` and `value` work too."""
    if not isinstance(value, list) or not value or not all(isinstance(message, dict) for message in value):
        raise UsageError(f'{place}: {name} must be a list of messages, such as [{{"role": "user", "content": "…"}}].')
    return [_turn(f"{place}, message {number}", message, notes) for number, message in enumerate(value, 1)]


def _turn(place: str, given: dict[str, Any], notes: Notes) -> Turn:
    # In Parquet, each message has the keys of all the others, with no value.
    message = Cells({column_name(key): value for key, value in given.items() if value is not None}, set())
    named = message.get("role" if "role" in message else "from")
    role = role_of(named)
    if role is None:
        raise UsageError(f"{place}: the role must be system, user, assistant or tool, not {named!r:.40}.")
    if message.get("function_call"):  # Without it, the turn would say something else.
        raise UsageError(f'{place}: function_call is not read. Write it as "tool_calls": [{{"function": …}}].')
    calls = calls_in(place, message.get("tool_calls"))
    if calls and role != "assistant":
        raise UsageError(f"{place}: only the assistant has tool_calls.")
    answers = {key: as_text(place, key, message[key]) for key in _OF_A_RESULT if role == "tool" and message.get(key)}
    content = message.get("content" if "content" in message else "value", "" if calls else None)
    if role == "tool" and _is_data(content):
        content = json.dumps(json_in(place, "content", content), ensure_ascii=False, default=str)
    content = _parts(place, role, content, notes) if isinstance(content, list) else as_text(place, "content", content)
    thoughts = {as_text(place, key, message[key]) for key in _THOUGHTS if message.get(key)}
    if len(thoughts) > 1 or (thoughts and role != "assistant"):
        raise UsageError(f"{place}: only the assistant has a thought, and only one, in {' or '.join(_THOUGHTS)}.")
    is_trained = _is_trained(place, message)
    if is_trained and role != "assistant":
        notes.add("a turn that is not the assistant's is marked for training, and is only context")
    _name_unread(place, message.keys() - message.read, notes)
    return Turn(
        role, content, role == "assistant" and is_trained is not False, min(thoughts, default=None), calls, answers
    )


def _is_data(result: Any) -> bool:
    """Whether a tool's result is an object or a list, and not a message's parts."""
    if isinstance(result, list):
        return not result or not all(isinstance(part, dict) and part.get("type") in _PART_TYPES for part in result)
    return isinstance(result, dict)


def _is_trained(place: str, message: Cells) -> bool | None:
    """None if the message does not say."""
    verdicts = set()
    for key in (*_TRAINED, _MASKED):
        if key in message:
            flag = _FLAGS.get(as_text(place, key, message[key]).lower())
            if flag is None:
                raise UsageError(f"{place}: {key} must be 1 or 0, or true or false. A turn is trained on or is not.")
            verdicts.add(flag != (key == _MASKED))
    if len(verdicts) > 1:
        raise UsageError(f"{place}: its keys disagree on whether it is trained on. Keep one, such as weight.")
    return verdicts.pop() if verdicts else None


def _name_unread(place: str, keys: set[str], notes: Notes) -> None:
    for key in sorted(keys):
        if _LIKE_A_MASK.search(key):
            raise UsageError(
                f"{place}: the key {key!r:.40} may say what is trained on, and is not known here. "
                'Mask a whole turn with "weight": 0, or remove the key.'
            )
        notes.add_name("these keys of messages are not read", key)


def _parts(place: str, role: str, content: list[Any], notes: Notes) -> Any:
    kinds = _PART_TYPES if role == "user" else ("text",)
    if not all(isinstance(part, dict) and part.get("type") in kinds for part in content):
        raise UsageError(f"{place}: only text is supported in a message's content, and images in a user's.")
    _name_unread(place, {key for part in content for key in part.keys() - _PART_KEYS if part[key] is not None}, notes)
    parts = [
        {"type": "text", "text": as_text(place, "text", part.get("text"))}
        if part["type"] == "text"
        else {"type": "image", "image": source_of(part)}
        for part in content
    ]
    return parts if any(part["type"] == "image" for part in parts) else text_of(parts)
