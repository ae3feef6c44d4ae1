"""`fork`: a new run that goes on from another's checkpoint, with its optimiser and its place in the data."""

from pathlib import Path
from typing import NamedTuple

from diffusiongemma_jax.checkpoints import orbax_store, run
from diffusiongemma_jax.checkpoints.record import RunRecord, holds_a_run, read_record
from diffusiongemma_jax.checkpoints.sources import split_selector
from diffusiongemma_jax.core import buckets
from diffusiongemma_jax.core.errors import UsageError

# The keys that shape the saved state, or give the place in the data its meaning.
_FIXED = (
    *("model.", "lora.", "vision.", "init_weights", "optimizer.name", "train.freeze", "train.average_decay"),
    *("objective", "rollout.updates", "noise.corruption", "seed", "data."),
)
_FIXED_CONTENT = ("data", "init", "init's tokenizer")


class Fork(NamedTuple):
    """The checkpoint that a run forks from."""

    folder: Path
    step: int
    record: RunRecord

    def __str__(self) -> str:
        return f"{buckets.absolute(self.folder)}@{self.step}"

    def fingerprint(self) -> str:
        return orbax_store.fingerprint_item(self.folder, self.step, "weights")

    def check(self, record: RunRecord) -> None:
        """Refuses a run that could not take up this checkpoint where it was left."""
        found = run.differences_in(self.record, record, _FIXED, _FIXED_CONTENT)
        if found:
            raise UsageError(
                f"This run cannot fork from {self}: {'; '.join(found[:4])}. Start from its config.json, "
                "or use init to take only its weights."
            )
        steps = record.settings.train.steps
        if steps <= self.step:
            raise UsageError(f"train.steps ({steps}) counts the {self.step} steps before the fork. Raise it.")


def open_fork(name: str, workdir: Path | None) -> Fork | None:
    """None if there is no fork, or if the run in `workdir` has checkpoints of its own and its parent's has gone."""
    if not name:
        return None
    folder, selector = split_selector(name)
    try:
        if not holds_a_run(folder):
            raise UsageError(f"fork takes a run directory, as DIR or DIR@STEP, and there is none at {folder}.")
        return Fork(folder, orbax_store.choose_step(folder, selector), read_record(folder))
    except UsageError:
        if workdir and orbax_store.saved_steps(workdir):
            return None
        raise
