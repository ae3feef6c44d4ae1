"""What a checkpoint's chat template makes of a prompt and of a reply. All text that comes out is still escaped."""

import json
import os
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from diffusiongemma_jax.core.errors import UsageError, brief
from diffusiongemma_jax.text.call_formats import KNOWN_FORMATS, CallFormat
from diffusiongemma_jax.text.control_tokens import ControlTokens
from diffusiongemma_jax.text.dates import parse_date, template_on
from diffusiongemma_jax.text.messages import Messages, extra_keys, images_in, map_images, parts_of, text_of
from diffusiongemma_jax.text.thoughts import SpeltThought, ThoughtTags
from diffusiongemma_jax.text.tools import ToolCall, checked_calls, with_ids, with_paired_calls

_PROBE = str(10**30 + secrets.randbelow(10**30))  # stands for a text, to find its place in what is rendered
_QUESTION = [{"role": "user", "content": "?"}]
_PARAMETERS = {"type": "object", "properties": {"word": {"type": "string", "description": "?"}}, "required": ["word"]}
_TOOL = {"type": "function", "function": {"name": f"f{_PROBE}", "description": "?", "parameters": _PARAMETERS}}
_CALL = {"type": "function", "function": {"name": f"f{_PROBE}", "arguments": {"word": "a"}}}
_MOST_CHECKED = 4096


@dataclass(frozen=True)
class ChatTemplate:
    """The template of a `transformers` tokenizer, with its switches set."""

    tokenizer: Any
    controls: ControlTokens
    tags: ThoughtTags | None
    think: bool | None
    date: str
    special_tokens: bool
    tools: str  # as JSON, or empty
    checked: set[int]  # hashes of the sequences of roles of which it is known to drop no message

    def prompt(self, messages: Messages) -> str:
        """All that comes before the reply. A message or a key that the template would drop is refused."""
        turns = self._turns(messages)
        text = self._render(turns, add_generation_prompt=True)
        self._refuse_dropped_messages(turns)
        self._refuse_dropped_keys(turns, text)
        for tool in self._tools() or ():
            if tool["function"]["name"] not in text:
                raise UsageError(
                    "The chat template leaves the tools out of this prompt. Start it with a user's message."
                )
        return text

    def reply(self, messages: Messages, response: str, thought: str, calls: Sequence[ToolCall]) -> tuple[str, str]:
        """The prompt, and what the model should write after it, to the end of its turn."""
        turns = self._turns(messages)
        prompt = self._render(turns, add_generation_prompt=True)
        spelt = self._spelt_thought(prompt, response, thought)
        if spelt:
            thought = spelt.thought
            response = spelt.answer
        if thought and self.tags and self.tags.is_closed_in(prompt):
            raise UsageError("This reply has a thought, and its prompt has thinking off. Switch it on, or remove it.")
        # Escaped even where spellings are meant as tokens, or a template would cut the answer at one.
        answer = self.controls.escape(response)
        thought = self.controls.escape(thought)
        earlier_calls = sum(len(turn.get("tool_calls", ())) for turn in turns)
        calls = self.controls.escape(with_ids(checked_calls(calls), earlier_calls))
        has_place = bool(thought) and _PROBE in self._answered(turns, "", _PROBE, calls)
        written = self._turn(turns, prompt, answer, thought if has_place else "", calls)
        for name, text in (("response", answer), ("thought", thought if has_place else "")):
            if text.strip() not in written:
                raise UsageError(f"The chat template changes this {name}, so another would be trained. Mend either.")
        if not has_place:
            written = self._with_own_thought(prompt, written, thought, spelt)
        return prompt, written

    def begun(self, messages: Messages, start: str) -> str:
        """The prompt, and the assistant's turn as far as `start`, the first words of its answer."""
        turns = self._turns(messages)
        prompt = self.prompt(messages)
        turn = self._turn(turns, prompt, self.controls.escape(start) + _PROBE + " ")
        written, _, after = turn.partition(_PROBE)
        if start and not after.startswith(" "):
            written = written.rstrip()  # The template trims an answer, and so the model never saw such a blank.
        return prompt + self.unwritten_thought(messages) + self._with_own_thought(prompt, written, "", None)

    def unwritten_thought(self, messages: Messages) -> str:
        """The empty thought that Gemma 4 writes before an answer, if this revision of its template leaves it out."""
        tags = self.tags
        if not tags or not tags.channel or tags.opening not in self.tokenizer.get_chat_template():
            return ""
        if messages[-1]["role"] == "tool":  # The model's turn is under way.
            return ""
        turns = self._turns(messages)
        prompt = self._render(turns, add_generation_prompt=True)
        if tags.is_open_in(prompt) or tags.is_closed_in(prompt) or tags.closing in self._turn(turns, prompt, _PROBE):
            return ""
        return tags.opening + tags.channel + tags.closing

    def turn_ending(self, followed: bool = False) -> str:
        """What comes after an answer: to the end of the conversation, or if it is `followed`, to the next question."""
        turns = [*_QUESTION, {"role": "assistant", "content": _PROBE}, *(_QUESTION if followed else ())]
        return self._render(turns).rpartition(_PROBE)[2]

    def call_format(self) -> CallFormat:
        """The known format that reads back a call as this template writes it."""
        offering = replace(self, tools=json.dumps([_TOOL]))
        prompt = offering._render(_QUESTION, add_generation_prompt=True)
        if _PROBE not in prompt:
            raise UsageError("This model's chat template has no place for tools. Use a model or a template that has.")
        written = offering._turn(_QUESTION, prompt, "", calls=with_ids([_CALL]))
        written = written.partition(self.tokenizer.eos_token or _PROBE[::-1])[0]
        for known in KNOWN_FORMATS:
            if [call["function"] for call in known.read(written, cut=False)[1]] == [_CALL["function"]]:
                return known
        raise UsageError(
            "This model's chat template writes tool calls in a format that cannot be read here. "
            "Gemma 4's, Mistral's and the JSON of Qwen and Hermes can."
        )

    def _tools(self) -> list[Any] | None:
        tools = json.loads(self.tools) if self.tools else None
        return tools if self.special_tokens else self.controls.escape(tools)

    def _spelt_thought(self, prompt: str, response: str, thought: str) -> SpeltThought | None:
        if self.tags is None:
            return None
        spelt = self.tags.find(response)
        if spelt and thought:
            raise UsageError("This reply has a thought in a field of its own, and another in its response. Remove one.")
        if not spelt and not thought and not self.special_tokens:
            self.tags.refuse_unclear(response, prompt)
        return spelt

    def _turn(
        self, turns: Messages, prompt: str, answer: str, thought: str = "", calls: Sequence[ToolCall] = ()
    ) -> str:
        """The assistant's turn after `prompt`, as the template writes a finished one."""
        whole = self._answered(turns, answer, thought, calls)
        if whole.startswith(prompt):
            # After a tool's result, DiffusionGemma's template writes the header of a turn that its prompt leaves open.
            repeated = self._reply_header() if turns[-1]["role"] == "tool" else ""
            return whole[len(prompt) :].removeprefix(repeated)
        # Some templates end a prompt with a thought, empty or open, that a finished turn lacks.
        header = os.path.commonprefix([self._answered(turns, _PROBE).rpartition(_PROBE)[0], whole])  # noqa: RUF071
        written = whole[len(header) :]
        if self.tags and self.tags.is_open_in(prompt):
            opening = self.tags.opening
            if written.startswith(opening):
                return written.removeprefix(opening).removeprefix(self.tags.channel).lstrip("\n")
        return written

    def _reply_header(self) -> str:
        return self._render(_QUESTION, add_generation_prompt=True).removeprefix(self._render(_QUESTION))

    def _with_own_thought(self, prompt: str, written: str, thought: str, spelt: SpeltThought | None) -> str:
        """`written` after the thought that the template has no place for, or after the close of one that is open."""
        tags = self.tags
        is_open = tags is not None and tags.is_open_in(prompt)
        if thought and not is_open and not spelt:
            raise UsageError("This model's chat template has no place for a thought. Use one that has, or remove it.")
        if tags is None or tags.is_closed_in(prompt):
            return written
        if not thought and tags.closing in (self.controls.unescape(written) if self.special_tokens else written):
            return written
        if tags.closing in written:  # The template's own empty thought gives way.
            written = written.partition(tags.closing)[2].lstrip("\n")
        if spelt:
            opening = "" if is_open else spelt.opening.lstrip() or tags.opening + (tags.channel or "\n")
            return opening + thought + spelt.closing + written
        if not is_open:
            return written
        if self.special_tokens:
            written = written.removeprefix(self.controls.escape(tags.opening))
        ending = "\n" if thought or not tags.channel else ""
        return thought + ending + tags.closing + tags.gap + written

    def _turns(self, messages: Messages) -> Messages:
        messages = with_paired_calls(map_images(messages, lambda source: ""))
        return [self._turn_for_template(message) for message in messages]

    def _turn_for_template(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        # A template needs only to know where the images are, and many take nothing but text.
        if message.get("content") is not None and not images_in([message]):
            message = {**message, "content": text_of(message["content"])}
        if self.special_tokens:
            return message
        escaped = self.controls.escape(message)
        if message["role"] == "assistant" and isinstance(message.get("content"), str):
            # An earlier turn's thought is the template's to keep or drop.
            escaped["content"] = escape_around_thought(message["content"], self.controls, self.tags)
        return escaped

    def _refuse_dropped_messages(self, turns: Messages) -> None:
        has_text = [bool(text_of(turn.get("content")).strip()) for turn in turns]
        layouts = ((turn["role"], *turn, len(parts_of(turn.get("content")))) for turn in turns)
        shape = hash((self.think, bool(self.tools), *has_text, *layouts))
        if shape in self.checked:
            return
        probes = [f"{_PROBE}{index}." for index in range(len(turns))]
        probed = [
            _with_text(turn, probe) if wanted else turn
            for turn, probe, wanted in zip(turns, probes, has_text, strict=True)
        ]
        text = self._render(probed, add_generation_prompt=True)
        for index, turn in enumerate(turns):
            if has_text[index] and probes[index] not in text:
                raise UsageError(
                    f"The chat template leaves out message {index + 1}, whose role is {turn['role']!r}, so the model "
                    "would never see it. Move its text into a user's message, or use a template that takes it."
                )
        if len(self.checked) >= _MOST_CHECKED:
            self.checked.clear()
        self.checked.add(shape)

    def _refuse_dropped_keys(self, turns: Messages, text: str) -> None:
        """Each check renders all the turns, so a key is checked only where a role first and last has it."""
        uses = [(index, turn["role"], key) for index, turn in enumerate(turns) for key in extra_keys(turn)]
        last, first = ({(role, key): (index, key) for index, role, key in order} for order in (uses, uses[::-1]))
        for index, key in sorted({*first.values(), *last.values()}):
            rest = {name: value for name, value in turns[index].items() if name != key}
            try:
                without = self._render([*turns[:index], rest, *turns[index + 1 :]], add_generation_prompt=True)
            except UsageError:  # It cannot do without the key.
                continue
            if without == text:
                raise UsageError(
                    f"The chat template makes no use of {key!r} in message {index + 1}, so the model would never "
                    "see it. Remove it, or move it into the content."
                )

    def _answered(self, turns: Messages, answer: str, thought: str = "", calls: Sequence[ToolCall] = ()) -> str:
        reasoning = dict.fromkeys(("reasoning", "reasoning_content"), thought) if thought else {}
        calling = {"tool_calls": calls} if calls else {}
        return self._render([*turns, {"role": "assistant", "content": answer, **reasoning, **calling}])

    def _render(self, turns: Messages, add_generation_prompt: bool = False) -> str:
        import jinja2

        options: dict[str, Any] = {} if self.think is None else {"enable_thinking": self.think}
        tools = self._tools()
        try:
            template = self.tokenizer.get_chat_template(tools=tools)
            if "strftime_now" in template:
                options["chat_template"] = template_on(parse_date(self.date), template)
            return self.tokenizer.apply_chat_template(
                turns, tools=tools, tokenize=False, add_generation_prompt=add_generation_prompt, **options
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UsageError(f"The chat template refuses these messages: {brief(error)}") from error


def escape_around_thought(response: str, controls: ControlTokens, tags: ThoughtTags | None) -> str:
    """`response` escaped, but for the tags of a thought that it starts with."""
    spelt = tags.find(response) if tags else None
    if spelt is None:
        return controls.escape(response)
    return spelt.opening + controls.escape(spelt.thought) + spelt.closing + controls.escape(spelt.answer)


def _with_text(turn: Mapping[str, Any], text: str) -> Mapping[str, Any]:
    if isinstance(turn["content"], str):
        return {**turn, "content": text}
    return {**turn, "content": [{**part, "text": text} if "text" in part else part for part in turn["content"]]}
