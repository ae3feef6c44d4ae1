"""Submits a command to Slurm, with one process on each node. Before its time runs out, the job saves and requeues.

Options that are not listed here go to sbatch, as `--name=value`. The job takes whole nodes, with all their cores
and memory. To share a node, give --cpus-per-task and --mem.

example:
  python launch/slurm.py --nodes=2 --gpus-per-node=8 --time=04:00:00 -- diffusiongemma train --config=C --workdir=DIR
"""

import argparse
import shlex
import subprocess
import sys
from collections.abc import Sequence

# Slurm warns this shell alone. It passes SIGTERM to the tasks, on which training saves and exits with 130.
_SCRIPT = """\
#!/bin/bash
#SBATCH --job-name=diffusiongemma
#SBATCH --ntasks-per-node=1
{resources}#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@{save_seconds}

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export JAX_COORDINATOR_ADDRESS=${{JAX_COORDINATOR_ADDRESS:-$first:$((20000 + SLURM_JOB_ID % 10000))}}
export SRUN_CPUS_PER_TASK=${{SLURM_CPUS_PER_TASK:-}}  # Some versions of srun do not inherit it.
[ -n "$SRUN_CPUS_PER_TASK" ] || unset SRUN_CPUS_PER_TASK

warned=
trap : TERM  # If this shell died, the job would end before its tasks had saved.
trap 'warned=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
srun --kill-on-bad-exit=1 bash -c {task} task {command} &
step=$!
# A trapped signal ends `wait` early.
while wait "$step"; code=$?; kill -0 "$step" 2>/dev/null; do :; done

if [ -n "$warned" ] && [ "$code" -ne 0 ]; then
  if [ "${{SLURM_RESTART_COUNT:-0}}" -lt {requeues} ]; then
    echo "launch: the time is nearly up. Requeueing job $SLURM_JOB_ID." >&2
    scontrol requeue "$SLURM_JOB_ID"
  else
    echo "launch: the time is nearly up, and --requeues={requeues} is spent. Submit it again to go on." >&2
  fi
fi
exit "$code"
"""
_TASK = 'export JAX_NUM_PROCESSES=$SLURM_NTASKS JAX_PROCESS_ID=$SLURM_PROCID; exec "$@"'
_OURS = ("--signal", "--wrap")
_SHARING = ("-c", "--cpus-per-", "-s", "--oversubscribe")
_MEMORY = ("--mem", "--mem-per-cpu", "--mem-per-gpu")


def default_resources(sbatch_options: Sequence[str]) -> list[str]:
    """Whole nodes, unless the options ask for less. Slurm's own default is one core a task, whatever its GPUs."""
    names = [option.partition("=")[0] for option in sbatch_options]
    if any(name.startswith(_SHARING) for name in names):
        return []
    # --exclusive brings every core, but only the memory that is asked for. 0 is all of it.
    return ["--exclusive"] if any(name in _MEMORY for name in names) else ["--exclusive", "--mem=0"]


def script(command: Sequence[str], save_seconds: int, requeues: int, sbatch_options: Sequence[str] = ()) -> str:
    """The batch script."""
    return _SCRIPT.format(
        resources="".join(f"#SBATCH {option}\n" for option in default_resources(sbatch_options)),
        task=shlex.quote(_TASK),
        command=shlex.join(command),
        save_seconds=save_seconds,
        requeues=requeues,
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        usage="%(prog)s [OPTIONS] [SBATCH OPTIONS] -- COMMAND ...",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    text = "How long before the time limit to start saving (default 300). It must cover a step and two saves."
    parser.add_argument("--save_seconds", type=int, default=300, help=text)
    parser.add_argument("--requeues", type=int, default=100, help="The most times to requeue (default 100).")
    parser.add_argument("--dry_run", action="store_true", help="Print the sbatch command and script; submit nothing.")
    arguments = list(sys.argv[1:] if argv is None else argv)
    split = arguments.index("--") if "--" in arguments else len(arguments)
    (options, sbatch_options), command = parser.parse_known_args(arguments[:split]), arguments[split + 1 :]
    if not command:
        parser.error("Give the command to run after `--`.")
    if not 0 < options.save_seconds < 65536:
        parser.error("--save_seconds must be from 1 to 65535.")
    for option in sbatch_options:
        if option.partition("=")[0] in _OURS:
            parser.error(f"{option} would replace the launcher's own. Use --save_seconds, and a command after `--`.")

    sbatch = ["sbatch", *sbatch_options]
    text = script(command, options.save_seconds, options.requeues, sbatch_options)
    if options.dry_run:
        ending = "END"
        while ending in text.splitlines():
            ending += "_"
        print(f"{shlex.join(sbatch)} <<'{ending}'\n{text}{ending}")
        return 0
    try:
        return subprocess.run(sbatch, input=text, text=True).returncode
    except FileNotFoundError:
        parser.error("There is no sbatch here. Run this on a Slurm login node, or use --dry_run.")


if __name__ == "__main__":
    sys.exit(main())
