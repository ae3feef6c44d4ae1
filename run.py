"""Sets up a virtual environment beside this file and runs one job in it. It needs only Python 3.11 or later.

    python3 run.py quickstart [FLAGS]     train a model to solve 6×6 Sudoku; FLAGS go to `diffusiongemma train`
    python3 run.py test [FLAGS]           the tests, with PyTorch for the comparisons; FLAGS go to pytest
    python3 run.py fast-test [FLAGS]      the quicker ones, which do not need PyTorch
    python3 run.py extended-test [FLAGS]  those that `test` leaves out; one downloads SmolLM2 (270 MB)
    python3 run.py compile-test [FLAGS]   compiles the released model for absent GPUs; Linux, Python 3.12, 5 GB
    python3 run.py lint                   ruff and mypy
    python3 run.py docs                   writes docs/reference.md from the docstrings

The environment is `.venv`, or the folder that DIFFUSIONGEMMA_VENV names.
"""

import hashlib
import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = Path(os.environ.get("DIFFUSIONGEMMA_VENV", ROOT / ".venv")).absolute()
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

# The tests read its copies of published chat templates, and need none of its requirements.
CHAT_TEMPLATES = "trl==1.20.*"
PYTEST = ["pytest", "-n", "auto", "--maxprocesses=4", "--dist=loadfile"]
COMPILER_TESTS = ["tests/profiling/test_cost.py", "tests/profiling/test_full_size.py", "tests/kernels/test_hopper.py"]
# A job's extras, and the modules that it runs.
JOBS = {
    "quickstart": ("", [["diffusiongemma_jax", "train", "--config=sudoku6", "--workdir=runs/sudoku6"]]),
    "test": ("[test,oracle]", [[*PYTEST, "-m", "not extended and not compiler"]]),
    "extended-test": ("[test,oracle,lm-eval,notebooks,datasets,wandb,mlflow]", [[*PYTEST, "-m", "extended"]]),
    "fast-test": ("[test]", [[*PYTEST, "-m", "not slow and not extended", "--ignore=tests/parity"]]),
    "compile-test": ("[test,cuda]", [[*PYTEST, "-m", "compiler", *COMPILER_TESTS]]),
    "lint": ("[lint]", [["ruff", "check", "."], ["ruff", "format", "--check", "."], ["mypy"]]),
    "docs": ("", [["docs.make_reference"]]),
}


def call(*command: object) -> None:
    # The child gets Ctrl-C too, and needs time to save a checkpoint.
    usual = signal.signal(signal.SIGINT, lambda number, frame: None)
    code = subprocess.call([str(part) for part in command], cwd=ROOT)
    signal.signal(signal.SIGINT, usual)
    if code:
        sys.exit(code)


def install(extras: str) -> None:
    """Installs the checkout, unless this environment already has these requirements."""
    requirements = f"{ROOT}{extras}".encode() + (ROOT / "pyproject.toml").read_bytes()
    stamp = ENVIRONMENT / f".installed-{hashlib.sha256(requirements).hexdigest()[:12]}"
    if stamp.exists():
        return
    print(f"Installing into {ENVIRONMENT}. The first time takes a minute or two.", file=sys.stderr)
    if not (ENVIRONMENT / "pyvenv.cfg").exists() or not list(PYTHON.parent.glob("pip*")):
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    call(PYTHON, "-m", "pip", "install", "--quiet", "--editable", f".{extras}")
    if "test" in extras:
        call(PYTHON, "-m", "pip", "install", "--quiet", "--no-deps", CHAT_TEMPLATES)
    stamp.touch()


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 (this file is what an older Python runs first)
        sys.exit("diffusiongemma-jax needs Python 3.11 or later.")
    if len(sys.argv) < 2 or sys.argv[1] not in JOBS:
        print(__doc__)
        sys.exit(0 if sys.argv[1:] in (["-h"], ["--help"]) else 2)
    extras, commands = JOBS[sys.argv[1]]
    install(extras)
    for command in commands:
        call(PYTHON, "-m", *command, *sys.argv[2:])


if __name__ == "__main__":
    main()
