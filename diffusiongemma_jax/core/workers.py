"""A function in a process of its own, which can be killed: for users' rewards, and for comparing formulas.

loky starts a fresh interpreter. Forking a process that runs JAX can deadlock, and `multiprocessing` would run the
user's main script again. loky's pools are not used, as their processes outlive a parent that is killed.
"""

import contextlib
import faulthandler
import multiprocessing
import multiprocessing.util
import os
import signal
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any

from diffusiongemma_jax.core.errors import brief

_SECONDS_TO_START = 600
_SECONDS_OF_GRACE = 5


class WorkerFailed(OSError):
    """A worker could not start, or its process ended during a call."""

    exit_code: int | None = None  # None if it could not start


class Worker:
    """Calls the function that `setup()` returns in the worker. It starts on first use, and again after a failure."""

    def __init__(self, setup: Callable[[], Callable[..., Any]], environment: Mapping[str, str] | None = None) -> None:
        self._setup = setup
        self._environment = environment
        self.process: Any = None

    def call(self, *arguments: Any, seconds: float | None = None) -> Any:
        """The function's result. Raises `TimeoutError` after `seconds`, or `WorkerFailed`."""
        try:
            if self.process is None:
                self._start()
            with contextlib.suppress(ConnectionError):  # `_receive` reports a process that has ended.
                self._pipe.send((arguments, seconds))
            return self._receive(seconds)
        except BaseException:  # Even after an interrupt, no answer is left for the next call to read.
            self.close()
            raise

    def close(self) -> None:
        """Kills the process, with whatever it has started."""
        if self.process is not None:
            self.process = None
            self._stop()

    def _start(self) -> None:
        import loky.backend

        # Otherwise a process of the user's own pool may start none. A worker ends with its parent, and is no orphan.
        multiprocessing.current_process().daemon = False
        self._pipe, other_end = multiprocessing.Pipe()
        context = loky.backend.get_context("loky")
        process = context.Process(target=_serve, args=(self._setup, other_end), env=self._environment)
        with other_end:
            process.start()
        # This also runs at exit, before `multiprocessing` waits for its children.
        self._stop = multiprocessing.util.Finalize(self, _kill, (process, self._pipe), exitpriority=0)
        self.process = process
        try:
            failure = self._receive(_SECONDS_TO_START)
        except (TimeoutError, WorkerFailed) as error:
            failure = str(error)
        if failure:
            raise WorkerFailed(f"A worker could not start: it {failure}.")

    def _receive(self, seconds: float | None) -> Any:
        if not self._pipe.poll(seconds):
            raise TimeoutError(f"did not answer within {seconds:g} s")
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError) as error:
            process = self.process
            self.close()
            failed = WorkerFailed(f"ended its process (exit code {process.exitcode})")
            failed.exit_code = process.exitcode
            raise failed from error


def _kill(process: Any, pipe: Connection) -> None:
    with contextlib.suppress(AttributeError, OSError):  # Windows has no groups, nor has a worker that is starting.
        os.killpg(process.pid, signal.SIGKILL)
    process.terminate()
    process.join()
    pipe.close()


def _serve(setup: Callable[[], Callable[..., Any]], pipe: Connection) -> None:
    """Answers until the parent closes the pipe. Ctrl-C and a scheduler's SIGTERM are left to the parent."""
    if os.name == "posix":
        os.setsid()
        os.set_inheritable(pipe.fileno(), False)
    signal.signal(signal.SIGTERM, lambda number, frame: None)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # Standard output may be promised to JSON.
    multiprocessing.set_start_method(None, force=True)  # A reward's own processes start as usual, and not by loky.
    try:
        function = setup()
    except Exception as error:
        pipe.send(f"raised {type(error).__name__}: {brief(error)}")
        return
    with contextlib.suppress(EOFError, ConnectionError):
        pipe.send("")
        while True:
            arguments, seconds = pipe.recv()
            if seconds:  # If the parent has been killed, nothing else would end a call that hangs.
                faulthandler.dump_traceback_later(seconds + _SECONDS_OF_GRACE, exit=True)
            result = function(*arguments)
            faulthandler.cancel_dump_traceback_later()
            pipe.send(result)
