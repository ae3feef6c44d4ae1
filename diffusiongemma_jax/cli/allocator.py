"""Tunes the C allocator for work on a CPU. Only the command line does this, because it owns its process."""

import ctypes
import importlib.util
import os
import platform
import sys
import threading
import time

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h
_NEVER = -1  # as a threshold for trimming the heap. The largest other one is 2 GB, which a step's scratch can pass.
_TRIM_SECONDS = 10


def reuse_freed_memory() -> None:
    """XLA allocates a step's scratch memory anew each time, and glibc maps and unmaps any block over 32 MB.

    Faulting those pages in again is a third of a small model's step. This keeps them on the heap instead. It has to
    run before JAX starts its threads, and it gives way to the user's own MALLOC_ variables.
    """
    has_accelerator = any(importlib.util.find_spec(plugin) for plugin in ("jax_plugins", "libtpu"))
    on_cpu = os.environ.get("JAX_PLATFORMS") == "cpu" or not has_accelerator
    users_choice = any(name.startswith("MALLOC_") for name in os.environ)
    if on_cpu and not users_choice and "jax" not in sys.modules and platform.libc_ver()[0] == "glibc":
        for option, value in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, _NEVER)):
            ctypes.CDLL(None).mallopt(option, value)
        threading.Thread(target=_trim_now_and_then, daemon=True).start()


def _trim_now_and_then() -> None:
    """Once a small block splits the freed scratch memory, the next step takes more, and the old stays resident."""
    while True:
        time.sleep(_TRIM_SECONDS)
        ctypes.CDLL(None).malloc_trim(0)
