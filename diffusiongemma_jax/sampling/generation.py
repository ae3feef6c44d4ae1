"""The host's side of generation: batches of bucketed shapes go in, and replies come out."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from diffusiongemma_jax.core.errors import NonFiniteError
from diffusiongemma_jax.model import ModelConfig, Transformer
from diffusiongemma_jax.model.transformer import Params
from diffusiongemma_jax.parallel import processes
from diffusiongemma_jax.sampling.loop import PREFILL_CHUNK, Sampler, Until, prefill, run
from diffusiongemma_jax.sampling.outputs import Output, Timing
from diffusiongemma_jax.sampling.state import Requests, State, init

Prompt = Sequence[int]


def bucket(size: int, least: int = 32) -> int:
    """The next power of two, so that a range of sizes shares one compiled program."""
    return max(least, 1 << (size - 1).bit_length())


def capacity_for(config: ModelConfig, prompt_tokens: int, max_new_tokens: int) -> int:
    return min(prompt_tokens + bucket(max_new_tokens, 64), config.max_context)


class Frame(NamedTuple):
    """A canvas after one denoising step."""

    argmax: list[int]
    accepted: list[bool]


class _Shape(NamedTuple):
    rows: int
    prompt_tokens: int


@dataclass(frozen=True)
class Generator:
    model: Transformer
    params: Params
    sampler: Sampler
    max_new_tokens: int
    seed: int
    decode: Callable[[list[int], bool], str]  # from tokens, and whether they were cut off

    def generate(self, prompts: Sequence[Prompt], batch_size: int) -> tuple[list[Output], Timing]:
        outputs: dict[int, Output] = {}
        timing, compiled = Timing(), set()
        by_length = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
        for first in range(0, len(prompts), batch_size):
            indices = by_length[first : first + batch_size]
            shape = self._shape(min(batch_size, bucket(len(prompts), 1)), len(prompts[indices[-1]]))
            if shape not in compiled:
                # With no live row the loops take no turn, so this times compilation alone.
                began = time.perf_counter()
                jax.block_until_ready(self._run(self._start(shape, [], []), Until.DONE))
                timing.compile_seconds += time.perf_counter() - began
                compiled.add(shape)
            began = time.perf_counter()
            state = jax.block_until_ready(self._start(shape, [prompts[index] for index in indices], indices))
            prefilled = time.perf_counter()
            state = jax.block_until_ready(self._run(state, Until.DONE))
            timing.prefill_seconds += prefilled - began
            timing.decode_seconds += time.perf_counter() - prefilled
            outputs.update(zip(indices, read_outputs(state, self.decode), strict=False))
        return [outputs[index] for index in range(len(prompts))], timing

    def first_canvas_frames(self, prompt: Prompt, rows: int = 1) -> Iterator[Frame]:
        """Replays the first canvas of request 0 step by step. With `rows` as in `generate`, nothing compiles."""
        state = self._start(self._shape(rows, len(prompt)), [prompt], [0])
        while True:
            state = self._run(state, Until.PASS)
            host = _on_host(state)
            if host.done[0] or host.reply_length[0]:
                break
            yield Frame(host.draft.argmax[0].tolist(), host.draft.held[0].tolist())
        tokens = next(read_outputs(state, self.decode)).tokens
        yield Frame(tokens, [True] * len(tokens))

    def _shape(self, rows: int, prompt_tokens: int) -> _Shape:
        return _Shape(rows + -rows % self.model.backend.shards("batch"), bucket(prompt_tokens))

    def _start(self, shape: _Shape, prompts: Sequence[Prompt], indices: Sequence[int]) -> State:
        capacity = capacity_for(self.model.config, shape.prompt_tokens, self.max_new_tokens)
        requests = Requests.of(
            prompts, self.max_new_tokens, seed=self.seed, indices=indices, rows=shape.rows, capacity=capacity
        )
        # Placed as the programs' own results are, or the second call to `run` would compile again.
        state = init(self.model, jax.device_put(requests, self.model.backend.sharding()))
        return prefill(self.model, self.params, self.sampler, state, min(shape.prompt_tokens, PREFILL_CHUNK))

    def _run(self, state: State, until: Until) -> State:
        return run(self.model, self.params, self.sampler, state, int(until))


def read_outputs(state: State, decode: Callable[[list[int], bool], str]) -> Iterator[Output]:
    host = _on_host(state)
    if host.failed.any():
        raise NonFiniteError("The model's output is not finite. Its weights hold NaN or infinity, or overflow.")
    for row, start in enumerate(host.requests.prompt_length):
        tokens = host.requests.tokens[row, start : host.length[row]].tolist()
        steps = host.steps[row][host.steps[row] > 0].tolist()
        forwards = sum(steps) + len(steps) - 1 if steps else len(tokens)
        if host.stopped[row]:
            yield Output(decode(tokens[:-1], False), tokens, steps, forwards, "stop")
        else:
            yield Output(decode(tokens, True), tokens, steps, forwards, "length")


def _on_host(state: State) -> Any:
    """Without the large arrays."""
    return processes.to_host(state.replace(cache=(), draft=state.draft and state.draft.replace(conditioning=None)))
