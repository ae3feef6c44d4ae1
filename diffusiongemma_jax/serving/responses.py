"""Runs a request's jobs on the engine, and answers with one object or with server-sent events."""

import asyncio
import contextlib
import functools
import json
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from diffusiongemma_jax.sampling.generation import Snapshot
from diffusiongemma_jax.serving.bodies import Body, ChatBody
from diffusiongemma_jax.serving.choices import Choice
from diffusiongemma_jax.serving.engine import Engine
from diffusiongemma_jax.serving.errors import ApiError


class Answer(Response):
    """Runs the jobs while it is being sent, and cancels them however that ends. `name` is the model's."""

    def __init__(self, engine: Engine, name: str, body: Body, choices: Sequence[Choice]) -> None:
        super().__init__()
        self._engine = engine
        self._request = body
        self._choices = choices
        is_chat = isinstance(body, ChatBody)
        chat_kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._heading = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": chat_kind if is_chat else "text_completion",
            "created": int(time.time()),
            "model": name,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if self._request.stream:
                headers = {"Cache-Control": "no-cache"}
                await StreamingResponse(self._events(), 200, headers, "text/event-stream").stream_response(send)
            else:
                await (await self._whole())(scope, receive, send)
        finally:
            for choice in self._choices:
                choice.job.is_cancelled = True

    async def _whole(self) -> Response:
        try:
            pieces = [piece async for piece in _pieces(self._engine, self._choices)]
            pieces.sort(key=lambda piece: piece["index"])
            return json_response(self._heading | {"choices": pieces, "usage": _usage(self._choices, self._request.n)})
        except Exception as error:
            return error_response(error)

    async def _events(self) -> AsyncIterator[str]:
        try:
            async for piece in _pieces(self._engine, self._choices):
                yield _event(self._heading | {"choices": [piece]})
        except Exception as error:  # The status has been sent, so the error is an event.
            yield _event(ApiError.of(error).body())
            return
        if self._request.stream_options.include_usage:
            yield _event(self._heading | {"choices": [], "usage": _usage(self._choices, self._request.n)})
        yield "data: [DONE]\n\n"


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(_json(content), status, headers, "application/json")


def error_response(error: Exception) -> Response:
    refusal = ApiError.of(error)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(refusal.status)
    return json_response(refusal.body(), refusal.status, headers)


async def _pieces(engine: Engine, choices: Sequence[Choice]) -> AsyncIterator[dict[str, Any]]:
    """Only each job's latest snapshot is kept, so a slow reader gets larger pieces, and nothing piles up."""
    loop = asyncio.get_running_loop()
    latest: dict[Choice, Snapshot | Exception] = {}
    has_news = asyncio.Event()

    def hear(choice: Choice, update: Snapshot | Exception) -> None:
        latest[choice] = update
        has_news.set()

    def listen(choice: Choice, update: Snapshot | Exception) -> None:
        with contextlib.suppress(RuntimeError):  # The loop closes before the engine does.
            loop.call_soon_threadsafe(hear, choice, update)

    for choice in choices:
        choice.job.listener = functools.partial(listen, choice)
        engine.submit(choice.job)
    unfinished = len(choices)
    while unfinished:
        await has_news.wait()
        has_news.clear()
        for choice in list(latest):
            update = latest.pop(choice)
            if isinstance(update, Exception):
                raise update
            unfinished -= update.is_done
            yield choice.piece(update)


def _usage(choices: Sequence[Choice], n: int) -> dict[str, Any]:
    """A prompt counts once, however many replies it has."""
    firsts = [choice.job for choice in choices[::n]]
    prompt = sum(len(job.prompt.tokens) for job in firsts)
    completion = sum(choice.tokens for choice in choices)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(job.cached_tokens for job in firsts)},
    }


def _event(content: Any) -> str:
    return f"data: {_json(content)}\n\n"


def _json(content: Any) -> str:
    """In ASCII, so that no line separator in a reply can split an event."""
    return json.dumps(content, allow_nan=False, separators=(",", ":"))
