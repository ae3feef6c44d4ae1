"""A stored model, whose weights are read on demand."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from diffusiongemma_jax.checkpoints.hub.origin import Origin
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.core.settings import DataSettings
from diffusiongemma_jax.model import ModelConfig, Params, VisionConfig
from diffusiongemma_jax.model.lora import merge_lora
from diffusiongemma_jax.model.quantization import Formats, rounded
from diffusiongemma_jax.model.weights import join_params
from diffusiongemma_jax.text.tokenizers import Tokenizer

EXPORT_MANIFEST = "weights.checksums.json"


@dataclass(frozen=True, kw_only=True)
class LazyModel:
    """A model whose weights are read on demand, so that they need not all be in memory."""

    config: ModelConfig
    tokenizer: Tokenizer | None
    stop_tokens: tuple[int, ...]
    sampler: SamplerSettings
    denoises: bool = True  # False for an autoregressive model that has yet to be converted
    # From a template of shapes, types and shardings for any subtree. A LoRA run adds its adapters.
    read_params: Callable[[Params], Params]
    origin: Callable[[bool], Origin | None]  # with its tensors or without; None for a model trained from scratch
    keeps_origin: Callable[[], bool] = lambda: False  # whether AR mode's weights are still exactly the `origin`'s
    own_vision: Callable[[], VisionConfig | None] = lambda: None  # a vision encoder that is not the `origin`'s
    is_lora: bool = False
    quantize: str = "none"  # as a LoRA run's base was in training

    def read_merged(self, template: Params) -> Params:
        """Exactly the tree of `template`. Each layer is merged before the next is read, so none is held twice."""
        if not self.is_lora:
            return self.read_params(template)
        layers = (self.read_params({name: layer}) for name, layer in template.items())
        # The adapters were fitted to the base as it was rounded, and partly undo that rounding.
        return join_params(*(merge_lora(rounded(layer, self.config, self.quantize)) for layer in layers))


@dataclass(frozen=True, kw_only=True)
class Source(LazyModel):
    """A stored model: a step of a run, a Hugging Face folder or a PEFT adapter."""

    id: str  # an absolute path or a hub id
    revision: str  # a run's step or the hub's commit; a folder has none
    data: DataSettings  # what a run was trained on
    fingerprint: Callable[[], str]  # of every byte of the weights, with a LoRA run's base
    sampled_fingerprint: Callable[[], str]  # as format version 1 took it
    is_run: bool = False
    prequantized: Callable[[], Formats] = dict  # the matrices that `read_params` can give as FP8 or NVFP4 codes
    # Makes a run directory of this step alone, with a LoRA run's base. Nothing of ours deletes a folder's weights.
    copy_to: Callable[[Path], None] = lambda folder: None
    base: Callable[[], "Source"] | None = None  # of a LoRA run or a PEFT adapter
    # For a template, what this adds to its base: scaled adapters, and whole weights that replace the base's.
    read_trained: Callable[[Params], Params] = lambda template: {}

    def fingerprint_in(self, format_version: int) -> str:
        """The one that a run of that version stores."""
        return self.sampled_fingerprint() if format_version == 1 else self.fingerprint()

    def identity(self) -> str:
        """A hash of all that the model's outputs depend on, besides the prompts, the sampler and the package's code."""
        text = self.tokenizer and (self.tokenizer.cache_key(), self.tokenizer.plain)
        # A full run has its own copy of the image processor's settings, which is as fixed as its weights.
        origin = self.origin(False) if self.is_lora or not self.is_run else None
        images = [path.read_bytes() for path in sorted(origin.folder.glob("*processor_config.json"))] if origin else []
        return hash_of([self.fingerprint(), self.config, self.stop_tokens, self.denoises, self.quantize, text, images])

    def vision(self) -> VisionConfig:
        """The vision encoder's config. A model without one is refused."""
        config = self.own_vision()
        if config is None:
            origin = self.origin(False)
            config = origin.vision_config() if origin else None
        if config is None:
            raise UsageError(f"{self.id} has no Gemma 4 vision encoder, so it cannot read images.")
        return config

    def prequantized_when_merged(self) -> Formats:
        """`prequantized`, for `read_merged`. A matrix with its adapter added is no longer code × scale."""
        return {} if self.is_lora else self.prequantized()


def hash_of(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
