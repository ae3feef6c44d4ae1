"""Runs a command as several processes on this machine, which JAX joins into one mesh.

example:
  python launch/local.py --processes=2 -- diffusiongemma train --config=sudoku6 --config.mesh.fsdp=2
"""

import argparse
import contextlib
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

_POLL_SECONDS = 0.05


def variables(number: int, options: argparse.Namespace, port: int) -> dict[str, str]:
    address, devices = f"127.0.0.1:{port}", options.devices
    chosen = {
        "JAX_COORDINATOR_ADDRESS": address,
        "JAX_COORDINATOR_BIND_ADDRESS": address,  # JAX would otherwise listen on every interface.
        "JAX_NUM_PROCESSES": options.processes,
        "JAX_PROCESS_ID": number,
        "JAX_LOCAL_DEVICE_IDS": ",".join(str(number * devices + device) for device in range(devices)),
        "JAX_NUM_CPU_DEVICES": devices,
    }
    return {name: str(value) for name, value in chosen.items()}


def supervise(children: Sequence[subprocess.Popen[bytes]], grace: float) -> int:
    """Waits for all of them. Once one has failed the rest cannot go on, so they get `grace` seconds to end."""
    while not any(codes := [child.poll() for child in children]):
        if None not in codes:
            return 0
        time.sleep(_POLL_SECONDS)
    # A signal is the likelier cause: the others fail too when they lose their peer.
    number, code = min(((number, code) for number, code in enumerate(codes) if code), key=lambda one: one[1] > 0)
    how = f"exited with code {code}" if code > 0 else f"was killed by signal {-code} ({signal.strsignal(-code)})"
    deadline = time.monotonic() + grace
    while any(child.poll() is None for child in children) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    left = sum(child.poll() is None for child in children)
    if left or any(child.returncode != code for child in children):  # Alike, they have said why for themselves.
        print(f"launch: process {number} {how}." + f" Ending {left} still running." * bool(left), file=sys.stderr)
    return code if code > 0 else 128 - code


def run(options: argparse.Namespace, environments: Sequence[dict[str, str]]) -> int:
    children: list[subprocess.Popen[bytes]] = []

    def send(number: int, frame: object = None) -> None:
        for child in children:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, number)

    # Each child has its own session, so that Ctrl-C reaches it once, from here. A second would cut its save short.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, send)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, lambda number, frame: send(signal.SIGTERM))
    try:
        for added in environments:
            environment = os.environ | added
            children.append(
                subprocess.Popen(options.command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True)
            )
        return supervise(children, options.grace)
    except OSError as error:
        print(f"error: Cannot run {options.command[0]}: {error.strerror}.", file=sys.stderr)
        return 2
    finally:
        send(signal.SIGKILL)
        for child in children:
            child.wait()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--processes", type=int, required=True)
    parser.add_argument("--devices", type=int, default=1, help="GPUs, or simulated CPU devices, for each (default 1).")
    parser.add_argument("--grace", type=float, default=10, help="Seconds to end in after one fails (default 10).")
    parser.add_argument("--dry_run", action="store_true", help="Print the commands, and run nothing.")
    parser.add_argument("command", nargs="+", help="What to run, after `--`.")
    options = parser.parse_args(argv)
    if min(options.processes, options.devices) < 1:
        parser.error("--processes and --devices must be at least 1.")
    port = _free_port()
    environments = [variables(number, options, port) for number in range(options.processes)]
    if not options.dry_run:
        return run(options, environments)
    for added in environments:
        print(shlex.join(["env", *(f"{name}={value}" for name, value in added.items()), *options.command]))
    return 0


if __name__ == "__main__":
    sys.exit(main())
