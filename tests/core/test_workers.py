import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import pytest

from diffusiongemma_jax.core.workers import Worker, WorkerFailed


def test_a_worker_is_kept_until_it_fails_and_then_replaced():
    worker = Worker(lambda: lambda action: action())
    first = worker.call(os.getpid)
    assert worker.call(os.getpid) == first != os.getpid()
    os.kill(first, signal.SIGTERM)  # A scheduler signals the whole job.
    assert worker.call(os.getpid) == first
    with pytest.raises(TimeoutError):
        worker.call(functools.partial(time.sleep, 600), seconds=0.1)
    with pytest.raises(WorkerFailed) as failure:
        worker.call(functools.partial(os._exit, 3))
    assert failure.value.exit_code == 3 and worker.call(os.getpid) != first
    worker.close()
    assert Worker(lambda: multiprocessing.get_start_method).call() == multiprocessing.get_all_start_methods()[0]
    with pytest.raises(WorkerFailed, match="could not start: it raised ZeroDivisionError"):
        Worker(lambda: 1 / 0).call()


SCRIPT = """
import multiprocessing, os, signal, sys
from diffusiongemma_jax.core.workers import Worker

print("once", flush=True)  # There is no `if __name__` here.
kept = []

def double(number):
    kept.append(Worker(lambda: lambda value: print("chatter") or 2 * value))
    return kept[-1].call(number)

if sys.argv[1] == "pool":
    with multiprocessing.get_context("fork").Pool(1) as pool:
        print(*pool.map(double, [21]), flush=True)
else:
    print(double(21), flush=True)
if sys.argv[1] == "killed":
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("ending", ["exits", "killed", "pool"])
def test_a_worker_runs_no_script_again_and_ends_with_its_parent(tmp_path, ending):
    """A worker that lived on would hold standard error open, and this would never finish."""
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, tmp_path / "script.py", ending], capture_output=True, text=True, timeout=600)
    assert done.stdout.split() == ["once", "42"] and set(done.stderr.split()) <= {"chatter"}
