"""Tools and tool calls, from the spellings that users have to the one that chat templates take."""

import json
from collections.abc import Mapping
from typing import Any

from diffusiongemma_jax.core.errors import UsageError, brief
from diffusiongemma_jax.text.messages import Messages

ToolCall = dict[str, Any]  # {"id": …, "type": "function", "function": {"name": …, "arguments": {…}}}

_MAX_DEPTH = 32  # Templates recurse into schemas and arguments.


def checked_tools(tools: Any) -> list[dict[str, Any]]:
    """OpenAI's list of tools. A function's schema alone is taken as that tool."""
    if not isinstance(tools, list | tuple):
        raise UsageError('tools is a list, such as [{"type": "function", "function": {"name": "…", "parameters": …}}].')
    functions = [_function_of(tool, f"Tool {number}") for number, tool in enumerate(_as_json(tools, "tools"), 1)]
    names = set()
    for function in functions:
        if function["name"] in names:
            raise UsageError(f"Two tools are called {function['name']!r:.60}. Rename one.")
        if not isinstance(function.get("parameters", {}), dict):
            raise UsageError(f"The parameters of the tool {function['name']!r:.60} must be a JSON schema.")
        names.add(function["name"])
    return [{"type": "function", "function": function} for function in functions]


def checked_calls(calls: Any) -> list[ToolCall]:
    """With each call's arguments as an object. OpenAI's API has them as JSON text."""
    if not isinstance(calls, list | tuple):
        raise UsageError('tool_calls is a list, such as [{"function": {"name": "…", "arguments": {…}}}].')
    checked = []
    for number, call in enumerate(_as_json(calls, "tool_calls"), 1):
        function = _function_of(call, f"Tool call {number}")
        unknown = function.keys() - {"name", "arguments", "id", "type", "index"}
        if unknown:
            raise UsageError(f"Tool call {number} has {min(unknown)!r:.40}. A call has a name and arguments.")
        arguments = _arguments(function.get("arguments"), f"The arguments of tool call {number}")
        named = {"id": str(call["id"])} if call.get("id") else {}
        checked.append({**named, "type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return checked


def with_ids(calls: list[ToolCall], first: int = 0) -> list[ToolCall]:
    """Mistral's templates insist on ids of nine letters and digits."""
    return [{"id": f"call{number:05d}", **call} for number, call in enumerate(calls, first)]


def with_paired_calls(messages: Messages) -> Messages:
    """Checks each call, and gives a result that has no id that of its call, since Gemma 4's template pairs them so."""
    paired = []
    waiting: list[ToolCall] = []
    count = 0
    for given in messages:
        message = {key: value for key, value in given.items() if key != "tool_calls"}
        if given.get("tool_calls"):
            waiting = with_ids(checked_calls(given["tool_calls"]), count)
            count += len(waiting)
            message |= {"content": given.get("content") or "", "tool_calls": list(waiting)}
        elif given["role"] == "tool":
            call = next((call for call in waiting if _answers(given, call)), None)
            if call:
                waiting.remove(call)
                message["tool_call_id"] = call["id"]
        paired.append(message)
    return paired


def _answers(result: Mapping[str, Any], call: ToolCall) -> bool:
    if result.get("tool_call_id"):
        return str(result["tool_call_id"]) == call["id"]
    return result.get("name") in (None, "", call["function"]["name"])


def _function_of(item: Any, name: str) -> dict[str, Any]:
    is_function = isinstance(item, dict) and item.get("type") in (None, "function")
    function = item.get("function", item) if is_function else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"].strip():
        raise UsageError(f'{name} must be a function with a name, as in {{"function": {{"name": "…"}}}}.')
    return {key: value for key, value in function.items() if value is not None and key != "type"}


def _arguments(given: Any, name: str) -> dict[str, Any]:
    if isinstance(given, str) and given:
        try:
            given = _as_json(json.loads(given), name)
        except (json.JSONDecodeError, RecursionError) as error:
            raise UsageError(f"{name} are not valid JSON: {brief(error, 100)}.") from error
    if given is None or given == "":
        return {}
    if not isinstance(given, dict):
        raise UsageError(f'{name} must be a JSON object, such as {{"city": "Oslo"}}, not {given!r:.60}.')
    return given


def _as_json(value: Any, name: str) -> Any:
    """A copy that holds nothing but JSON's types and valid text."""
    try:
        copy = json.loads(json.dumps(value, ensure_ascii=False, allow_nan=False).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"{name} must hold only JSON values and valid text: {brief(error, 100)}.") from error
    level = [copy]
    for _ in range(_MAX_DEPTH):
        nested = (one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list))
        level = [item for items in nested for item in items]
    if level:
        raise UsageError(f"{name} may be nested {_MAX_DEPTH} deep at most.")
    return copy
