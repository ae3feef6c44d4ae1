"""A Hugging Face folder: what it says of its model, and where its tensors are. docs/formats.md has the layout."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from diffusiongemma_jax.checkpoints.hub import generation, tensors
from diffusiongemma_jax.checkpoints.hub.config import family_of, model_config, resolve
from diffusiongemma_jax.checkpoints.hub.experts import stack_experts
from diffusiongemma_jax.checkpoints.hub.names import TensorNames
from diffusiongemma_jax.checkpoints.hub.quantization_config import MODELOPT_FILE, declared_schemes
from diffusiongemma_jax.checkpoints.hub.quantized import join_quantized
from diffusiongemma_jax.core import registry
from diffusiongemma_jax.core.errors import UsageError, brief
from diffusiongemma_jax.core.files import file_digest, read_json_object, read_optional
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.core.schema import bounded, parse
from diffusiongemma_jax.model import ModelConfig, Params, Transformer, abstract_params, join_params
from diffusiongemma_jax.model.quantization import Formats
from diffusiongemma_jax.text.byte_tokenizer import ByteTokenizer
from diffusiongemma_jax.text.hub_tokenizer import HubTokenizer
from diffusiongemma_jax.text.tokenizers import Tokenizer

# In a folder of their own, because some servers load every safetensors file beside config.json.
EXTRA_CONFIG = "diffusion/config.json"
EXTRA_WEIGHTS = "diffusion/weights.safetensors"
FORMAT = "diffusiongemma-jax-export"
# Version 2 added shifted models, and 3 decoder adapters in any other. Older releases read what needs neither.
PLAIN_VERSION = 1
SHIFTED_VERSION = 2
SEPARATE_VERSION = 3
_VERSIONS = (PLAIN_VERSION, SHIFTED_VERSION, SEPARATE_VERSION)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Extras:
    """What an export holds that the files of `transformers` cannot say."""

    canvas_length: int = bounded(1, at_least=1)
    sampler: dict[str, Any] = field(default_factory=dict)  # on top of generation_config.json
    plain_text: bool = False
    byte_tokenizer: bool = False
    shifted: bool = False
    decoder_rank: int = bounded(0, at_least=0)

    def to_json(self) -> dict[str, Any]:
        """In the oldest version of the format that can hold it."""
        saved = dataclasses.asdict(self)
        if self.shifted:
            version = SHIFTED_VERSION
        elif self.decoder_rank:
            version = SEPARATE_VERSION
        else:
            version = PLAIN_VERSION
            del saved["shifted"], saved["decoder_rank"]
        return saved | {"format": FORMAT, "format_version": version}


class Folder:
    """Reads the small files at once. `with_weights` is called, and may download, only when tensors are needed.

    Without `weights`, the caller will read none, and nothing is downloaded to see whether the head is really tied.
    `strict` is as in `model_config`, and never applies to an export, whose config was accepted when it was made.
    """

    def __init__(self, path: Path, with_weights: Callable[[], Path], weights: bool, strict: bool) -> None:
        self.path = path
        self._with_weights = functools.cache(with_weights)
        self._json = read_json_object(path / "config.json")
        generation_json = read_optional(path / "generation_config.json")
        extra_json = read_optional(path / EXTRA_CONFIG)
        modelopt_json = read_optional(path / MODELOPT_FILE)
        try:
            self._family = family_of(self._json)
            self._schemes = declared_schemes(self._json, modelopt_json)
            self.config: ModelConfig = model_config(self._json, strict and not extra_json)
            self.sampler = generation.sampler_settings(generation_json)
            self._declared_stops = generation.stop_tokens(self._json, generation_json)
            self.denoises = bool(extra_json) or self._family.denoises
            self._extras = _extras(extra_json)
            has_decoder_weights = self._extras.shifted or self._extras.decoder_rank > 0
            self._has_extra_weights = has_decoder_weights or (bool(extra_json) and not self._family.denoises)
            if self._has_extra_weights:
                own = {key: getattr(self._extras, key) for key in ("canvas_length", "shifted", "decoder_rank")}
                self.config = dataclasses.replace(self.config, **own)
            changes = self._extras.sampler if self.denoises else {"mode": "ar"}
            self.sampler = parse(SamplerSettings, dataclasses.asdict(self.sampler) | changes, "sampler.")
        except UsageError as error:
            raise UsageError(f"Cannot load {path}: {error}") from error
        except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
            cause = f"{type(error).__name__}: {brief(error)}"
            raise UsageError(f"The config in {path} is malformed, or its family misreads it ({cause}).") from error
        if self.config.tie_embeddings and self._has_its_own_head(may_download=weights):
            log.warning(f"{path} stores a head that differs from the embedding, so it is not tied as its config says.")
            self.config = dataclasses.replace(self.config, tie_embeddings=False)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        if self._extras.byte_tokenizer:
            return ByteTokenizer(self._extras.plain_text)
        if has_tokenizer(self.path):
            return HubTokenizer(self.path, self._declared_stops, self._extras.plain_text)
        return None

    @functools.cached_property
    def stop_tokens(self) -> tuple[int, ...]:
        return every_stop_token(self.tokenizer, self._declared_stops, self.config.vocab_size)

    def weight_files(self) -> list[Path]:
        folder = self._with_weights()
        return [*tensors.weight_files(folder), *([folder / EXTRA_WEIGHTS] if self._has_extra_weights else [])]

    def fingerprint(self) -> list[Any]:
        """What decides the weights: the files, and the table of a user's family, which may be edited."""
        digests = [file_digest(path) for path in sorted(self.weight_files())]
        if registry.source_fingerprint("family", self._json["model_type"]) is None:
            return digests
        return [*digests, sorted(self._names.locate(self._shapes).items())]

    @functools.cached_property
    def stored(self) -> dict[str, tensors.Tensor]:
        """Every tensor, with the name and shape that it has in a 16-bit checkpoint, checked against the config."""
        stored = dict(self._as_stored)
        for name in self._as_stored:
            if name != self._names.head or self.config.tie_embeddings:
                stored.setdefault(self._names.tied_to(name), stored[name])  # A tied weight may have any of its names.
        options = resolve(self._json)
        used = {name: tensor for name, tensor in stored.items() if not self._family.is_unused(name, options)}
        tensors.check_match(self.path, used, self._names, self._shapes, self.denoises)
        return stored

    @functools.cached_property
    def _names(self) -> TensorNames:
        return TensorNames(self._family, self._as_stored)

    @functools.cached_property
    def _shapes(self) -> Params:
        return abstract_params(Transformer(self.config))

    @functools.cached_property
    def _as_stored(self) -> dict[str, tensors.Tensor]:
        headers = tensors.read_headers(self.weight_files())
        try:
            return stack_experts(join_quantized(headers, self._schemes))
        except UsageError as error:
            raise UsageError(f"Cannot load {self.path}: {error}") from error

    def _has_its_own_head(self, may_download: bool) -> bool:
        """`transformers` does not tie a stored head that differs from the embedding, whatever the config says."""
        if not (self.path / tensors.SINGLE_FILE).exists():
            head_name = ".".join(TensorNames(self._family).head.split(".")[-2:])  # without a prefix, which may vary
            listed = read_optional(self.path / tensors.INDEX).get("weight_map")
            if isinstance(listed, dict) and not any(name.endswith(head_name) for name in listed):
                return False
        if not may_download and not any(self.path.glob("*.safetensors")):
            return False
        folder = self._with_weights()
        if not any(folder.glob("*.safetensors")):  # `stored` refuses that, if weights are ever wanted.
            return False
        head = self._as_stored.get(self._names.head)
        embedding = self._as_stored.get(self._names.embedding)
        return head is not None and embedding is not None and not tensors.are_equal(head, embedding)

    def prequantized(self) -> Formats:
        """The language model's matrices that are stored quantised."""
        formats = {}
        for path, location in self._names.locate(self._shapes).items() if self._schemes else ():
            tensor = self.stored.get(location.name)
            if isinstance(tensor, tensors.QuantizedTensor):
                formats[tuple(path.split("/"))] = tensor.format
        return formats

    def read_params(self, template: Params) -> Params:
        # Where a weight starts in a fused tensor depends on others, which `template` may lack.
        locations = self._names.locate(join_params(self._shapes, template))
        return tensors.read_params(self.stored, locations, template)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / file).exists() for file in ("tokenizer.json", "tokenizer.model", "vocab.json"))


def every_stop_token(tokenizer: Tokenizer | None, declared: tuple[int, ...], vocab_size: int) -> tuple[int, ...]:
    """Those that a config has `declared`, and any others with which the tokenizer or its template ends a reply."""
    if not isinstance(tokenizer, HubTokenizer):
        return declared
    try:
        stops = tokenizer.every_stop_token()
    except UsageError:  # Whatever needs this tokenizer says so. Logits of token ids do not.
        return declared
    return tuple(token for token in stops if token in declared or token < vocab_size)


def _extras(saved: dict[str, Any]) -> Extras:
    if saved and (saved.get("format") != FORMAT or saved.get("format_version") not in _VERSIONS):
        raise UsageError(f"{EXTRA_CONFIG} is not version 1, 2 or 3 of {FORMAT}. Upgrade diffusiongemma-jax.")
    return parse(Extras, {key: value for key, value in saved.items() if key not in ("format", "format_version")})
