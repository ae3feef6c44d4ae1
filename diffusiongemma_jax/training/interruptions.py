"""Ctrl-C and SIGTERM in training: the first saves the step, and the second stops at once."""

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_TOGETHER_SECONDS = 0.1


@contextlib.contextmanager
def interruptions(may_exit: bool) -> Iterator[threading.Event]:
    """Gives a flag that the first signal sets. A second ends the process if `may_exit`, and otherwise acts as usual.

    Python runs a handler only when the main thread returns to it, which a compilation may put off for minutes. So
    another thread answers the user, woken by the byte that Python writes as soon as a signal comes.
    """
    flag = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield flag
        return
    usual = {number: signal.getsignal(number) or signal.SIG_DFL for number in _SIGNALS}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def notice(number: int, frame: Any) -> None:
        flag.set()
        if not may_exit:
            restore()

    reader, writer = socket.socketpair()
    writer.setblocking(False)
    answering = threading.Thread(target=_answer, args=(reader, may_exit), name="signals", daemon=True)
    answering.start()
    earlier = signal.set_wakeup_fd(writer.fileno())
    for number in _SIGNALS:
        signal.signal(number, notice)
    try:
        yield flag
    finally:
        restore()
        signal.set_wakeup_fd(earlier)
        writer.shutdown(socket.SHUT_WR)
        answering.join()
        writer.close()
        reader.close()


def _answer(reader: socket.socket, may_exit: bool) -> None:
    for count, number in enumerate(_signals(reader)):
        if not count:
            os.write(2, b"\nStopping after this step, which will be saved. A second Ctrl-C stops at once.\n")
        elif may_exit:
            show_cursor = b"\x1b[?25h" if os.isatty(2) else b""  # The progress bar hid it.
            os.write(2, show_cursor + b"\nStopped. The same command resumes from the last checkpoint.\n")
            os._exit(128 + number)


def _signals(reader: socket.socket) -> Iterator[int]:
    """Those that come together count once: `timeout` signals its child, and then the child's whole group."""
    while reader.recv(1, socket.MSG_PEEK):
        time.sleep(_TOGETHER_SECONDS)
        yield from [number for number in reader.recv(4096) if number in _SIGNALS][:1]
