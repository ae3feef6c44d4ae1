"""Keeps a workdir to one writer: by a file lock on a disk, and by a lease in a bucket, which has no locks."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from diffusiongemma_jax.core import buckets
from diffusiongemma_jax.core.errors import UsageError, brief

LOCK = ".lock"
RENEW_SECONDS = 10.0
EXPIRY_SECONDS = 60.0

log = logging.getLogger(__name__)


@contextlib.contextmanager
def hold(folder: Path) -> Iterator[Callable[[], None]]:
    """Gives a function to call before each write, which raises if the folder is no longer this process's."""
    lock = Lease(folder) if buckets.in_bucket(folder) else filelock.FileLock(folder / LOCK, timeout=0)
    try:
        buckets.make_folder(folder)
        lock.acquire()
    except TimeoutError as error:
        raise UsageError(f"Another process is working in {folder}. Stop it, or choose another --workdir.") from error
    except OSError as error:
        raise UsageError(f"Cannot write to {folder}: {error.strerror or error}. Choose another --workdir.") from error
    try:
        yield lock.check if isinstance(lock, Lease) else lambda: None
    finally:
        lock.release()


class Lease:
    """An object that its holder keeps rewriting, each time only if nobody else has. No two clocks are compared."""

    def __init__(self, folder: Path) -> None:
        import tensorstore

        self._folder = folder
        self._store = tensorstore.KvStore.open(f"{folder}/").result()
        self._released = threading.Event()
        self._renewing = threading.Lock()
        self._generation = b""
        self._renewed = 0.0

    def acquire(self) -> None:
        seen = self._ask(self._store.read(LOCK))
        began = time.monotonic()
        if seen.state == "value":
            log.info(f"{self._folder} has a lease. Waiting up to {EXPIRY_SECONDS:.0f} s to see if its holder lives.")
        while seen.state == "value" and time.monotonic() - began < EXPIRY_SECONDS:
            time.sleep(RENEW_SECONDS / 5)
            now = self._ask(self._store.read(LOCK))
            if now.state != "value":
                seen = now
            elif now.stamp.generation != seen.stamp.generation:
                raise TimeoutError
        self._generation = seen.stamp.generation
        if not self._renew():
            raise TimeoutError
        threading.Thread(target=self._keep, daemon=True).start()

    def check(self) -> None:
        """After a suspension or a network fault, another process may have taken over."""
        if time.monotonic() - self._renewed > EXPIRY_SECONDS / 2 and not self._renew():
            raise OSError(f"Another process has taken over {self._folder}, so this one has stopped without saving.")

    def release(self) -> None:
        with self._renewing, contextlib.suppress(OSError):  # It expires in any case.
            self._released.set()
            self._ask(self._store.write(LOCK, None, if_equal=self._generation))

    def _keep(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            with contextlib.suppress(OSError):  # `check` raises a fault that lasts.
                self._renew()

    def _renew(self) -> bool:
        with self._renewing:
            if self._released.is_set():
                return False
            asked = time.monotonic()
            written = self._ask(self._store.write(LOCK, b"held\n", if_equal=self._generation)).generation
            if written:
                self._generation = written
                self._renewed = asked
            return bool(written)

    def _ask(self, request: Any) -> Any:
        try:
            return request.result()
        except ValueError as error:  # TensorStore's class for everything
            raise OSError(brief(error)) from error
