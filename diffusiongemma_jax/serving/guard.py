"""What stands between the network and the routes: who may call, how much they may send, and noticing that they left."""

import asyncio
import hmac
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from diffusiongemma_jax.serving.addresses import is_loopback
from diffusiongemma_jax.serving.errors import ApiError
from diffusiongemma_jax.serving.limits import PATIENCE_SECONDS, Limits
from diffusiongemma_jax.serving.responses import error_response


class Guard:
    """ASGI middleware. A route gets a whole body of bounded size, and is cancelled when its client leaves."""

    def __init__(self, app: ASGIApp, limits: Limits, api_key: str) -> None:
        self._app = app
        self._limits = limits
        self._api_key = api_key
        self._open = 0  # POST requests, from their headers to the end of their responses

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        try:
            self._check_caller(headers)
            if scope["method"] == "POST":
                await self._post(scope, headers, receive, send)
            else:
                await self._app(scope, receive, send)
        except ApiError as error:
            await error_response(error)(scope, receive, send)

    def _check_caller(self, headers: Headers) -> None:
        """Any web page can make its reader's browser call 127.0.0.1, under that address or under the page's name."""
        if "origin" in headers:
            raise ApiError("Requests from web pages are refused. Call this server from a program.", 403)
        if self._api_key:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(key.encode(), self._api_key.encode()):
                raise ApiError("Send the server's API key, as Authorization: Bearer KEY.", 401, code="invalid_api_key")
        elif not is_loopback(re.sub(r":\d+$", "", headers.get("host", "")).strip("[]")):
            raise ApiError("Without an API key, this server answers only to localhost and 127.0.0.1.", 403)

    async def _post(self, scope: Scope, headers: Headers, receive: Receive, send: Send) -> None:
        # A page's form cannot send this type.
        if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError("Send JSON, with Content-Type: application/json.", 415)
        self._check_size(int(headers.get("content-length", 0)))
        if self._open >= self._limits.max_requests:
            message = f"The queue is full, with {self._open} requests (--max_requests). Try again shortly."
            raise ApiError(message, 429, code="queue_full")
        self._open += 1
        try:
            body = await self._read_body(receive)
            if body is not None:
                await self._answer_while_wanted(scope, body, receive, send)
        finally:
            self._open -= 1

    def _check_size(self, size: int) -> None:
        if size > self._limits.max_request_bytes:
            message = f"A request may have {self._limits.max_request_bytes:,} bytes (--max_request_bytes)."
            raise ApiError(message, 413, code="request_too_large")

    async def _read_body(self, receive: Receive) -> bytes | None:
        """None if the client left."""
        body = bytearray()
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                while True:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        return None
                    body += message.get("body", b"")
                    self._check_size(len(body))
                    if not message.get("more_body"):
                        return bytes(body)
        except TimeoutError:
            raise ApiError(f"The request did not arrive within {PATIENCE_SECONDS} seconds.", 408) from None

    async def _answer_while_wanted(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})

        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(PATIENCE_SECONDS):  # One who never reads would keep a place in the queue.
                await send(message)

        answering = asyncio.ensure_future(self._app(scope, inbox.get, send_in_time))
        leaving = asyncio.ensure_future(receive())  # After the body, the only message is a disconnection.
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            answering.cancel()
        await asyncio.wait([answering])
        if not answering.cancelled() and not isinstance(answering.exception(), TimeoutError):
            answering.result()
