"""Runs a command on every host of a Cloud TPU slice, through gcloud. The package must be installed on each.

Options that are not listed here go to `gcloud compute tpus tpu-vm ssh`, as `--name=value`.

example:
  python launch/tpu.py --name=pod --zone=us-east5-b --detach -- diffusiongemma train --config=C --workdir=/mnt/runs/a
"""

import argparse
import shlex
import subprocess
import sys
from collections.abc import Sequence


def remote_command(command: Sequence[str], directory: str, log: str | None) -> str:
    """For the hosts' shell. JAX finds a slice's other hosts by itself. A login shell has the user's own PATH."""
    line = shlex.join(["env", "JAX_NUM_PROCESSES=auto", *command])
    if log is not None:
        line = f"{{ setsid nohup {line} >> {_path(log)} 2>&1 < /dev/null & }}"
    return shlex.join(["bash", "-lc", f"cd {_path(directory)} && {line}"])


def _path(path: str) -> str:
    """`~` is the remote home."""
    return '"$HOME"' + shlex.quote(path[1:] or "/") if path == "~" or path.startswith("~/") else shlex.quote(path)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        usage="%(prog)s --name=NAME --zone=ZONE [OPTIONS] [GCLOUD OPTIONS] -- COMMAND ...",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--name", required=True, help="The TPU's name.")
    parser.add_argument("--zone", required=True)
    parser.add_argument("--directory", default="~", help="Where to run on each host (default: its home).")
    parser.add_argument("--detach", action="store_true", help="Return at once, and leave the command running.")
    parser.add_argument("--log", help="With --detach, each host's log file (default ~/diffusiongemma.log).")
    parser.add_argument("--dry_run", action="store_true", help="Print the gcloud command, and run nothing.")
    arguments = list(sys.argv[1:] if argv is None else argv)
    split = arguments.index("--") if "--" in arguments else len(arguments)
    (options, gcloud_options), command = parser.parse_known_args(arguments[:split]), arguments[split + 1 :]
    if not command:
        parser.error("Give the command to run after `--`.")
    if options.log and not options.detach:
        parser.error("--log applies only with --detach.")

    log = (options.log or "~/diffusiongemma.log") if options.detach else None
    gcloud = ["gcloud", "compute", "tpus", "tpu-vm", "ssh", options.name, f"--zone={options.zone}", "--worker=all"]
    gcloud += [*gcloud_options, f"--command={remote_command(command, options.directory, log)}"]
    if options.dry_run:
        print(shlex.join(gcloud))
        return 0
    try:
        return subprocess.run(gcloud).returncode
    except FileNotFoundError:
        parser.error("There is no gcloud here. Install the Google Cloud CLI, or use --dry_run.")


if __name__ == "__main__":
    sys.exit(main())
