"""How each family of models writes a tool call, and reading the calls out of an answer.

The `ResponseParser` of `transformers` finds the calls. Their bodies are read here: its reader of Gemma 4's notation
takes no key with a hyphen or a space, and one bad call would make it lose the whole reply.
"""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from diffusiongemma_jax.text.tools import ToolCall, checked_calls

_BREAK = "\ufdd2"  # a noncharacter, which keeps a mark that is only spelt from being read as one
_QUOTE = '<|"|>'
_GEMMA_KEY = re.compile(r"(?<=[{,])([^{}\[\],:]+):")


class CallFormat(NamedTuple):
    """The marks around a call and inside it."""

    opening: str
    closing: str  # empty if a call runs to the next one, or to the end of the turn
    inner: tuple[str, ...]
    read_body: Callable[[str], Any]

    @property
    def marks(self) -> list[str]:
        return [mark for mark in (self.opening, self.closing, *self.inner) if mark]

    def read(self, answer: str, cut: bool) -> tuple[str, list[ToolCall]]:
        """The text and the calls. A call that does not parse stays in the text, and one that is `cut` off is neither.

        While an answer is `cut`, what may yet open a call is held back, so its text only grows as it goes on.
        """
        from transformers.utils.chat_parsing import ResponseParser

        parser = ResponseParser(self._response_template(), prefix="")
        events = parser.feed(answer) + ([] if cut else parser.finalize()[1])
        text = ""
        calls = []
        for event in events:
            if (event["type"], event["field"]) == ("region_chunk", "text"):
                text += event["text"]
            elif (event["type"], event["field"]) == ("region_close", "call"):
                try:
                    calls += checked_calls(self.read_body(event["value"]))
                except (ValueError, RecursionError):
                    text += self.opening + event["value"] + self.closing
        return unbroken(text), calls

    def _response_template(self) -> dict[str, Any]:
        opening = re.escape(self.opening)
        closing = {"close": self.closing} if self.closing else {"close_pattern": f"(?={opening})"}
        call = {"open_pattern": rf"\n{{0,2}}{opening}", **closing, "repeats": True, "content_args": {"strip": False}}
        return {"start_anchor": self.opening, "fields": {"call": call, "text": {}}}


def broken(text: str, marks: list[str]) -> str:
    """`text`, in which no spelling of `marks` counts as one."""
    for mark in marks:
        text = text.replace(mark, mark[0] + _BREAK + mark[1:])
    return text


def unbroken(text: str) -> str:
    return text.replace(_BREAK, "")


def _json(text: str) -> Any:
    return json.loads(unbroken(text), strict=False)  # Models write line breaks inside strings.


def _read_hermes(body: str) -> Any:
    """`{"name": "weather", "arguments": {"city": "Oslo"}}`"""
    return [_json(body)]


def _read_gemma(body: str) -> Any:
    """`call:weather{city:<|"|>Oslo<|"|>}`: JSON with bare keys, and with nothing escaped in its strings."""
    found = re.fullmatch(r"\s*call:([^{]+)(\{.*)", body, re.DOTALL)
    pieces = found[2].split(_QUOTE) if found else []
    if not found or len(pieces) % 2 == 0:
        raise ValueError("not a call")
    pieces[::2] = [_GEMMA_KEY.sub(_quoted_key, piece) for piece in pieces[::2]]
    pieces[1::2] = [json.dumps(unbroken(piece)) for piece in pieces[1::2]]
    return [{"name": unbroken(found[1]).strip(), "arguments": _json("".join(pieces))}]


def _quoted_key(found: re.Match[str]) -> str:
    key = unbroken(found[1]).strip()
    return json.dumps(key) + ":" if key else found[0]


def _read_mistral(body: str) -> Any:
    """`weather[ARGS]{"city": "Oslo"}`, perhaps with `[CALL_ID]`; or in the older templates, a JSON list of calls."""
    head, has_arguments, arguments = body.partition("[ARGS]")
    if not has_arguments or body.lstrip().startswith("["):
        return _json(body)
    name, _, call_id = head.partition("[CALL_ID]")
    return [{"id": unbroken(call_id).strip(), "name": unbroken(name).strip(), "arguments": _json(arguments)}]


KNOWN_FORMATS = (
    CallFormat("<|tool_call>", "<tool_call|>", (_QUOTE,), _read_gemma),
    CallFormat("<tool_call>", "</tool_call>", (), _read_hermes),
    CallFormat("[TOOL_CALLS]", "", ("[ARGS]", "[CALL_ID]"), _read_mistral),
)
