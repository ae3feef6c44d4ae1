"""The `Objective` protocol: all that the training loop, `plan` and `sweep` know of what is being learnt."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from jaxtyping import Array, Float, PRNGKeyArray

from diffusiongemma_jax.core import registry
from diffusiongemma_jax.core.config import python_config
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.settings import Settings
from diffusiongemma_jax.lm import LanguageModel
from diffusiongemma_jax.model import Params, Transformer
from diffusiongemma_jax.objectives.context import Context, TrainStep
from diffusiongemma_jax.objectives.data import ExampleData, TrainingData
from diffusiongemma_jax.objectives.denoising import Metrics, Totals
from diffusiongemma_jax.objectives.workload import Workload


class RecoverableError(UsageError):
    """Raise it from `batches` or `evaluate`, in every process, to stop the run with its last step saved."""


class Objective:
    """What a run trains on and minimises. Subclass it as a `@dataclass`, and register that as an `objective`.

    The dataclass's fields are its arguments, which a config gives under `objective_args`. Only `loss` must be
    defined. A step reads `train.batch_size` items of `self.data`, `batches` turns them into a batch for each update,
    and each update descends the gradient of `loss`.

    The run sets three attributes before it calls `setup`: `self.context`, `self.data`, and `self.state`, a dictionary
    of JSON values that is saved with each checkpoint. It is empty in `setup`, so put initial values there. On resuming,
    the saved values replace them after `setup`.
    """

    config_keys: ClassVar[tuple[str, ...]] = ()  # of other objectives, that this one reads too; a prefix is enough
    progress_metrics: ClassVar[tuple[str, ...]] = ()  # shown beside the loss on the progress bar
    trains_shifted: ClassVar[bool] = False  # whether it can train a model that `convert` made
    allows_mixed_precision: ClassVar[bool] = True  # False keeps `train.dtype=auto` at the precision of generation

    context: Context
    data: Any
    state: dict[str, Any]

    @property
    def uses_reference(self) -> bool:
        """Set `uses_reference = True` in the class to keep the starting weights as a frozen reference model."""
        return False

    @property
    def reference_every(self) -> int:
        """Above 0, the reference becomes a copy of the current weights after each such number of steps."""
        return 0

    @property
    def terms(self) -> Mapping[str, float]:
        """The weight of each term of the loss, by a name in words. Those that are not 0 are logged at launch."""
        return {}

    @property
    def updates(self) -> int:
        """The updates in each step, and so the number of batches that `batches` gives."""
        return 1

    def configure(self, settings: Settings) -> Settings:
        """The run's settings, with any defaults that are this objective's own. It is called before all the rest."""
        return settings

    def batch_rows(self, settings: Settings) -> tuple[int, str]:
        """The rows of a batch, which microbatches and the mesh must divide, and the config keys that decide it."""
        return settings.train.batch_size, "train.batch_size"

    def make_data(self) -> TrainingData:
        """What becomes `self.data`: by default `ExampleData(self.context)`, whose items come as one `Batch`."""
        return ExampleData(self.context)

    def setup(self) -> None:
        """Checks the settings and builds components, before any data or weights are read."""

    def batches(self, items: Any, step: TrainStep) -> Iterable[Any]:
        """A batch for each of the step's updates, made on the host from the `items` that the step read.

        A batch is any pytree of arrays that have its rows along their first axis. Each new shape is compiled.
        """
        return [items]

    def totals(self, batch: Any) -> Totals:
        """Counts over the whole batch, such as its tokens, for a `loss` that is not a mean over rows."""
        return {}

    def loss(
        self,
        params: Params,
        model: Transformer,
        batch: Any,
        totals: Totals,
        key: PRNGKeyArray,
        reference: Any,
    ) -> tuple[Float[Array, ""], Metrics]:
        """The loss of a microbatch, and a dictionary of scalar metrics. It is jitted, and differentiated by `params`.

        Without `totals`, return means over the rows: microbatches are averaged. With them, return sums divided by
        the totals: microbatches are added. All the microbatches of an update get the same `key`, so fold a row's
        index into it. `reference` has the reference model's weights, or is None unless `uses_reference`.
        """
        raise NotImplementedError

    def evaluate(self, lm: LanguageModel) -> dict[str, float]:
        """Scores of the model on `self.data.heldout`, which are logged as `heldout/NAME`. By default, the data's."""
        return self.data.evaluate(lm)

    def rank(self, scores: Mapping[str, float]) -> tuple[float, ...]:
        """Orders what `evaluate` gave, for `DIR@best`. Higher is better: by default accuracy, and then a low loss."""
        return scores.get("accuracy", 0.0), -scores.get("loss", 0.0)

    def finish(self, lm: LanguageModel) -> dict[str, Any]:
        """Sampler settings that become the last checkpoint's defaults. It is called once that checkpoint is saved."""
        return {}

    def close(self) -> None:
        """Frees what `setup` opened, however the run ended."""

    def abstract_batch(self, step: TrainStep) -> Any:
        """The largest batch, for `plan`. By default it is what `batches` makes of stand-in data.

        It runs under `jax.eval_shape`, so weights have shapes and no values. Define it if `batches` needs values.
        """
        return next(iter(self.batches(self.data.stand_in(), step)))

    def workload(self, params: Params, batch: Any) -> Workload:
        """What `plan` says of a step, given the shapes of the weights and of `abstract_batch`."""
        settings = self.context.settings
        return Workload(f"{settings.objective} on {self.batch_rows(settings)[0]} rows")


def build_objective(settings: Settings) -> Objective:
    """The one that `settings` name. It has no context yet."""
    name = settings.objective
    objective = registry.build("objective", name, settings.objective_args, "objective_args")
    if not isinstance(objective, Objective) or type(objective).loss is Objective.loss:
        raise UsageError(f"The objective {name!r} must subclass objectives.Objective, and define loss.")
    try:
        objective.state = {}
    except dataclasses.FrozenInstanceError as error:
        raise UsageError(f"The objective {name!r} holds state. Declare it with a plain @dataclass.") from error
    return objective


def attach(objective: Objective, context: Context) -> None:
    """Makes `objective` part of a run. Nothing is read yet."""
    objective.context = context
    objective.data = objective.make_data()


def configured(objective: Objective, settings: Settings) -> Settings:
    """The settings as `objective` takes them. The config `sdrl` serves any, so its weights for others' terms go."""
    own = tuple(objective.config_keys)
    recipe = python_config("sdrl")
    for name in ("rl", "speed"):
        section = getattr(settings, name)
        unused = {
            key: default
            for key, default in dataclasses.asdict(type(section)()).items()
            if getattr(section, key) == recipe[name][key] and not f"{name}.{key}".startswith(own)
        }
        settings = dataclasses.replace(settings, **{name: dataclasses.replace(section, **unused)})
    return objective.configure(settings)
