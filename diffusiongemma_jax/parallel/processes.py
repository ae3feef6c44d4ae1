"""Several processes that run one program on one mesh. Each must make the same calls here, in the same order."""

import json
import os
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from diffusiongemma_jax.core.errors import UsageError, brief

_Value = TypeVar("_Value")
_VARIABLES = ("JAX_NUM_PROCESSES", "JAX_PROCESS_ID", "JAX_COORDINATOR_ADDRESS")


def join(patience: int = 300) -> None:
    """Starts `jax.distributed` if a launcher asks for it. At its exit, a process waits `patience` seconds for the rest.

    Nothing is detected unless JAX_NUM_PROCESSES is `auto`, because detection may ask a cloud's metadata server.
    """
    # Taken out, so that a child, such as a reward's worker, does not try to join in this process's place.
    count = os.environ.pop(_VARIABLES[0], "1")
    if count == "1" or jax.distributed.is_initialized():
        return
    number, address = (os.environ.get(name, "") for name in _VARIABLES[1:])
    options: dict[str, Any] = {}
    if count != "auto":
        if not (count.isdecimal() and number.isdecimal() and int(number) < int(count) and ":" in address):
            raise UsageError(
                f"JAX_NUM_PROCESSES is {count!r}, JAX_PROCESS_ID {number!r} and JAX_COORDINATOR_ADDRESS {address!r}. "
                "They must be a count, a number below it, and process 0's HOST:PORT."
            )
        options = {"num_processes": int(count), "process_id": int(number), "cluster_detection_method": "deactivate"}
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM for itself.
    try:
        jax.distributed.initialize(**options, shutdown_timeout_seconds=patience)
    except (RuntimeError, ValueError) as error:
        raise UsageError(f"Cannot join the other processes: {brief(error)}") from error


def is_first() -> bool:
    """The first process alone writes logs and prints results."""
    return jax.process_index() == 0


def share(count: int) -> range:
    """This process's part of `count` things. The parts are in the processes' order, and as even as can be."""
    number = jax.process_index()
    processes = jax.process_count()
    return range(count * number // processes, count * (number + 1) // processes)


def gather(arrays: _Value) -> _Value:
    """Stacks each process's host arrays along a new first axis. Their shapes must agree."""
    return multihost_utils.process_allgather(arrays)


def to_host(arrays: _Value) -> _Value:
    """A whole copy in every process. It shares no memory with a buffer that a later program may reuse."""

    def copy(array: Any) -> np.ndarray:
        is_spread = isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated)
        return np.array(multihost_utils.process_allgather(array, tiled=True) if is_spread else array)

    return jax.tree.map(copy, arrays)


def on_each(work: Callable[[], _Value], refusal: type[UsageError] = UsageError) -> list[_Value]:
    """What `work` returns in each process, which must be JSON. A `refusal` in one is raised in all."""
    if jax.process_count() == 1:
        return [work()]
    try:
        own: dict[str, Any] = {"result": work()}
    except refusal as error:
        own = {"refusal": str(error)}
    outcomes = [json.loads(text) for text in _exchange(json.dumps(own).encode())]
    for outcome in outcomes:
        if "refusal" in outcome:
            raise refusal(outcome["refusal"])
    return [outcome["result"] for outcome in outcomes]


def on_first(work: Callable[[], _Value]) -> _Value:
    """The others wait for it, and get its result or its refusal."""
    return on_each(lambda: work() if is_first() else None)[0]  # type: ignore[return-value]


def _exchange(text: bytes) -> list[bytes]:
    longest = int(gather(np.array(len(text), np.int32)).max())
    padded = text.ljust(max(1024, 1 << longest.bit_length()))  # Few sizes, as each is compiled.
    return [row.tobytes() for row in gather(np.frombuffer(padded, np.uint8))]
