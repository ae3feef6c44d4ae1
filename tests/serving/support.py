"""A real server on loopback, in a thread of the tests' own process, where it shares their compiled programs."""

import contextlib
import threading

import uvicorn

from diffusiongemma_jax.serving.addresses import listen
from diffusiongemma_jax.serving.app import create_app
from diffusiongemma_jax.serving.engine import Engine
from diffusiongemma_jax.serving.limits import Limits


@contextlib.contextmanager
def serving(lm, api_key="", **limits):
    """Gives the base URL. The model is called `tiny`."""
    listener, url = listen("127.0.0.1", 0, api_key)
    with listener, Engine(lm, Limits(**limits)) as engine:
        app = create_app(engine, lm._info, "tiny", api_key)
        server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", log_level="warning"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = server.force_exit = True
            thread.join()
