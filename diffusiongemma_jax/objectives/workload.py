"""What a job asks of the devices, in shapes alone, for `plan` to compile and for its FLOPs to be counted."""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from diffusiongemma_jax.model import ModelConfig, Transformer, abstract_params
from diffusiongemma_jax.model.weights import count_values, select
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
    """Forward passes of one shape, to count FLOPs from. A backward pass counts as two."""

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


def flops(config: ModelConfig, passes: Iterable[Passes]) -> int:
    """Of the matrix products, over all devices, by formula: XLA's own count takes each loop's body once."""
    active = _active_weights(config)
    shapes = Counter(map(config.attention, range(config.num_layers)))

    def for_a_token(work: Passes) -> int:
        keys = sum(count * one.head_dim * min(work.context, one.window or math.inf) for one, count in shapes.items())
        return int(work.layers * (active + 2 * config.num_heads * keys) + work.head * config.vocab_size * config.width)

    return sum(2 * work.tokens * for_a_token(work) for work in passes)


@functools.cache
def _active_weights(config: ModelConfig) -> int:
    """Those of the layers that one token meets."""
    layers = select(abstract_params(Transformer(config)), lambda path: path[0].startswith("layer_"))
    experts = count_values(select(layers, lambda path: "experts" in path))
    return count_values(layers) - experts + experts * config.experts_per_token // max(config.num_experts, 1)


def abstract_sampler_state(model: Transformer, rows: int, capacity: int) -> State:
    """The shapes and shardings of a sampler's state, for `rows` replies in `capacity` tokens each."""
    shapes = jax.eval_shape(lambda requests: init(model, requests), Requests.of([], 0, rows=rows, capacity=capacity))

    def place(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=model.backend.sharding(layout_of(x), x.shape))

    return jax.tree.map(place, shapes)
