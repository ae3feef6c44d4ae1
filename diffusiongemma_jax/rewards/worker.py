"""A reward in a process of its own, which can be killed. Both ends are here; they exchange lines of JSON.

It is a fresh interpreter: forking a process that runs JAX can deadlock, and `multiprocessing` would run the user's
main script again.
"""

import contextlib
import faulthandler
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence

import cloudpickle

from diffusiongemma_jax.core import registry
from diffusiongemma_jax.core.errors import UsageError, brief
from diffusiongemma_jax.rewards.built_in import TaskReward
from diffusiongemma_jax.rewards.calls import Case, Outcome, Reward, RewardError, call, overran

_SECONDS_TO_START, _SECONDS_OF_GRACE = 600, 5
_PROGRAM = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); from {__name__} import serve; serve()"


def pack(rewards: Mapping[str, Reward]) -> str:
    """What a worker needs first. It runs the user's files as this process did, so what they load is never pickled."""
    parts = [reward.task if isinstance(reward, TaskReward) else reward for reward in rewards.values()]
    try:
        return json.dumps([registry.user_files(parts), cloudpickle.dumps(dict(rewards)).hex()])
    except (pickle.PicklingError, TypeError) as error:
        raise UsageError(
            f"The rewards cannot be sent to a worker ({brief(error)}). Define them at the top level of a file."
        ) from error


class Worker:
    """Starts on first use, and again after it has been killed or has died."""

    def __init__(self, packed: str) -> None:
        self._packed = packed
        self._process: subprocess.Popen[str] | None = None

    def call(self, name: str, cases: Sequence[Case], seconds: float) -> Outcome:
        if self._process is None:
            # In a session of its own, Ctrl-C does not reach it, and the step can finish and be saved.
            command, pipe = [sys.executable, "-c", _PROGRAM, json.dumps(sys.path, default=str)], subprocess.PIPE
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True)
            if failure := self._ask(self._packed, _SECONDS_TO_START):
                raise RewardError(f"A reward worker could not start: it {failure}.")
        return self._ask(json.dumps([name, cases, seconds]), seconds)

    def close(self) -> None:
        if process := self._process:
            self._process = None
            _kill(process)
            process.wait()
            for pipe in filter(None, (process.stdin, process.stdout)):
                with contextlib.suppress(OSError):
                    pipe.close()

    def _ask(self, request: str, seconds: float) -> Outcome:
        process, late = self._process, threading.Event()
        assert process and process.stdin and process.stdout

        def give_up() -> None:
            late.set()
            _kill(process)

        timer = threading.Timer(seconds, give_up)
        timer.start()
        try:
            print(request, file=process.stdin, flush=True)
            answer = process.stdout.readline()
        except (OSError, ValueError):
            answer = ""
        finally:
            timer.cancel()
            timer.join()
        if answer and not late.is_set():
            return json.loads(answer)
        self.close()
        return overran(seconds) if late.is_set() else f"ended its process (exit code {process.returncode})"


def _kill(process: subprocess.Popen[str]) -> None:
    """With whatever it has started."""
    with contextlib.suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL) if hasattr(os, "killpg") else process.kill()


def serve() -> None:
    """Answers until its parent closes the pipe. The pipes are moved aside, so that a reward may print."""
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    signal.signal(signal.SIGTERM, lambda number, frame: None)  # A scheduler signals the whole job, mid-step.
    try:
        files, functions = json.loads(requests.readline())
        for path, source, config_arguments in files:
            module = registry.run_user_file(path, bytes.fromhex(source))
            if config_arguments is not None:
                module.get_config(*config_arguments)
        rewards = pickle.loads(bytes.fromhex(functions))  # From our own parent, and never from a file.
    except Exception as error:
        print(json.dumps(f"raised {type(error).__name__}: {brief(error)}"), file=answers)
        return
    print("[]", file=answers)
    for request in requests:
        name, cases, seconds = json.loads(request)
        # If the parent has been killed, nothing else would end a reward that hangs.
        faulthandler.dump_traceback_later(seconds + _SECONDS_OF_GRACE, exit=True)
        outcome = call(rewards[name], [Case(*case) for case in cases])
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(outcome), file=answers)
