"""How a run is launched, as against what it learns: where its metrics go, and which steps are profiled."""

import contextlib
import dataclasses
import logging
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jax

from diffusiongemma_jax.checkpoints.record import read_record
from diffusiongemma_jax.core import buckets
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.parallel import processes
from diffusiongemma_jax.training.programs import SharedPrograms
from diffusiongemma_jax.training.trackers import RunInfo, Trackers, Writer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Launch:
    """None of this is in the config, so a run from someone else's `config.json` sends nothing anywhere."""

    writers: Sequence[Writer] = ()
    profile: range = range(0)  # the steps to trace
    may_exit: bool = False  # whether a second Ctrl-C may end the process, which in a notebook it must not
    name: str = ""  # for the writers; by default the workdir's
    programs: SharedPrograms = field(default_factory=SharedPrograms)


@contextlib.contextmanager
def tracking(launch: Launch, workdir: Path, step: int) -> Iterator[Trackers]:
    """Opens the launch's writers, for a run whose `config.json` has been written."""
    trackers = Trackers(launch.writers)

    def open_all() -> None:
        record = read_record(workdir)
        # A run that began in format version 1 has no id.
        id = record.id or uuid.uuid5(uuid.NAMESPACE_URL, str(buckets.absolute(workdir))).hex
        trackers.open(RunInfo(id, launch.name or workdir.name, dataclasses.asdict(record.settings), step))

    failed = True
    try:
        if launch.writers:
            processes.on_first(open_all)
        yield trackers
        failed = False
    finally:
        trackers.close(failed)


class Profiler:
    """Traces a range of steps into the run's `profile/`, for XProf or Perfetto."""

    def __init__(self, steps: range, workdir: Path) -> None:
        self._steps = steps
        self._folder = workdir / "profile"
        self._is_tracing = False

    def check(self, to_run: range) -> None:
        """Refuses steps that this launch will not take."""
        if self._steps and not (self._steps.step == 1 and self._steps[0] in to_run and self._steps[-1] in to_run):
            raise UsageError(
                f"The profile is of steps {self._steps[0]} to {self._steps[-1]}. Choose consecutive ones "
                f"from {to_run[0]} to {to_run[-1]}, which are those left to run."
            )

    def is_edge(self, number: int) -> bool:
        """Whether a trace begins or ends after this step, which must then be waited for."""
        return bool(self._steps) and number in (self._steps[0] - 1, self._steps[-1])

    def after(self, number: int) -> None:
        """Call it between steps, while the devices are idle."""
        if number + 1 in self._steps and not self._is_tracing:
            jax.profiler.start_trace(str(buckets.absolute(self._folder)))
            self._is_tracing = True
        elif number + 1 not in self._steps:
            self.close()

    def close(self) -> None:
        if self._is_tracing:
            self._is_tracing = False
            jax.profiler.stop_trace()
            log.info(f"The profile is in {self._folder}. Open it with XProf, or its .trace.json.gz with Perfetto.")
