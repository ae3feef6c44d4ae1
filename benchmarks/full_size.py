"""Times and profiles the sampler at the released size, on one GPU with 80 GB, and times a step of its LoRA recipe.

    python benchmarks/full_size.py

Weights are random, in bfloat16, so a canvas never converges and the number of steps is fixed. Batch 1, after a
4,096-token prompt. A step's cost depends on how many experts it touches, so it is timed with the router free, and
with it kept to 84 experts a layer, as many as the report saw the released weights touch. Compilation is not counted.
"""

import argparse
import collections
import dataclasses
import functools
import json
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from diffusiongemma_jax import sampling
from diffusiongemma_jax.core.settings import LoraSettings, MeshSettings
from diffusiongemma_jax.data.batches import Example, Layout, collate
from diffusiongemma_jax.hub.config import model_config
from diffusiongemma_jax.hub.released import CONFIG_26B
from diffusiongemma_jax.model import Backend, Block, Transformer, abstract_params
from diffusiongemma_jax.model.lora import init_adapters
from diffusiongemma_jax.model.transformer import Params
from diffusiongemma_jax.objectives import Sft
from diffusiongemma_jax.training.step import Trainer
from diffusiongemma_jax.training.tuning import Tuning

CANVAS, PROMPT_TOKENS, STEPS, REPEATS, USUAL_EXPERTS = 256, 4096, 24, 5, 84
# A kernel belongs to the first of these that is in the name of its operation.
PARTS = {"/experts/": "experts", "/router/": "router", "/attention/": "attention", "/mlp/": "mlp", "/cond/": "head"}


@functools.partial(jax.jit, static_argnums=(1, 2))
def normal(seed: int, shape: tuple[int, ...], std: float) -> jax.Array:
    return std * jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16)


def random_params(model: Transformer) -> Params:
    """Each layer adds little to the residual stream. Otherwise tokens grow alike, and all choose the same experts."""
    seeds = iter(range(10_000))

    def draw(path: jax.tree_util.KeyPath, weight: jax.ShapeDtypeStruct) -> jax.Array:
        if weight.ndim > 1:
            return normal(next(seeds), weight.shape, weight.shape[-1 if path[0].key == "embedding" else -2] ** -0.5)
        return jnp.full(weight.shape, 0.1 if path[-1].key in ("post_attention_norm", "post_feedforward_norm") else 1.0)

    return jax.tree.map_with_path(draw, abstract_params(model, jnp.bfloat16))


def with_experts(params: Params, count: int) -> Params:
    """The others score 0, which is far below the top eight of `count` random scores."""

    def limit(path: jax.tree_util.KeyPath, weight: jax.Array) -> jax.Array:
        return weight.at[:, count:].set(0) if path[-1].key == "scores" else weight

    return jax.tree.map_with_path(limit, params)


def milliseconds(job: Callable[[Any], Any], prepare: Callable[[], Any], count: int = 1) -> dict[str, float]:
    """For each of the `count` things that `job` does. Its first run compiles, and is left out."""
    times = []
    for _ in range(REPEATS + 1):
        argument = jax.block_until_ready(prepare())
        began = time.perf_counter()
        jax.block_until_ready(job(argument))
        times.append(1e3 * (time.perf_counter() - began) / count)
    return {name: round(of(times[1:]), 2) for name, of in (("median", statistics.median), ("min", min), ("max", max))}


@dataclasses.dataclass(frozen=True)
class Request:
    model: Transformer
    params: Params
    sampler: sampling.Diffusion | sampling.Autoregressive

    def start(self) -> sampling.State:
        prompt = np.random.default_rng(0).integers(0, self.model.config.vocab_size, PROMPT_TOKENS).tolist()
        return sampling.init(self.model, sampling.Requests.of([prompt], CANVAS))

    def prefill(self, state: sampling.State | None = None) -> sampling.State:
        return sampling.prefill(self.model, self.params, self.sampler, self.start() if state is None else state)

    def run(self, state: sampling.State) -> sampling.State:
        return sampling.run(self.model, self.params, self.sampler, state, 0)

    def experts_touched(self) -> float:
        """In a layer, on average, by a canvas of noise."""
        state = self.prefill()
        block = Block.decoder(state.requests.tokens[:, :CANVAS], state.cached, state.draft.conditioning)
        chosen = _experts_chosen(self.model, self.params, block, state.cache)
        return statistics.fmean(len(np.unique(layer)) for layer in np.asarray(chosen))

    def profile(self) -> dict[str, float]:
        """Milliseconds of GPU kernels a step, by part. Without CUDA graphs, which hide the operations' names."""
        lowered = sampling.run.lower(self.model, self.params, self.sampler, self.prefill(), 0)
        program = lowered.compile({"xla_gpu_enable_command_buffer": ""})
        names = dict(re.findall(r'%?([\w.-]+) = .*op_name="([^"]*)"', program.as_text() or ""))
        jax.block_until_ready(program(self.params, self.sampler, self.prefill(), 0))
        state, totals = jax.block_until_ready(self.prefill()), collections.defaultdict[str, float](float)
        with tempfile.TemporaryDirectory() as folder:
            with jax.profiler.trace(folder):
                jax.block_until_ready(program(self.params, self.sampler, state, 0))
            planes = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb")))).planes
        streams = (line for plane in planes if "GPU" in plane.name for line in plane.lines if "Stream" in line.name)
        for event in (event for stream in streams for event in stream.events):
            name = names.get(dict(event.stats).get("hlo_op", ""), "")
            totals[next((part for mark, part in PARTS.items() if mark in name), "other")] += event.duration_ns
        return {part: round(total / 1e6 / STEPS, 2) for part, total in totals.items()}


@functools.partial(jax.jit, static_argnames="model")
def _experts_chosen(model: Transformer, params: Params, block: Block, cache: Any) -> jax.Array | None:
    return model.forward(params, block, cache).experts


def lora_step(model: Transformer, params: Params) -> dict[str, float]:
    """As in `diffusiongemma_26b_sudoku_lora`, with a prompt of the whole 256 tokens."""
    trainer = Trainer(model.clone(remat=True), Sft(), optax.adamw(3e-4), tuning=Tuning(LoraSettings(rank=8)))
    tokens = np.random.default_rng(0).integers(0, model.config.vocab_size, (2, 2, CANVAS))
    batch = collate([[Example(*row)] for row in tokens], Layout(CANVAS, 1, CANVAS, 1))
    states = [trainer.init(init_adapters(trainer.abstract_state.weights, jax.random.key(0)))]

    def update(state: Any) -> Any:
        state, metrics = trainer.update(state, params, None, batch, trainer.objective.totals(batch), 0, 1)
        states.append(state)
        return state, metrics

    return milliseconds(update, states.pop)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=30, help="fewer, for a smaller GPU or a quicker look")
    jobs = ["diffusion", "profile", "ar", "lora"]
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=jobs)
    arguments = parser.parse_args()
    if jax.default_backend() != "gpu":
        sys.exit("This benchmark needs a GPU.")

    def report(name: str, value: Any) -> None:
        peak = round(jax.devices()[0].memory_stats()["peak_bytes_in_use"] / 1e9, 2)
        print(json.dumps({name: value, "peak_gigabytes_so_far": peak}), flush=True)

    text = CONFIG_26B["text_config"] | {"num_hidden_layers": arguments.layers}
    config = model_config(CONFIG_26B | {"text_config": text})
    model = Transformer(config, Backend.create(MeshSettings(data=1)), jnp.dtype("bfloat16"))
    params = jax.device_put(random_params(model), model.backend.sharding())
    report("setup", {"device": jax.devices()[0].device_kind, "jax": jax.__version__, "layers": arguments.layers})
    fixed = sampling.Diffusion(max_steps=STEPS, stop=sampling.Never())
    free, usual = (Request(model, tree, fixed) for tree in (params, with_experts(params, USUAL_EXPERTS)))
    if "diffusion" in arguments.jobs:
        report("prefill_ms", milliseconds(free.prefill, free.start))
        for request in (usual, free):
            assert request.run(request.prefill()).steps[0, 0] == STEPS
            step = milliseconds(request.run, request.prefill, STEPS)
            report("step_ms", step | {"experts_touched": request.experts_touched()})
    if "profile" in arguments.jobs:
        report("kernel_ms_a_step", usual.profile())
    if "ar" in arguments.jobs:
        request = Request(model, params, sampling.Autoregressive())
        report("ar_token_ms", milliseconds(request.run, request.prefill, CANVAS))
    if "lora" in arguments.jobs:
        report("lora_step_ms", lora_step(model, params))


if __name__ == "__main__":
    main()
