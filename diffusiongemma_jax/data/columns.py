"""Which of a record's columns is its prompt, its response and so on, and which were never looked at."""

import dataclasses
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.data.tables import JSON_DECODER, column_name

# In order of preference.
PROMPTS = ("prompt", "question", "puzzle", "instruction", "input", "problem")
RESPONSES = ("response", "completion", "answer", "solution", "output")
CONVERSATIONS = ("messages", "conversations", "conversation")
PASSAGES = ("context", "passage", "article", "paragraph", "story")
SYSTEM = ("system", "system_prompt")
CHOICES = ("choices", "options")
TOOLS = "tools"
SPLITS = ("split", "data_split", "subset", "set", "partition")
MASKS = ("weight", "loss_weight", "loss_mask", "train", "trainable")  # of a whole record
NO_PASSAGE = "none"
_TEXT = "text"
_ABOUT_THE_RECORD = (*SPLITS, *MASKS, "label", "extra_info")
_USUAL = {*PROMPTS, *RESPONSES, *CONVERSATIONS, *PASSAGES, *SYSTEM, *CHOICES, TOOLS, _TEXT, *_ABOUT_THE_RECORD}


class Found(NamedTuple):
    """The names of the columns that a record is read from. Those that it lacks are empty."""

    prompt: str = ""
    response: str = ""
    conversation: str = ""
    text: str = ""


@dataclass(frozen=True)
class Columns:
    """The columns that the user named, as `column_name` spells them. Others are recognised by their usual names."""

    prompt: str = ""
    response: str = ""
    text: str = ""
    context: str = ""
    # These two are read only if they are named.
    thought: str = ""
    image: str = ""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, column_name(getattr(self, field.name)))

    @classmethod
    def of(cls, settings: object) -> "Columns":
        """From whichever of `prompt_column` and its like `settings` has."""
        return cls(*(getattr(settings, f"{field.name}_column", "") for field in dataclasses.fields(cls)))

    @property
    def named(self) -> list[str]:
        context = "" if self.context == NO_PASSAGE else self.context
        return [name for name in (self.prompt, self.response, self.text, context, self.thought, self.image) if name]

    def find(self, names: Iterable[str], needs_response: bool) -> Found | None:
        """None if `names` make no record. Where a response is needed, a document will do too."""
        present = set(names)

        def first(named: str, usual: Collection[str]) -> str:
            if named:
                return named if named in present or _root(named) in present else ""
            return next((name for name in usual if name in present), "")

        if self.text:
            return Found(text=self.text) if first(self.text, ()) else None
        prompt = first(self.prompt, PROMPTS)
        response = first(self.response, RESPONSES)
        conversation = first("", CONVERSATIONS)
        if conversation and not self.response and (not self.prompt or prompt == conversation):
            return Found(response=response, conversation=conversation)
        if prompt and (response or not (needs_response or self.response)):
            return Found(prompt, response)
        if prompt and self.prompt and not self.response:
            return Found(conversation=prompt)
        is_document = needs_response and _TEXT in present and not (response or self.prompt or self.response)
        return Found(prompt, text=_TEXT) if is_document else None

    def may_read(self, name: str) -> bool:
        """Whether a column is worth loading from a file that stores each apart."""
        return name in _USUAL or any(name in (named, _root(named)) for named in self.named)

    def missing(self, place: str, found: str, needs_response: bool) -> UsageError:
        wanted = f"a prompt column ({self.prompt or ', '.join(PROMPTS)})"
        if needs_response or self.response:
            wanted += f" and a response column ({self.response or ', '.join(RESPONSES)})"
        if not (self.prompt or self.response):
            wanted += ", or messages" + (", or text" if needs_response else "")
        keys = "data.prompt_column and data.response_column, or data.text_column"
        if not needs_response:
            keys = "prompt_column and response_column" if self.response else "prompt_column"
        return UsageError(
            f"{place}: expected {f'the column {self.text}' if self.text else wanted}, but found {found[:120]!r}. "
            f"Rename them, or set {keys}."
        )


class Cells(dict[str, Any]):
    """A record's cells. It remembers which are read, by the reader or by a task, so that the rest can be named."""

    def __init__(self, cells: dict[str, Any], read: set[str]) -> None:
        super().__init__(cells)
        self.read = read

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


def nested_cell(place: str, row: dict[str, Any], name: str) -> tuple[Any, list[str]]:
    """The value at a dotted `name`, such as `answers.text`, and the names of the keys beside it.

    In a list, a number picks an item, and a key is looked up in every item.
    """
    path, *keys = name.split(".")
    value = row[path]
    beside = []
    for key in keys:
        if isinstance(value, str):  # A spreadsheet's cell holds an object as JSON.
            try:
                value = JSON_DECODER.decode(value)
            except (ValueError, RecursionError) as error:
                raise UsageError(f"{place}: {path} is not JSON, and so has no {key!r}.") from error
        if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        else:
            items = [_by_name(item) for item in (value if isinstance(value, list) else [value])]
            if not all(key in item for item in items):
                raise UsageError(f"{place}: {path} has no {key!r}, but {value!r:.80}.")
            beside += [f"{path}.{other}" for item in items for other in item if other != key]
            value = [item[key] for item in items] if isinstance(value, list) else items[0][key]
        path += f".{key}"
    return value, beside


def _by_name(value: Any) -> dict[str, Any]:
    return {column_name(key): item for key, item in value.items()} if isinstance(value, dict) else {}


def _root(name: str) -> str:
    return name.partition(".")[0]
