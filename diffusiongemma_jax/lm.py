"""`load`, `generate` and `classify`: a thin convenience over the pure functions in `model` and `sampling`."""

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from diffusiongemma_jax.checkpoints.sources import open_source
from diffusiongemma_jax.checkpoints.stored import Source
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.core.schema import check, parse
from diffusiongemma_jax.core.settings import MeshSettings
from diffusiongemma_jax.diffusion.corruptions import build_corruption
from diffusiongemma_jax.kernels.dot import dot
from diffusiongemma_jax.model import Backend, Block, ModelConfig, SoftTokens, Transformer, VisionConfig, abstract_params
from diffusiongemma_jax.model.decoding import DecodingWeights
from diffusiongemma_jax.model.quantization import abstract_quantized, read_quantized
from diffusiongemma_jax.model.transformer import Params
from diffusiongemma_jax.model.vision import VISION
from diffusiongemma_jax.parallel.runtime import cache_compilations, resolve_dtype, start_jax
from diffusiongemma_jax.sampling import Belief, Until
from diffusiongemma_jax.sampling.classification import Classifier
from diffusiongemma_jax.sampling.generation import Generator, LoadVision, bucket, encode_prompt_images
from diffusiongemma_jax.sampling.model_info import (
    ModelInfo,
    PromptLike,
    TokenIds,
    encode_classification,
    encode_requests,
    tokenizer_for,
)
from diffusiongemma_jax.sampling.outputs import Chunk, Output, Timing
from diffusiongemma_jax.sampling.streaming import chunks
from diffusiongemma_jax.text.messages import Messages
from diffusiongemma_jax.text.prompts import (
    Encoded,
    checked_ids,
    encode_prompt,
    is_conversation,
)
from diffusiongemma_jax.text.tokenizers import Tokenizer


def load(
    src: str | os.PathLike[str],
    dtype: str = "auto",
    *,
    mesh: Mapping[str, int] | None = None,
    averaged: bool = True,
    base: str | os.PathLike[str] | None = None,
    quantize: str | None = None,
) -> "LanguageModel":
    """Opens a run directory (`DIR`, `DIR@STEP`, `DIR@best`), or a Hugging Face model or PEFT adapter.

    `dtype` is `float32`, `bfloat16`, or `auto` for the faster here. `mesh` gives the sizes of the `data`, `fsdp`,
    `tensor` and `expert` axes, each 1 by default. A run that kept averaged weights gives those, unless told not to.
    `base` says where the base of a LoRA run or adapter is now. `quantize` is `int8`, `int4` or `none`; by default
    it is `none`, or what a LoRA run trained with. An FP8 or NVFP4 checkpoint is held as it is stored.
    """
    start_jax()
    return from_source(open_source(src, averaged, base), dtype, mesh, quantize)


def placed_model(config: ModelConfig, dtype: str, mesh: Mapping[str, int] | None) -> Transformer:
    cache_compilations()
    usual = {"data": 1 if jax.process_count() == 1 else -1}  # No process may be left without a shard.
    backend = Backend.create(parse(MeshSettings, {**usual, **(mesh or {})}, "mesh."))
    return Transformer(config, backend, resolve_dtype(dtype, backend.platform))


def from_source(
    source: Source, dtype: str, mesh: Mapping[str, int] | None, quantize: str | None = None
) -> "LanguageModel":
    model = placed_model(source.config, dtype, mesh)
    scheme = source.quantize if quantize is None else quantize
    params = read_quantized(source.read_params, model, abstract_quantized(model, scheme, source.prequantized()))

    @functools.cache
    def read_vision() -> tuple[Transformer, Params]:
        seeing = model.clone(vision=source.vision())
        return seeing, source.read_params({VISION: abstract_params(seeing, model.dtype)[VISION]})

    return LanguageModel(model, params, source.tokenizer, source.stop_tokens, source.sampler, source, read_vision)


@dataclass(frozen=True, eq=False)
class LanguageModel:
    """A model with its weights, its tokenizer and its sampler's defaults. `load` makes one, and so can you."""

    model: Transformer
    params: Params = field(repr=False)
    tokenizer: Tokenizer | None = None
    stop_tokens: tuple[int, ...] = ()
    sampler_defaults: SamplerSettings = field(default_factory=SamplerSettings)
    source: Source | None = field(default=None, repr=False)  # the checkpoint that it was loaded from
    _read_vision: LoadVision | None = field(default=None, repr=False)  # called at the first image
    _decoding: DecodingWeights = field(default_factory=DecodingWeights, repr=False)

    @property
    def config(self) -> ModelConfig:
        """The model's shape."""
        return self.model.config

    def generate(
        self, prompts: Sequence[PromptLike], *, seed: int = 0, batch_size: int = 8, **options: Any
    ) -> list[Output]:
        """One reply for each prompt: a string, a list of messages, or token ids, which are used as given.

        `options` are the sampler's settings, such as `mode`, `max_steps` and `max_new_tokens`; their defaults come
        from the checkpoint. `accept` and `stop` take a rule's name or an object, and `sampler` a whole `Sampler`. A
        reply's random draws depend only on `seed` and its index in `prompts`.

        For infilling, `fixed` has the start of each reply: text in which each `gap` (by default `_`) is one token to
        fill in, or a list of ids with None for such a token.

        `json_schema` (a dict) or `regex` constrains each answer, so one that stops by itself is valid. Or
        `stop_strings` lists texts before which an answer ends.

        `tools` is a list of functions' JSON schemas, as in OpenAI's API. A reply's calls are then in `tool_calls`.
        """
        return self.generate_timed(prompts, seed=seed, batch_size=batch_size, **options)[0]

    def generate_timed(
        self, prompts: Sequence[PromptLike], *, seed: int = 0, batch_size: int = 8, **options: Any
    ) -> tuple[list[Output], Timing]:
        """`generate`, with the seconds that went on compilation, on prefill and on decoding."""
        generator, encoded = prepare(self, prompts, seed, options)
        return generator.generate(encoded, check("batch_size", batch_size, int, at_least=1))

    def stream(self, prompt: PromptLike, *, seed: int = 0, fixed: Any = None, **options: Any) -> Iterator[Chunk]:
        """The reply that `generate` gives to `[prompt]`, a canvas at a time. In AR mode, a token at a time."""
        generator, (encoded,) = prepare(self, [prompt], seed, {**options, "fixed": None if fixed is None else [fixed]})
        return chunks(generator.follow(encoded, 0, Until.TOKENS))

    def classify(
        self,
        prompts: Sequence[PromptLike],
        labels: Sequence[str] | Sequence[TokenIds],
        *,
        template: str = "{}",
        mode: str | None = None,
        seed: int = 0,
        batch_size: int = 8,
    ) -> Float[np.ndarray, "prompts labels"]:
        """The probability that each prompt's reply is each label, among these labels. Each row sums to 1.

        A reply is `template`, with a label of one or more tokens in place of `{}`. In `diffusion` mode the
        probabilities come from one denoising step. `ar` mode gives the labels' exact likelihoods, at the cost of
        reading them all, and is the default of a checkpoint that generates in AR mode.
        """
        encoded, replies, layout = encode_classification(self._info, prompts, labels, template, mode)
        seed = check("seed", seed, int, at_least=0)
        batch_size = check("batch_size", batch_size, int, at_least=1)
        corruption = build_corruption(self.sampler_defaults)
        classifier = Classifier(self.model, self.params, corruption, self._load_vision, seed, batch_size)
        return classifier.probabilities(encoded, replies, layout)

    def encoder_logits(self, tokens: TokenIds | Messages) -> Float[Array, "length vocab"]:
        """Row i scores the token after `tokens[i]`. Messages, which may hold images, stand for their prompt's ids."""
        ids, images = self._context(tokens, "tokens", may_be_empty=False)
        self._check_fits("tokens", len(ids))
        return _encoder_logits(self.model, self.params, _bucketed(ids), images)[: len(ids)]

    def decoder_logits(
        self,
        context: TokenIds | Messages,
        canvas: TokenIds,
        previous_logits: Float[Array, "canvas vocab"] | None = None,
    ) -> Float[Array, "canvas vocab"]:
        """Row i scores the clean token at `canvas[i]`. `previous_logits` self-conditions the pass, at τ = 1.

        In a shifted model row 0 is the encoder's, and row i reads only `canvas[:i]`. Its mask's id is `vocab_size`.
        """
        conditioning = None
        if previous_logits is not None:
            expected = (len(canvas), self.config.vocab_size)
            if np.shape(previous_logits) != expected:
                raise UsageError(f"previous_logits must have the shape {expected}, not {np.shape(previous_logits)}.")
            probabilities = jax.nn.softmax(jnp.asarray(previous_logits, jnp.float32)).astype(self.model.dtype)
            embedding = dot("tv,vd->td", probabilities, self.params["embedding"], jnp.float32)
            conditioning = embedding * self.config.width**0.5
        return self.model.logits(self.params, self._decode(context, canvas, conditioning)[0])

    def belief(
        self,
        context: TokenIds | Messages,
        canvas: TokenIds,
        previous: Belief | None = None,
        temperature: float = 0.8,
        *,
        seed: int = 0,
    ) -> Belief:
        """One step of the sampler's own streamed path. Pass the result as the next step's `previous`."""
        temperature = check("temperature", temperature, float, above=0)
        if previous is not None and previous.embedding.shape != (len(canvas), self.config.width):
            raise UsageError(f"previous is not this model's belief about a canvas of {len(canvas)} tokens.")
        hidden = self._decode(context, canvas, None if previous is None else previous.embedding)
        seed = check("seed", seed, int, at_least=0)
        return _belief(self.model, self.params, hidden, np.array(canvas, np.int32), temperature, seed)

    @property
    def _info(self) -> ModelInfo:
        return ModelInfo(
            self.config, self.tokenizer, self.stop_tokens, self.sampler_defaults, self._vision, self.source
        )

    def _load_vision(self) -> tuple[Transformer, Params]:
        if self.model.vision:
            return self.model, {VISION: self.params[VISION]}
        if self._read_vision is None:
            raise UsageError("This model has no vision encoder, so it cannot read images.")
        return self._read_vision()

    def _vision(self) -> VisionConfig:
        return self._load_vision()[0].vision_encoder().vision

    def _context(self, given: Any, name: str, may_be_empty: bool) -> tuple[list[int], SoftTokens | None]:
        if not is_conversation(given):
            return checked_ids(given, name, self.config.vocab_size, may_be_empty), None
        tokenizer = tokenizer_for(self.tokenizer, self.sampler_defaults)
        encoded = encode_prompt(given, name, tokenizer, self.config, self._vision)
        return encoded.tokens, encode_prompt_images(self._load_vision, [encoded], 1, len(encoded.images))

    def _decode(self, context: Any, canvas: TokenIds, conditioning: Array | None) -> Float[Array, "1 canvas width"]:
        shifted = self.config.shifted
        before, images = self._context(context, "context", may_be_empty=not shifted)
        noisy = checked_ids(canvas, "canvas", self.config.vocab_size + shifted)
        self._check_fits("context and canvas", len(before) + len(noisy))
        if shifted and conditioning is not None:
            raise UsageError("A shifted model has no self-conditioning. Leave out previous and previous_logits.")
        conditioning = jnp.zeros((len(noisy), self.config.width)) if conditioning is None else conditioning
        inputs = _bucketed(before), len(before), np.array(noisy), conditioning, images
        return _decoder_hidden(self.model, self.params, *inputs)

    def _check_fits(self, name: str, length: int) -> None:
        if length > self.config.max_context:
            raise UsageError(f"{name} are too long: {length} tokens, for a context of {self.config.max_context}.")


def prepare(
    lm: LanguageModel, prompts: Sequence[PromptLike], seed: int, options: Mapping[str, Any]
) -> tuple[Generator, list[Encoded]]:
    if "batch_size" in options:
        raise UsageError("batch_size does not apply to a stream, which has one prompt. Leave it out.")
    settings, sampler, encoded = encode_requests(lm._info, prompts, options)
    seed = check("seed", seed, int, at_least=0)
    params = lm._decoding.of(lm.model, lm.params)
    tokenizer = lm.tokenizer and lm.tokenizer.with_tools(options.get("tools"))
    generator = Generator(lm.model, params, sampler, settings.max_new_tokens, seed, tokenizer, lm._load_vision)
    return replace(generator, constraint=lm._info.constraint(options)), encoded


def _bucketed(ids: list[int]) -> np.ndarray:
    return np.pad(np.array(ids, np.int32), (0, bucket(len(ids)) - len(ids)))


@functools.partial(jax.jit, static_argnames="model")
def _encoder_logits(model: Transformer, params: Params, tokens: Array, images: SoftTokens | None) -> Array:
    return model.logits(params, model.forward(params, Block.encoder(tokens[None], 0, images)).hidden[0])


@functools.partial(jax.jit, static_argnames="model")
def _decoder_hidden(
    model: Transformer, params: Params, context: Array, length: Array, canvas: Array, conditioning: Array, images: Any
) -> Array:
    encoded = model.forward(params, Block.encoder(context[None], 0, images))
    if not model.config.shifted:
        return model.forward(params, Block.decoder(canvas[None], length, conditioning[None]), encoded.kv).hidden
    # The state that predicts each token of the canvas is that of the position before it.
    positions = length + jnp.arange(len(canvas))[None]
    block = Block.with_canvases(canvas[None], positions, jnp.full_like(positions, length), positions >= length)
    decoded = model.forward(params, block, encoded.kv)
    return jnp.concatenate([encoded.hidden[:, length - 1, None], decoded.hidden[:, :-1]], 1)


@functools.partial(jax.jit, static_argnames="model")
def _belief(
    model: Transformer, params: Params, hidden: Array, canvas: Array, temperature: Array, seed: Array
) -> Belief:
    belief = model.belief(params, hidden, temperature[None], jax.random.key(seed)[None], canvas=canvas[None])
    return jax.tree.map(lambda rows: rows[0], belief)
