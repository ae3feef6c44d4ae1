"""The protocol of every sampler, built in or a user's."""

from typing import Any, ClassVar, NamedTuple

import flax.struct
import jax.numpy as jnp
from jaxtyping import Array, Int

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.diffusion.pytrees import classes_field, classes_in
from diffusiongemma_jax.model import ModelConfig, Params, Transformer
from diffusiongemma_jax.sampling.state import State


class Drafted(NamedTuple):
    """The tokens that a pass will verify. −1 is no token."""

    chain: Int[Array, "batch chain"]  # to follow the reply, in order
    siblings: Int[Array, "batch siblings"]  # other choices for the first of those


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
    follows_grammar: ClassVar[bool] = False  # whether the first token that `step` adds is among `state.allowed`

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

    @property
    def final_tokens(self) -> tuple[int, ...]:
        """The tokens that end a reply: `stop_tokens`, unless a sampler inside this one has its own."""
        return self.stop_tokens

    def drafted(self, state: State) -> Drafted:
        """What the next `step` will verify, and so needs a grammar's masks for. By default, nothing."""
        nothing = jnp.zeros((len(state.length), 0), jnp.int32)
        return Drafted(nothing, nothing)

    def furthest(self, state: State) -> Int[Array, "batch"]:
        """The `length` up to which tokens that a grammar forces may join a reply between steps. By default none do."""
        return jnp.zeros_like(state.length)

    def init_carry(self, model: Transformer, state: State) -> Any:
        """`state.carry` for rows that have a new request: any pytree of arrays whose first axis is the batch."""
        return None

    def step(self, model: Transformer, params: Params, state: State) -> State:
        """One forward pass for the whole batch. It must leave the replies of rows that are done as they are."""
        raise NotImplementedError(f"{type(self).__name__} must define step(model, params, state).")
