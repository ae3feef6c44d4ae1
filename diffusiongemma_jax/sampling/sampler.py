"""The protocol of every sampler, built in or a user's."""

from typing import Any, ClassVar

import flax.struct

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.diffusion.pytrees import classes_field, classes_in
from diffusiongemma_jax.model import ModelConfig, Params, Transformer
from diffusiongemma_jax.sampling.state import State


class Sampler(flax.struct.PyTreeNode):
    """A way of decoding, one forward pass at a time. To change only how a canvas is denoised, subclass `Diffusion`.

    A subclass is a frozen dataclass whose numbers are traced. Its own fields are what `mode_args` sets.
    """

    stop_tokens: tuple[int, ...] = flax.struct.field(default=(), kw_only=True)  # `generate` fills in the model's
    _classes: tuple[type, ...] = classes_field()

    options: ClassVar[frozenset[str]] = frozenset()  # the keywords of `generate` that apply; others are refused
    held_back: ClassVar[int] = 0  # how many of the prompt's last tokens `prefill` leaves for `step`
    denoises: ClassVar[bool] = True  # whether it reads canvases, and so has a step budget
    matches_ar: ClassVar[bool] = False  # whether its reply is the one that AR mode gives

    def __post_init__(self) -> None:
        if isinstance(self.stop_tokens, int | float):
            raise UsageError(f"{type(self).__name__}'s first field is stop_tokens, a tuple. Pass yours by keyword.")
        object.__setattr__(self, "_classes", (type(self), *classes_in(vars(self))))

    @classmethod
    def class_for(cls, config: ModelConfig) -> type["Sampler"]:
        """The class that does this sampler's work on a model. It raises `UsageError` if there is none."""
        return cls

    @classmethod
    def fields_from(cls, settings: SamplerSettings, config: ModelConfig) -> dict[str, Any]:
        """The fields that the sampler's settings give, when it is chosen by name."""
        return {}

    def init_carry(self, model: Transformer, state: State) -> Any:
        """`state.carry` for rows that have a new request: any pytree of arrays whose first axis is the batch."""
        return None

    def step(self, model: Transformer, params: Params, state: State) -> State:
        """One forward pass for the whole batch. It must leave the replies of rows that are done as they are."""
        raise NotImplementedError(f"{type(self).__name__} must define step(model, params, state).")
