"""The host's side of generation: batches of bucketed shapes go in, and replies come out."""

import collections
import functools
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from diffusiongemma_jax.core.errors import NonFiniteError
from diffusiongemma_jax.model import ModelConfig, Params, Patches, SoftTokens, Transformer
from diffusiongemma_jax.parallel import processes
from diffusiongemma_jax.sampling.batching import Prefilled, batch_continuously, refill
from diffusiongemma_jax.sampling.constraints import Constraint
from diffusiongemma_jax.sampling.loop import PREFILL_CHUNK, Until, prefill, run
from diffusiongemma_jax.sampling.monitoring import Monitor, compile_monitored, run_monitored
from diffusiongemma_jax.sampling.outputs import Output, Timing
from diffusiongemma_jax.sampling.sampler import Sampler
from diffusiongemma_jax.sampling.state import UNSCORED, Requests, State, init
from diffusiongemma_jax.text.images import to_patches
from diffusiongemma_jax.text.prompts import Encoded
from diffusiongemma_jax.text.tokenizers import Reply, Tokenizer

LoadVision = Callable[[], tuple[Transformer, Params]]  # gives a model with a vision encoder, and the latter's weights

NOT_FINITE = "The model's output is not finite. Its weights hold NaN or infinity, or overflow."

log = logging.getLogger(__name__)


def bucket(size: int, least: int = 32) -> int:
    """The next power of two, so that a range of sizes shares one compiled program."""
    return max(least, 1 << (size - 1).bit_length())


def capacity_for(config: ModelConfig, prompt_tokens: int, max_new_tokens: int) -> int:
    return min(prompt_tokens + bucket(max_new_tokens, 64), config.max_context)


class Frame(NamedTuple):
    """A canvas after one denoising step."""

    argmax: list[int]
    accepted: list[bool]


class Snapshot(NamedTuple):
    """One reply, between two passes."""

    so_far: Output
    is_done: bool
    step: int  # of the canvas that is being denoised; 0 if there is none
    argmax: list[int]  # the part of that canvas that is not yet in the reply
    confidence: list[float]
    accepted: list[bool]


class _Shape(NamedTuple):
    rows: int
    prompt_tokens: int
    images: int
    infills: bool


@dataclass(frozen=True)
class Generator:
    model: Transformer
    params: Params
    sampler: Sampler
    max_new_tokens: int
    seed: int
    tokenizer: Tokenizer | None
    load_vision: LoadVision
    constraint: Constraint | None = None

    def generate(self, prompts: Sequence[Encoded], batch_size: int) -> tuple[list[Output], Timing]:
        timing = Timing()
        outputs = dict(self.as_finished(prompts, batch_size, timing, [range(len(prompts))]))
        return [outputs[index] for index in range(len(prompts))], timing

    def as_finished(
        self, prompts: Sequence[Encoded], batch_size: int, timing: Timing, groups: Iterable[Iterable[int]]
    ) -> Iterator[tuple[int, Output]]:
        """The replies to the prompts in `groups`, with their indices. Each group is finished before the next begins.

        A prompt's padding depends on all of `prompts`, and not on which are asked for, so neither does its rounding.
        `timing` is brought up to date before each reply, and leaves out the caller's own time.
        """
        by_length = sorted(range(len(prompts)), key=lambda index: len(prompts[index].tokens))
        shapes: dict[int, _Shape] = {}
        for indices in _in_batches(by_length, batch_size):
            shape = self._shape(min(batch_size, bucket(len(prompts), 1)), [prompts[index] for index in indices])
            shapes |= dict.fromkeys(indices, shape)

        monitors: dict[int, Monitor] = {}  # by request, from its prefill until it is finished
        run_rows = functools.partial(self._run, monitors)
        read_rows = functools.partial(self._finished, monitors)

        def encode(shape: _Shape, indices: list[int]) -> Prefilled:
            began = time.perf_counter()
            monitors.update(self._monitors({index: prompts[index] for index in indices}))
            state = jax.block_until_ready(self._start(shape, [prompts[index] for index in indices], indices))
            seconds = time.perf_counter() - began
            timing.prefill_seconds += seconds
            timing.decode_seconds -= seconds  # It runs inside `batch_continuously`.
            return Prefilled(state, indices)

        for group in groups:
            by_shape = collections.defaultdict(list)
            for index in sorted(group, key=lambda index: len(prompts[index].tokens)):
                by_shape[shapes[index]].append(index)
            for shape, indices in by_shape.items():
                batches = _in_batches(indices, batch_size)
                began = time.perf_counter()
                self._compile(shape, refills=len(batches) > 1 and shape.rows > 1)
                timing.compile_seconds += time.perf_counter() - began
                # A lone row has no other to wait for, and so no cache is held beside its own.
                for queue in [batches] if shape.rows > 1 else [[batch] for batch in batches]:
                    encoded = map(functools.partial(encode, shape), queue)
                    began = time.perf_counter()
                    for finished in batch_continuously(self.model, encoded, run_rows, read_rows, timing):
                        timing.decode_seconds += time.perf_counter() - began
                        yield finished
                        began = time.perf_counter()

    def follow(self, prompt: Encoded, index: int, until: Until, rows: int = 1) -> Iterator[Snapshot]:
        """Request `index`, each time that `until` is met. With `rows` as in `generate`, nothing new compiles."""
        state = self._start(self._shape(rows, [prompt]), [prompt], [index])
        monitors = self._monitors({index: prompt})
        is_done = False
        while not is_done:
            state = self._run(monitors, state, until)
            host = _on_host(state)
            is_done = bool(host.done[0])
            yield read_snapshot(host, 0, self._presented(host, 0, monitors.get(index)), self.model.config)

    def first_canvas_frames(self, prompt: Encoded, rows: int = 1) -> Iterator[Frame]:
        """Replays the first canvas of request 0 step by step."""
        size = self.model.config.canvas_length
        for snapshot in self.follow(prompt, 0, Until.PASS, rows):
            tokens = snapshot.so_far.tokens[:size]
            if snapshot.is_done or len(tokens) == size:
                yield Frame(tokens, [True] * len(tokens))
                return
            if snapshot.step:
                yield Frame((tokens + snapshot.argmax)[:size], ([True] * len(tokens) + snapshot.accepted)[:size])

    def _shape(self, rows: int, prompts: Sequence[Encoded]) -> _Shape:
        images = max(len(prompt.images) for prompt in prompts)
        return _Shape(
            rows + -rows % self.model.backend.shards("batch"),
            bucket(max(len(prompt.tokens) for prompt in prompts)),
            images and bucket(images, 1),
            any(prompt.fixed is not None for prompt in prompts),
        )

    def _start(self, shape: _Shape, prompts: Sequence[Encoded], indices: Sequence[int]) -> State:
        capacity = capacity_for(self.model.config, shape.prompt_tokens, self.max_new_tokens)
        _announce_compilation(self.model, jax.tree.structure(self.sampler), shape, capacity)
        requests = Requests.of(
            [prompt.tokens for prompt in prompts],
            self.max_new_tokens,
            seed=self.seed,
            indices=indices,
            rows=shape.rows,
            capacity=capacity,
            fixed=[prompt.fixed or () for prompt in prompts] if shape.infills else None,
        )
        # Placed as the programs' own results are, or the second call to `run` would compile again.
        state = init(self.model, jax.device_put(requests, self.model.backend.sharding()))
        images = encode_prompt_images(self.load_vision, prompts, shape.rows, shape.images)
        return prefill(self.model, self.params, self.sampler, state, min(shape.prompt_tokens, PREFILL_CHUNK), images)

    def _compile(self, shape: _Shape, refills: bool) -> None:
        """With no live row the loops take no turn, so this is compilation alone."""
        state = self._start(shape, [], [])
        if self.constraint:
            state = compile_monitored(self.model, self.params, self.sampler, state, self.constraint.has_masks)
        else:
            state = self._run({}, state, Until.DONE)
        if refills:
            state = refill(self.model, state, self._start(shape, [], []), np.zeros((shape.rows, 2), np.int32), 0)
        jax.block_until_ready(state)

    def _monitors(self, prompts: Mapping[int, Encoded]) -> dict[int, Monitor]:
        if self.constraint is None:
            return {}
        return {index: self.constraint.monitor(prompt.tokens) for index, prompt in prompts.items()}

    def _finished(self, monitors: dict[int, Monitor], state: State, rows: Iterable[int]) -> dict[int, Output]:
        host = _on_host(state.replace(draft=None))
        indices = host.requests.identity[:, 1]
        return {row: self._presented(host, row, monitors.pop(indices[row], None)) for row in rows if host.done[row]}

    def _presented(self, host: Any, row: int, monitor: Monitor | None) -> Output:
        output = self._output(host, row)
        return monitor.present(output, bool(host.done[row])) if monitor else output

    def _output(self, host: Any, row: int) -> Output:
        return read_output(host, row, self.tokenizer, self.sampler)

    def _run(self, monitors: Mapping[int, Monitor], state: State, until: Until) -> State:
        if not monitors:
            return run(self.model, self.params, self.sampler, state, int(until))
        identity, lengths = processes.to_host((state.requests.identity, state.length))
        busy = {row: index for row, index in enumerate(identity[:, 1]) if lengths[row] and index in monitors}
        by_slot = {row: monitors[index] for row, index in busy.items()}
        return run_monitored(self.model, self.params, self.sampler, state, until, by_slot)


@functools.cache
def _announce_compilation(model: Transformer, sampler_structure: Any, shape: _Shape, capacity: int) -> None:
    """Once for each program, which is what these arguments tell apart."""
    log.info(f"Compiling the sampler for a batch of {shape.rows}, with prompts of up to {shape.prompt_tokens} tokens.")


def _in_batches(indices: list[int], size: int) -> list[list[int]]:
    return [indices[first : first + size] for first in range(0, len(indices), size)]


def encode_prompt_images(load_vision: LoadVision, prompts: Sequence[Any], rows: int, images: int) -> SoftTokens | None:
    """Padded to `rows` × `images`. Without images, the vision encoder is not even read."""
    if not images:
        return None
    model, params = load_vision()
    placed = [prompt.images for prompt in prompts] + [()] * (rows - len(prompts))
    return encode_images_one_by_one(model, params, to_patches(placed, images, model.vision_encoder().vision))


@functools.partial(jax.jit, static_argnames="model")
def encode_images_one_by_one(model: Transformer, params: Params, patches: Patches) -> SoftTokens:
    """So that memory is that of one image, and padding costs nothing."""
    vision = model.vision_encoder().vision
    nothing = jnp.zeros((vision.max_tokens, model.config.width), model.dtype)

    def see(one: Patches) -> jax.Array:
        return jax.lax.cond(
            one.counts.any(), lambda: model.encode_images(params, one).embeddings[0, 0], lambda: nothing
        )

    embeddings = jax.lax.map(see, jax.tree.map(lambda array: array.reshape(-1, 1, 1, *array.shape[2:]), patches))
    embeddings = embeddings.reshape(*patches.counts.shape, *nothing.shape)
    return SoftTokens(embeddings, patches.counts, patches.starts, vision.both_ways)


def read_outputs(state: State, tokenizer: Tokenizer | None) -> Iterator[Output]:
    """Each row's reply so far. It raises `NonFiniteError` if the model gave NaN or infinity."""
    host = _on_host(state.replace(draft=None))
    return (read_output(host, row, tokenizer) for row in range(len(host.length)))


def read_snapshot(host: Any, row: int, so_far: Output, config: ModelConfig) -> Snapshot:
    """A row's reply, with the canvas that comes after it."""
    draft = jax.tree.map(lambda rows: rows[row], host.draft)
    is_done = bool(host.done[row])
    step = 0 if is_done else int(draft.steps)
    if not step:
        shown = slice(0)
    elif config.shifted:  # Its draft starts where the reply ends.
        shown = slice((draft.argmax >= 0).sum())
    else:
        shown = slice(host.reply_length[row] % len(draft.argmax), None)
    canvas = (array[shown].tolist() for array in (draft.argmax, draft.confidence, draft.held))
    return Snapshot(so_far, is_done, step, *canvas)


def read_output(host: Any, row: int, tokenizer: Tokenizer | None, sampler: Sampler | None = None) -> Output:
    """A row's reply so far, from `small_arrays`."""
    verifies = sampler is not None and sampler.denoises and sampler.matches_ar
    reply = slice(host.requests.prompt_length[row], host.length[row])
    prompt = host.requests.tokens[row, : reply.start]
    tokens = host.requests.tokens[row, reply].tolist()
    stopped = bool(host.stopped[row])
    said = tokenizer.parse(tokens[: len(tokens) - stopped], not stopped, prompt) if tokenizer else Reply("", "", [])
    canvases = -(-len(tokens) // host.canvas_length) if host.steps[row].any() else 0
    is_scored = (host.scores.log_prob[row, reply] != UNSCORED).all()
    return Output(
        text=said.text,
        tokens=tokens,
        steps=host.steps[row, :canvases].tolist(),
        forwards=int(host.forwards[row]),
        finish_reason="stop" if stopped else "length",
        thought=said.thought,
        tool_calls=said.tool_calls,
        verifications=int(host.forwards[row]) if verifies else 0,
        log_probs=host.scores.log_prob[row, reply].tolist() if is_scored else [],
        confidence=host.scores.confidence[row, reply].tolist() if is_scored else [],
    )


def small_arrays(state: State) -> Any:
    """A copy of `state` on the host, without the large arrays."""
    draft = state.draft and state.draft.replace(conditioning=None)
    return processes.to_host(state.replace(cache=(), carry=None, draft=draft))


def _on_host(state: State) -> Any:
    host = small_arrays(state)
    if host.failed.any():
        raise NonFiniteError(NOT_FINITE)
    return host
