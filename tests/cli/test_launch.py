"""The launchers. Slurm's programs and gcloud are stand-ins here, which run what they are given on this machine."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

LAUNCH = Path(__file__).parents[2] / "launch"
AWKWARD = ["two words", "it's", '"$HOME"', "$(touch oops); `id` &", "", "a\nEND\nb", "--", "--nodes=3", "{x}", "*", "é"]
SHOW = """
import json, os, sys
sys.stdout.write(json.dumps([sys.argv[1:], os.environ["JAX_NUM_PROCESSES"], os.getcwd()]) + "\\n")
"""
STAND_INS = {
    "sbatch": 'echo "$@" > "$HOME/sbatch"; cat > "$HOME/job"; SLURM_JOB_ID=7 exec bash "$HOME/job"',
    "srun": 'shift; echo $$ > "$HOME/task"; SLURM_NTASKS=1 SLURM_PROCID=0 exec "$@"',
    "scontrol": '[ "$1" = show ] && echo localhost || echo "$@" >> "$HOME/scontrol"',
    "scancel": 'kill -TERM "$(cat "$HOME/task")"',
    "gcloud": 'echo "$@" > "$HOME/gcloud"; for last; do :; done; exec sh -c "${last#--command=}"',
}
OPTIONS = {"local": ["--processes=2"], "slurm": ["--time=10"], "tpu": ["--name=pod", "--zone=z", "--project=mine"]}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (folder := tmp_path / "bin").mkdir()
    for name, text in STAND_INS.items():
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def command(launcher, program, *arguments, options=()):
    script = LAUNCH / f"{launcher}.py"
    return [sys.executable, script, *OPTIONS[launcher], *options, "--", sys.executable, "-c", program, *arguments]


def run(arguments):
    return subprocess.run(arguments, capture_output=True, text=True, timeout=120)


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(("launcher", "count"), [("local", "2"), ("slurm", "1"), ("tpu", "auto")])
def test_arguments_arrive_as_given_and_a_dry_run_prints_what_does_the_same(home, launcher, count):
    dry = run(command(launcher, SHOW, *AWKWARD, options=["--dry_run"]))
    assert dry.returncode == 0 and [path.name for path in home.iterdir()] == ["bin"]
    for result in (run(command(launcher, SHOW, *AWKWARD)), run(["bash", "-c", dry.stdout])):
        shown = [json.loads(line) for line in result.stdout.splitlines()]
        assert shown == [[AWKWARD, count, str(home)]] * (2 if launcher == "local" else 1), result.stderr
    assert not (home / "oops").exists()
    if launcher != "local":
        assert OPTIONS[launcher][-1] in (home / {"slurm": "sbatch", "tpu": "gcloud"}[launcher]).read_text().split()


def test_when_one_local_process_dies_the_rest_are_ended_and_it_is_named(home):
    program = """
import os, signal, time
if os.environ["JAX_PROCESS_ID"] == "0":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    open("partial", "w").write(str(os.getpid())); os.rename("partial", "survivor")
    time.sleep(1000)
while not os.path.exists("survivor"):
    time.sleep(0.01)
os.kill(os.getpid(), signal.SIGKILL)
"""
    result = run(command("local", program, options=["--grace=0.1"]))
    assert result.returncode == 137 and "process 1 was killed by signal 9" in result.stderr
    with pytest.raises(ProcessLookupError):
        os.kill(int((home / "survivor").read_text()), 0)


SAVES = """
import os, signal, sys, time
def save(number, frame):
    time.sleep(0.2); open("saved" + os.environ["JAX_PROCESS_ID"], "w"); sys.exit(int(sys.argv[1]))
signal.signal(signal.SIGTERM, save)
note = os.environ["JAX_LOCAL_DEVICE_IDS"] if sys.argv[2:] else str(os.getppid())
open("ready" + os.environ["JAX_PROCESS_ID"], "w").write(note)
time.sleep(1000)
"""


def test_the_local_launcher_passes_a_signal_on_and_waits_for_the_saves(home):
    with subprocess.Popen(command("local", SAVES, "130", "devices", options=["--devices=2"])) as launcher:
        wait_for(lambda: sorted(path.read_text() for path in home.glob("ready*")) == ["0,1", "2,3"])
        launcher.terminate()
    assert launcher.returncode == 130 and len(list(home.glob("saved*"))) == 2


@pytest.mark.parametrize(("code", "restarts", "requeued"), [(130, 0, True), (0, 0, False), (130, 2, False)])
def test_a_warned_slurm_job_saves_and_requeues_unless_it_has_finished(home, monkeypatch, code, restarts, requeued):
    monkeypatch.setenv("SLURM_RESTART_COUNT", str(restarts))
    with subprocess.Popen(command("slurm", SAVES, str(code), options=["--requeues=2", "--save_seconds=90"])) as job:
        wait_for(lambda: (home / "ready0").exists() and (home / "ready0").read_text())
        os.kill(int((home / "ready0").read_text()), signal.SIGUSR1)
    assert job.returncode == code and (home / "saved0").exists() and "B:USR1@90" in (home / "job").read_text()
    assert [path.read_text() for path in home.glob("scontrol")] == ["requeue 7\n"] * requeued


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--gpus-per-node=8"], ["--exclusive", "--mem=0"]),
        (["--mem-bind=local", "--constraint=h100"], ["--exclusive", "--mem=0"]),
        (["--mem-per-gpu=64G"], ["--exclusive"]),
        (["--cpus-per-task=8"], []),
        (["--cpus-per-gpu", "8"], []),
        (["-c8"], []),
        (["--oversubscribe"], []),
    ],
    ids=str,
)
def test_a_slurm_job_takes_whole_nodes_unless_it_asks_for_less(options, expected):
    lines = run(command("slurm", SHOW, options=[*options, "--dry_run"])).stdout.splitlines()
    directives = [line.split()[1] for line in lines if line.startswith("#SBATCH")]
    assert [one for one in directives if one.startswith(("--exclusive", "--mem"))] == expected


def test_a_slurm_job_that_fails_is_not_requeued(home):
    assert run(command("slurm", "raise SystemExit(2)")).returncode == 2 and not (home / "scontrol").exists()


def test_a_detached_tpu_job_writes_its_log(home):
    (folder := home / "my code").mkdir()
    assert run(command("tpu", SHOW, options=["--detach", "--directory=~/my code", "--log=a log"])).returncode == 0
    wait_for(lambda: (folder / "a log").exists() and (folder / "a log").read_text())
    assert json.loads((folder / "a log").read_text())[2] == str(folder)


@pytest.mark.parametrize(
    ("launcher", "option", "message"),
    [
        ("local", "--devices=0", "at least 1"),
        ("slurm", "--signal=INT", "launcher's own"),
        ("tpu", "--log=x", "--detach"),
    ],
)
def test_a_mistake_is_refused(launcher, option, message):
    result = run(command(launcher, SHOW, options=[option]))
    assert result.returncode == 2 and message in result.stderr and not result.stdout
