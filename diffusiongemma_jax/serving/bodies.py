"""The bodies of requests, as OpenAI's API has them. A key that is not here or among the sampler's is refused."""

import dataclasses
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import Field

from diffusiongemma_jax.core.errors import unknown
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.serving.errors import ApiError
from diffusiongemma_jax.serving.limits import MAX_ALTERNATIVES, MAX_CHOICES, MAX_MESSAGES

# Our keys, each with its keyword of `generate`. OpenAI's `stop` has the name of our stop rule.
_NOT_BY_NAME = {"stop", "max_new_tokens", "corruption", "corruption_args"}
_OURS = {field.name: field.name for field in dataclasses.fields(SamplerSettings) if field.name not in _NOT_BY_NAME}
_OURS |= {"stop_rule": "stop", "regex": "regex"}
# OpenAI's keys that are not implemented, each with the values at which it asks for nothing.
_UNIMPLEMENTED: dict[str, list[Any]] = {
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "logit_bias": [{}],
    "best_of": [1],
    "suffix": [""],
    "store": [False],
    "modalities": [["text"]],
    "parallel_tool_calls": [True],
    "service_tier": ["auto", "default"],
    **{name: [] for name in ("audio", "prediction", "reasoning_effort", "verbosity", "web_search_options")},
    **{name: [] for name in ("functions", "function_call")},
}


class _Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, extra="forbid")

    ignored: ClassVar[frozenset[str]] = frozenset()  # keys that never change a reply

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_idle_keys(cls, given: Any) -> Any:
        """Clients send null for a key that they leave alone."""
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None and key not in cls.ignored}


class ImageUrl(_Strict):
    url: str
    detail: Literal["auto", "high"] = "auto"  # An image always gets as many tokens as the model takes.


class TextPart(_Strict):
    ignored = frozenset({"cache_control"})

    type: Literal["text"]
    text: str


class ImagePart(_Strict):
    type: Literal["image_url"]
    image_url: ImageUrl


class Message(_Strict):
    ignored = frozenset({"parsed", "annotations"})  # Clients add them to a reply, which is then sent back.

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[Annotated[TextPart | ImagePart, Field(discriminator="type")]] = Field(default_factory=list)
    name: str = ""
    reasoning_content: str = ""
    tool_calls: list[dict[str, Any]] = Field(default_factory=list)
    tool_call_id: str = ""

    @pydantic.field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        if not isinstance(content, str | list):
            raise ValueError("it must be text, or a list of parts")
        return [{"type": "text", "text": content}] if isinstance(content, str) else content


class JsonSchema(_Strict):
    name: str = ""
    description: str = ""
    strict: bool = True  # A schema is enforced either way.
    value: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None


class StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Body(_Strict):
    """What the two endpoints share."""

    model_config = pydantic.ConfigDict(extra="allow")
    ignored = frozenset({"user", "metadata", "safety_identifier", "prompt_cache_key"})

    model: str = ""
    max_tokens: int | None = Field(None, ge=0)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = None
    stop: str | list[str] = Field(default_factory=list)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat()

    @classmethod
    def read(cls, text: bytes) -> Self:
        try:
            return cls.model_validate_json(text)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            param = ".".join(map(str, first["loc"])) or None
            reason = "Not implemented" if first["type"] == "extra_forbidden" else first["msg"]
            raise ApiError(f"{param or 'The request'}: {reason}.", param=param) from error

    def options(self) -> dict[str, Any]:
        """The keywords of `generate` among the other keys."""
        given = self.model_extra or {}
        for name, value in given.items():
            if name in _UNIMPLEMENTED and value not in _UNIMPLEMENTED[name]:
                raise ApiError(f"{name} is not implemented. Leave it out.", param=name, code="unsupported_parameter")
            if name not in {*_OURS, *_UNIMPLEMENTED}:
                message = str(unknown("parameter", name[:100], [*_OURS, *type(self).model_fields]))
                raise ApiError(message, param=name, code="unknown_parameter")
        return {_OURS[name]: value for name, value in given.items() if name in _OURS}


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_ALTERNATIVES)
    tools: list[dict[str, Any]] = Field(default_factory=list)
    tool_choice: Literal["auto", "none"] = "auto"


class CompletionBody(Body):
    prompt: str | list[str] | list[int] | list[list[int]]
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_ALTERNATIVES)

    @property
    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)
