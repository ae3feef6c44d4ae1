"""From the body of a request to the engine's jobs. Whatever can be refused is refused here, before any of them runs."""

import dataclasses
import json
import secrets
from collections.abc import Hashable
from typing import Any

import jax

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.schema import INT32_MAX, check
from diffusiongemma_jax.sampling import Sampler, Until
from diffusiongemma_jax.sampling.model_info import ModelInfo, encode_requests
from diffusiongemma_jax.sampling.options import takes_option
from diffusiongemma_jax.serving import limits
from diffusiongemma_jax.serving.bodies import Body, ChatBody, CompletionBody, ImagePart, Message, TextPart
from diffusiongemma_jax.serving.errors import ApiError
from diffusiongemma_jax.serving.jobs import Job
from diffusiongemma_jax.text.hub_tokenizer import HubTokenizer
from diffusiongemma_jax.text.images import content_of, pixels_in
from diffusiongemma_jax.text.messages import text_of
from diffusiongemma_jax.text.prompts import PromptTooLong
from diffusiongemma_jax.text.tools import checked_tools


class Translator:
    """For one model, which requests call `name`. Use it from one thread."""

    def __init__(self, model: ModelInfo, name: str, context: int) -> None:
        self._model = model
        self._name = name
        self._context = context
        self._programs: set[Hashable] = set()

    def check_name(self, name: str) -> None:
        if name and name != self._name:
            raise ApiError(f"The model here is {self._name!r}, not {name!r:.100}.", 404, "model", "model_not_found")

    def chat(self, body: ChatBody) -> list[Job]:
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs applies only with logprobs.", param="top_logprobs")
        if any(tool["function"].get("strict") for tool in checked_tools(body.tools)):
            raise ApiError("strict is not implemented: a call's arguments are not constrained.", param="tools")
        parts = [part for message in body.messages for part in message.content]
        check("The number of images", sum(isinstance(p, ImagePart) for p in parts), int, at_most=limits.MAX_IMAGES)
        messages = list(map(_as_ours, body.messages))
        without_images = [message | {"content": text_of(message["content"])} for message in messages]
        self._check_size(json.dumps([body.tools, without_images], ensure_ascii=False))
        options = body.options() | {"tools": body.tools if body.tools and body.tool_choice == "auto" else None}
        most = body.max_completion_tokens or body.max_tokens
        if most == 0:
            raise ApiError("max_tokens must be at least 1.", param="max_tokens")
        return self._jobs(self._model, body, [messages], options, most, body.top_logprobs if body.logprobs else None)

    def completion(self, body: CompletionBody) -> list[Job]:
        for prompt in body.prompts:
            self._check_size(prompt)
        options = body.options()
        scores_prompt = body.echo and body.logprobs is not None
        if scores_prompt:  # The prompt's log-probabilities are AR mode's, so the reply's are too.
            options.setdefault("mode", "ar")
        model = self._model
        # The byte tokenizer's marks are no chat template: its models have never seen a prompt without them.
        if isinstance(model.tokenizer, HubTokenizer):
            model = model._replace(tokenizer=model.tokenizer.for_plain_text(True))
            model = model._replace(sampler=dataclasses.replace(model.sampler, think=None))
        return self._jobs(model, body, body.prompts, options, body.max_tokens, body.logprobs, scores_prompt)

    def _jobs(
        self,
        model: ModelInfo,
        body: Body,
        prompts: list[Any],
        options: dict[str, Any],
        max_tokens: int | None,
        alternatives: int | None,
        scores_prompt: bool = False,
    ) -> list[Job]:
        """`alternatives` is None without log-probabilities."""
        self.check_name(body.model)
        check("The number of prompts × n", len(prompts) * body.n, int, at_most=limits.MAX_CHOICES)
        is_repeatable = options.get("temperature") == 0
        options = _without_neutral(options, model) | _constraints(body) | {"max_new_tokens": 1}
        try:
            settings, sampler, encoded = encode_requests(model, prompts, options)
        except PromptTooLong as error:
            raise self._too_long(f"{error.tokens} tokens of prompt and a reply") from error
        check("max_steps", options.get("max_steps", 1), int, at_most=limits.MAX_STEPS)
        check("pass_tokens", options.get("pass_tokens", 2), int, at_most=limits.MAX_PASS_TOKENS)
        if alternatives and not sampler.matches_ar:
            raise ApiError(
                f"In {settings.mode} mode, only the log-probabilities of the reply's own tokens are known. "
                "Ask for 0 alternatives, or set mode to ar or hybrid.",
                param="logprobs",
            )
        constraint = model.constraint(options)
        seed = body.seed if body.seed is not None else 0 if is_repeatable else secrets.randbelow(INT32_MAX)
        assert model.tokenizer is not None
        tokenizer = model.tokenizer.with_tools(options.get("tools"))
        jobs = [
            Job(
                prompt,
                sampler,
                self._room(len(prompt.tokens), max_tokens),
                tokenizer,
                seed=seed % (INT32_MAX + 1),
                index=index,
                monitor=constraint.monitor(prompt.tokens) if constraint else None,
                reports=Until.TOKENS if body.stream else Until.DONE,
                scores_prompt=scores_prompt,
                scores_reply=bool(alternatives),
            )
            for index, prompt in enumerate(prompt for prompt in encoded for _ in range(body.n))
        ]
        scored = sum(job.length if scores_prompt else job.max_new_tokens for job in jobs) * (alternatives or 0)
        check("The number of tokens × alternatives", scored, int, at_most=limits.MAX_LOG_PROBS)
        self._check_programs(sampler)
        return jobs

    def _room(self, prompt_tokens: int, max_tokens: int | None) -> int:
        """The reply's length limit. By default it is the checkpoint's, or what the context leaves."""
        room = self._context - prompt_tokens
        needed = 1 if max_tokens is None else max_tokens
        if needed > room:
            raise self._too_long(f"{prompt_tokens} tokens of prompt and {needed} of reply")
        return min(self._model.sampler.max_new_tokens, room) if max_tokens is None else max_tokens

    def _check_size(self, prompt: str | list[int]) -> None:
        if len(prompt) > self._context * (limits.CHARACTERS_PER_TOKEN if isinstance(prompt, str) else 1):
            raise self._too_long(f"{len(prompt):,} {'characters' if isinstance(prompt, str) else 'tokens'}")

    def _too_long(self, what: str) -> ApiError:
        message = f"{what} do not fit this server's context of {self._context} tokens (--max_context)."
        return ApiError(message, code="context_length_exceeded")

    def _check_programs(self, sampler: Sampler) -> None:
        """A compiled program is never freed."""
        programs = self._programs | {jax.tree.structure(sampler)}
        if len(programs) > limits.MAX_SAMPLERS:
            raise ApiError(f"This server has compiled {len(self._programs)} kinds of sampler. Use one of them again.")
        self._programs = programs


def _as_ours(message: Message) -> dict[str, Any]:
    """Text alone becomes a string, which every chat template takes."""
    parts = [part.model_dump() if isinstance(part, TextPart) else _image(part) for part in message.content]
    has_images = any(part["type"] == "image" for part in parts)
    others = message.model_dump(exclude_defaults=True, exclude={"role", "content"})
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": parts if has_images else text_of(parts), **others}


def _image(part: ImagePart) -> dict[str, Any]:
    """As bytes, since a string could be taken for a path."""
    url = part.image_url.url
    if not url.startswith("data:"):
        raise ApiError("An image must be a data: URL. This server fetches nothing and opens no file.", param="messages")
    try:
        content = content_of(url)
    except ValueError as error:
        raise ApiError("An image's data: URL is not valid base64.", param="messages") from error
    check("An image's number of pixels", pixels_in(content), int, at_most=limits.MAX_IMAGE_PIXELS)
    return {"type": "image", "image": content}


def _without_neutral(options: dict[str, Any], model: ModelInfo) -> dict[str, Any]:
    """Clients send `temperature` and `top_p` by habit, and `generate` refuses an option that has no effect.

    So they are dropped where the reply is what they ask for without them. A mode with no temperature draws as the
    model was tuned to (1), and with a fixed seed it always gives the same reply (0).
    """
    neutral: dict[str, Any] = {"top_p": [1], "temperature": [0, 1]}
    mode = check("mode", options.get("mode", model.sampler.mode), str)
    if takes_option(mode, "temperature", model.config):
        is_greedy = options.get("temperature") == 0
        return {name: value for name, value in options.items() if not (is_greedy and name in ("top_p", "top_k"))}
    for name, values in neutral.items():
        if options.get(name, 1) not in values:
            raise ApiError(
                f"{name} does not apply in {mode} mode. Leave it out, or in extra_body set temperature_start and "
                "temperature_end, or the mode ar or hybrid.",
                param=name,
            )
    return {name: value for name, value in options.items() if name not in neutral}


def _constraints(body: Body) -> dict[str, Any]:
    form = body.response_format
    if (form.type == "json_schema") != (form.json_schema is not None):
        raise UsageError("response_format has a json_schema if, and only if, that is its type.")
    schema = form.json_schema.value if form.json_schema else {"type": "object"} if form.type == "json_object" else None
    if body.stop and schema is not None:
        raise ApiError("stop does not apply with response_format, which says how the answer ends.", param="stop")
    stops = [body.stop] if isinstance(body.stop, str) else body.stop
    return {"json_schema": schema, "stop_strings": [stop for stop in stops if stop]}
