"""The routes."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from diffusiongemma_jax.sampling.model_info import ModelInfo
from diffusiongemma_jax.serving.bodies import Body, ChatBody, CompletionBody
from diffusiongemma_jax.serving.choices import ChatChoice, Choice, CompletionChoice
from diffusiongemma_jax.serving.engine import Engine
from diffusiongemma_jax.serving.errors import ApiError
from diffusiongemma_jax.serving.guard import Guard
from diffusiongemma_jax.serving.requests import Translator
from diffusiongemma_jax.serving.responses import Answer, error_response, json_response

_Prepared = tuple[Body, Sequence[Choice]]


def create_app(engine: Engine, model: ModelInfo, name: str, api_key: str = "") -> ASGIApp:
    """`model.sampler` has the defaults of every request, and `name` is what requests call the model."""
    translator = Translator(model, name, engine.limits.max_context)
    vocab_size = model.config.vocab_size
    # Templates, schemas and images take time, during which the streams must go on.
    reader = ThreadPoolExecutor(1, "reader")
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "diffusiongemma-jax"}
    card["max_model_len"] = engine.limits.max_context
    app = FastAPI(openapi_url=None, redirect_slashes=False)

    def prepare_chat(text: bytes) -> _Prepared:
        body = ChatBody.read(text)
        return body, [ChatChoice(job, body, vocab_size) for job in translator.chat(body)]

    def prepare_completion(text: bytes) -> _Prepared:
        body = CompletionBody.read(text)
        return body, [CompletionChoice(job, body, vocab_size) for job in translator.completion(body)]

    async def answer(request: Request, prepare: Callable[[bytes], _Prepared]) -> Response:
        try:
            return Answer(engine, name, *await asyncio.wrap_future(reader.submit(prepare, await request.body())))
        except Exception as error:
            return error_response(error)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(request, prepare_chat)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await answer(request, prepare_completion)

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{wanted:path}")
    async def describe_model(wanted: str) -> Response:
        translator.check_name(wanted)
        return json_response(card)

    @app.get("/health")
    async def health() -> Response:
        return json_response(engine.load())

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = "Not implemented. The routes are GET /v1/models, POST /v1/chat/completions and POST /v1/completions."
        return error_response(ApiError(message, error.status_code))

    return Guard(app, engine.limits, api_key)
