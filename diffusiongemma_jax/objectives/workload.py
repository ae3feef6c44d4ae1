"""What a job asks of the devices, in shapes alone, for `plan` to compile and count."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from diffusiongemma_jax.model import Transformer
from diffusiongemma_jax.sampling import Requests, State, init
from diffusiongemma_jax.sampling.state import layout_of


class Program(NamedTuple):
    """A jitted function, with arguments that may be shapes."""

    function: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    def run(self) -> Any:
        return self.function(*self.arguments, **self.keywords)


class Passes(NamedTuple):
    """Forward passes of one shape. A backward pass counts as two, and rematerialisation as one more."""

    tokens: int
    context: int  # the tokens that each may attend to
    layers: int  # times through them
    head: int  # products with the embedding table


class Workload(NamedTuple):
    """What `plan` reports of a training step, besides the update that it compiles."""

    description: str
    programs: Mapping[str, Program] = {}  # others to compile, each a jitted function, its arguments and its keywords
    passes: Sequence[Passes] = ()  # to count FLOPs from; without them, none are reported
    advice: Sequence[str] = ()  # shown if the step does not fit in memory


def abstract_sampler_state(model: Transformer, rows: int, capacity: int) -> State:
    """The shapes and shardings of a sampler's state, for `rows` replies in `capacity` tokens each."""
    shapes = jax.eval_shape(lambda requests: init(model, requests), Requests.of([], 0, rows=rows, capacity=capacity))

    def place(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=model.backend.sharding(layout_of(x), x.shape))

    return jax.tree.map(place, shapes)
