"""Times the programs that `sample` and `train` run, and the machine's own limits."""

import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from diffusiongemma_jax import sampling
from diffusiongemma_jax.core.errors import NonFiniteError
from diffusiongemma_jax.core.settings import LoraSettings
from diffusiongemma_jax.data.batches import Batch, Example, Layout, collate
from diffusiongemma_jax.kernels.dot import dot
from diffusiongemma_jax.model import Block, Forward, Params, Transformer
from diffusiongemma_jax.model.factors import init_factors
from diffusiongemma_jax.model.layers import Attention, Experts
from diffusiongemma_jax.model.quantization import Formats
from diffusiongemma_jax.model.weights import bytes_per_device, select
from diffusiongemma_jax.objectives import Sft
from diffusiongemma_jax.objectives.workload import flops
from diffusiongemma_jax.profiling.jobs import Passes
from diffusiongemma_jax.sampling.generation import read_outputs
from diffusiongemma_jax.sampling.loop import PREFILL_CHUNK, Sampler
from diffusiongemma_jax.training.step import Trainer
from diffusiongemma_jax.training.tuning import Tuning

AR_TOKENS = 16


@dataclass
class Clock:
    repeats: int
    compile_seconds: dict[str, float] = field(default_factory=dict)

    def milliseconds(self, name: str, job: Callable[[Any], Any], prepare: Callable[[], Any] = tuple) -> float:
        """The median time of `job(prepare())`. What its first run takes beyond that is counted as compilation."""
        times = []
        for _ in range(self.repeats + 1):
            argument = jax.block_until_ready(prepare())
            began = time.perf_counter()
            jax.block_until_ready(job(argument))
            times.append(time.perf_counter() - began)
        self.compile_seconds.setdefault(name, max(0, times[0] - statistics.median(times[1:])))
        return 1e3 * statistics.median(times[1:])


@dataclass(frozen=True)
class Workload:
    """Random weights never converge, so every canvas gets the same number of steps."""

    model: Transformer
    params: Params
    prompts: list[list[int]]
    steps: int

    @property
    def diffusion(self) -> Sampler:
        return sampling.Diffusion(max_steps=self.steps, stop=sampling.Never())

    def start(self, new_tokens: int = 0) -> sampling.State:
        requests = sampling.Requests.of(self.prompts, new_tokens or self.model.config.canvas_length)
        return sampling.init(self.model, jax.device_put(requests, self.model.backend.sharding()))

    def prefill(self, state: sampling.State, sampler: Sampler | None = None) -> sampling.State:
        chunk = min(len(self.prompts[0]), PREFILL_CHUNK)
        return sampling.prefill(self.model, self.params, sampler or self.diffusion, state, chunk)

    def run(self, state: sampling.State, sampler: Sampler | None = None) -> sampling.State:
        return sampling.run(self.model, self.params, sampler or self.diffusion, state, 0)

    @functools.cached_property
    def prefilled(self) -> sampling.State:
        return self.prefill(self.start())

    def step_ms(self, clock: Clock) -> float:
        def canvas(state: sampling.State) -> Any:
            return list(read_outputs(self.run(state), None))  # Raises at NaN, which would end the canvas early.

        return clock.milliseconds("step", canvas, lambda: jax.tree.map(jnp.copy, self.prefilled)) / self.steps

    def ar_token_ms(self, clock: Clock) -> float:
        sampler = sampling.Autoregressive()
        tokens = min(AR_TOKENS, self.model.config.canvas_length)
        state = self.prefill(self.start(tokens), sampler)
        run = functools.partial(self.run, sampler=sampler)
        return clock.milliseconds("ar", run, lambda: jax.tree.map(jnp.copy, state)) / tokens

    def programs(self) -> list[Callable[[], Any]]:
        """Each lowers one of the programs that a step's timing runs. `params` may be shapes."""
        arguments = self.model, self.params, self.diffusion, self.start()
        block = self._block(arguments[-1])
        return [
            functools.partial(sampling.run.lower, *arguments, 0),
            functools.partial(sampling.prefill.lower, *arguments, min(len(self.prompts[0]), PREFILL_CHUNK)),
            functools.partial(_forward.lower, self.model, self.params, block, arguments[-1].cache),
        ]

    def save_profile(self, folder: str) -> None:
        """Of one canvas, for XProf or Perfetto."""
        state = jax.block_until_ready(self.prefill(self.start()))
        with jax.profiler.trace(folder, create_perfetto_trace=True):
            jax.block_until_ready(self.run(state))

    def _block(self, state: sampling.State) -> Block:
        return Block.decoder(sampling.Diffusion().canvas(self.model, state), state.cached, state.draft.conditioning)

    @functools.cached_property
    def first_pass(self) -> tuple[Block, Forward]:
        block = self._block(self.prefilled)
        return block, _forward(self.model, self.params, block, self.prefilled.cache)

    def experts_touched(self) -> float:
        """In a layer, on average, by the step in the middle of a canvas."""
        state = jax.tree.map(jnp.copy, self.prefilled)
        for _ in range(self.steps // 2 if self.model.config.num_experts else 0):
            state = sampling.run(self.model, self.params, self.diffusion, state, int(sampling.Until.PASS))
        chosen = _forward(self.model, self.params, self._block(state), state.cache).experts
        return 0.0 if chosen is None else statistics.fmean(len(np.unique(layer)) for layer in np.asarray(chosen))

    def parts_ms(self, clock: Clock) -> dict[str, float]:
        """Each as a program of its own, over every layer, with the first step's routing."""
        block, output = self.first_pass
        cache = self.prefilled.cache
        parts = {"attention": _attention, "head": _head} | ({} if output.experts is None else {"experts": _experts})
        return {
            name: clock.milliseconds(name, lambda _, part=part: part(self.model, self.params, block, output, cache))  # type: ignore[misc]
            for name, part in parts.items()
        }

    def cost(self) -> tuple[int, int]:
        """A step's FLOPs over all devices, and the bytes of weights and cache that each must read at least once."""
        config = self.model.config
        rows = len(self.prompts)
        work = Passes(rows * config.canvas_length, len(self.prompts[0]) + config.canvas_length, 1, 2)
        unread = 1 - self.experts_touched() / max(1, config.num_experts)
        experts = bytes_per_device(select(self.params, lambda path: "experts" in path))
        return flops(config, [work]), round(bytes_per_device((self.params, self.prefilled.cache)) - unread * experts)


@dataclass(frozen=True)
class Training:
    """SFT with AdamW, on a prompt and a reply of one canvas each. LoRA recomputes its layers, as at full size."""

    model: Transformer
    lora: LoraSettings
    rows: int
    prequantized: Formats = field(default_factory=dict)

    @functools.cached_property
    def batch(self) -> Batch:
        length = self.model.config.canvas_length
        tokens = np.random.default_rng(1).integers(0, self.model.config.vocab_size, (self.rows, 2, length))
        return collate([[Example(prompt, reply)] for prompt, reply in tokens], Layout(length, 1, length, 1))

    @functools.cached_property
    def _trainer(self) -> Trainer:
        tuning = Tuning(self.lora, prequantized=self.prequantized)
        return Trainer(self.model.clone(remat=self.lora.rank > 0), Sft(), optax.adamw(1e-5), tuning=tuning)

    def _arguments(self, state: Any, frozen: Params) -> tuple[Any, ...]:
        return state, frozen, None, self.batch, self._trainer.objective.totals(self.batch), 0, 1, None

    def program(self) -> Any:
        """The step, lowered."""
        trainer: Any = self._trainer
        return trainer.update.lower(*self._arguments(trainer.abstract_state, trainer.abstract_frozen))

    def step_ms(self, clock: Clock, params: Params) -> float:
        if self.lora.rank:
            weights = init_factors(self._trainer.abstract_state.weights, jax.random.key(0))
            frozen = params
        else:
            weights = jax.tree.map(lambda weight: jnp.array(weight, jnp.float32), params)
            frozen = {}
        states = [self._trainer.init(weights)]
        losses = []

        def update(state: Any) -> Any:
            state, metrics = self._trainer.update(*self._arguments(state, frozen))
            states.append(state)
            losses.append(metrics["loss"])
            return state

        taken = clock.milliseconds("train", update, states.pop)
        if not np.isfinite(losses).all():
            raise NonFiniteError("The loss is not finite, so the step's time means nothing.")
        return taken


def roofline(model: Transformer) -> tuple[float, float]:
    """One device's FLOPs a second in a large product, and its bytes a second in a large sum. The best of five."""
    size, values = (2048, 1 << 27) if model.backend.platform == "cpu" else (8192, 1 << 29)

    def seconds(function: Callable[[Any], Any], shape: tuple[int, ...]) -> float:
        array = jax.random.uniform(jax.random.key(0), shape[-1:], model.dtype)
        program = jax.jit(function)
        array = jnp.broadcast_to(array, shape)
        return min(Clock(1).milliseconds("", program, lambda: array) for _ in range(5)) / 1e3

    product = seconds(lambda x: dot("ij,jk->ik", x, x), (size, size))
    reading = seconds(lambda x: x.sum(1), (values // size, size))
    return 2 * size**3 / product, values * jnp.dtype(model.dtype).itemsize / reading


_of_a_model = functools.partial(jax.jit, static_argnames="model")
_forward = _of_a_model(lambda model, params, block, cache: model.forward(params, block, cache))


@functools.partial(jax.jit, static_argnums=0)
def _apply(module: Any, params: Params, *arguments: Any) -> Any:
    """Jitted, so that alike layers are traced once."""
    return module.apply({"params": params}, *arguments)


@_of_a_model
def _attention(model: Transformer, params: Params, block: Block, output: Forward, cache: Any) -> jax.Array:
    x = output.hidden
    config = model.config
    for index in range(config.num_layers):
        layer = Attention(config, config.first_alike(index), model.backend)
        source = config.kv_layer(index)
        shared = None if source == index else output.kv[source]
        x = x + _apply(layer, params[f"layer_{index}"]["attention"], x, block, cache[source], shared)[0]
    return x


@_of_a_model
def _experts(model: Transformer, params: Params, block: Block, output: Any, cache: Any) -> jax.Array:
    x = output.hidden
    layer = Experts(model.config, model.backend)
    for index, chosen in enumerate(output.experts):
        # Small shares, as nothing here norms the sum.
        x = x + _apply(layer, params[f"layer_{index}"]["experts"], x, chosen, jnp.full(chosen.shape, 0.01))
    return x


@_of_a_model
def _head(model: Transformer, params: Params, block: Block, output: Forward, cache: Any) -> sampling.Belief:
    rows = len(output.hidden)
    return model.belief(params, output.hidden, jnp.full(rows, 0.8), jax.random.split(jax.random.key(0), rows))
