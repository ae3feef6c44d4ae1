"""What a run hands to its objective: a `Context` once, and a `TrainStep` at each step."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from diffusiongemma_jax.checkpoints.stored import Source
from diffusiongemma_jax.core import registry
from diffusiongemma_jax.core.config import config_names, python_config
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.core.schema import flatten
from diffusiongemma_jax.core.settings import Settings
from diffusiongemma_jax.data.datasets import DatasetBuilder
from diffusiongemma_jax.diffusion import Corruption
from diffusiongemma_jax.diffusion.corruptions import build_corruption
from diffusiongemma_jax.diffusion.keys import fold
from diffusiongemma_jax.diffusion.schedules import check_schedule
from diffusiongemma_jax.model import ModelConfig, Params, Transformer
from diffusiongemma_jax.objectives.elbo import Elbo
from diffusiongemma_jax.objectives.workload import Passes


@dataclass(eq=False)
class Context:
    """The run that an objective is part of."""

    settings: Settings  # the whole config, as in `settings.train.batch_size`
    model: Transformer  # on the run's mesh
    sampler: SamplerSettings  # how the run's checkpoints will generate
    builder: DatasetBuilder  # reads the keys under `data`; `builder.tokenizer` is the run's tokenizer
    init: Source | None = None  # the checkpoint that the run starts from; None from scratch, and in `plan`
    resuming: bool = False
    planning: bool = False  # True in `plan`, which has no weights and reads no data
    images: int = 0  # in each prompt, for `plan`
    components: list[tuple[str, str | None]] = field(default_factory=list)  # whose source is in the run's identity

    @property
    def corruption(self) -> Corruption:
        """The noise that the model learns to undo."""
        return build_corruption(self.sampler)

    @property
    def microbatch_size(self) -> int:
        """`train.batch_size / train.microbatches`. Evaluating in batches of this size needs no more memory."""
        return self.settings.train.batch_size // self.settings.train.microbatches

    def elbo(self, draws: int = 1) -> Elbo:
        """An `Elbo` for this run's noise and stop tokens."""
        return Elbo(self.corruption, self.builder.tokenizer.stop_tokens, draws)

    def build(self, kind: str, name: str, arguments: Mapping[str, Any] | None = None, key: str = "") -> Any:
        """The registered component `name`. Call it in `setup`, so that its source becomes part of the run's identity.

        `key` is the config key that `arguments` came from, for error messages.
        """
        self.components.append((kind, name))
        component = registry.build(kind, name, arguments or {}, key or name)
        if kind == "schedule" and not self.resuming:
            check_schedule(name, component)
        return component

    def refuse_idle(self, where: str, *prefixes: str) -> None:
        """Refuses a config key that starts with one of `prefixes` and was changed: it "does not apply `where`".

        A value from a built-in config passes, since it may have fallen idle when the user changed another key. So
        does every key of a run that is resuming, which cannot take one back.
        """
        if not (self.resuming or self.planning):
            refuse_keys(self.settings, where, prefixes, allowed=built_in_values())


@dataclass(eq=False)
class TrainStep:
    """One step of a run, as `Objective.batches` sees it. The objective may add to its last four fields."""

    number: int  # from 1
    total: int  # the run's last step
    seed: int
    updates: int  # in this step
    params: Callable[..., Params]  # `params()` gives the current weights; also `params("averaged" | "reference")`
    is_logged: bool = True  # whether this step's metrics are written
    is_evaluated: bool = False  # whether held-out data is scored after it
    metrics: dict[str, float] = field(default_factory=dict)  # logged beside those of the loss
    texts: dict[str, Sequence[Any]] = field(default_factory=dict)  # JSON values for TensorBoard's text tab, by tag
    files: dict[str, Sequence[Any]] = field(default_factory=dict)  # JSON values to save as `NAME/STEP.jsonl`
    passes: list[Passes] = field(default_factory=list)  # the step's work, without recomputation, for its MFU

    @functools.cached_property
    def rng(self) -> np.random.Generator:
        """For draws on the host. It depends only on the seed and the step, so a resumed run draws the same."""
        return np.random.default_rng([self.seed, self.number])

    @property
    def update_numbers(self) -> range:
        """The place of each of this step's updates in the whole run, from 1."""
        return range((self.number - 1) * self.updates + 1, self.number * self.updates + 1)

    @property
    def keys(self) -> list[PRNGKeyArray]:
        """The `key` that `Objective.loss` will get in each update. Use it to score the old policy on the same noise."""
        return [fold(jax.random.key(self.seed), number) for number in self.update_numbers]

    def is_due(self, every: int) -> bool:
        """Whether this is the last step, or a multiple of `every`."""
        return self.number == self.total or (every > 0 and self.number % every == 0)


def refuse_keys(
    settings: Settings, where: str, prefixes: Sequence[str], allowed: Collection[tuple[str, Any]] = ()
) -> None:
    """Raises if a key with one of `prefixes` has a value other than its default, and those that are `allowed`."""
    defaults = flatten(dataclasses.asdict(Settings(model=dataclasses.asdict(ModelConfig()))))
    for key, value in flatten(dataclasses.asdict(settings)).items():
        is_unset = value == defaults.get(key) or (defaults.get(key) is None and not value)
        if key.startswith(tuple(prefixes)) and not is_unset and (key, value) not in allowed:
            raise UsageError(f"{key} does not apply {where}. Leave it at its default.")


@functools.cache
def built_in_values() -> tuple[tuple[str, Any], ...]:
    """Every key and value of the built-in configs."""
    return tuple(item for name in config_names() for item in flatten(python_config(name).to_dict()).items())
