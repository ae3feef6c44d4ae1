"""Turns the tensors of a PEFT adapter into our parameters. Each is used, or has no effect, or is refused."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from diffusiongemma_jax.checkpoints.hub.names import is_other_modality, respell
from diffusiongemma_jax.checkpoints.hub.tensors import FLOATS, Stored, read_headers
from diffusiongemma_jax.checkpoints.peft import layout
from diffusiongemma_jax.checkpoints.peft.config import CONFIG, WEIGHTS, AdapterConfig
from diffusiongemma_jax.checkpoints.peft.factors import Factors, total
from diffusiongemma_jax.checkpoints.peft.layout import Target, factor_names, module_of, targets_of
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.families import Family
from diffusiongemma_jax.model import ModelConfig
from diffusiongemma_jax.model.decoder import takes_decoder_adapter


class Updates(NamedTuple):
    """By our matrix, with the scale folded into `b`."""

    shared: dict[layout.Path, Factors]  # the encoder's, which act in both passes
    decoder: dict[layout.Path, Factors]  # the decoder's less the encoder's, which act on the canvas as well


def read_updates(folder: Path, config: AdapterConfig, family: Family, model: ModelConfig) -> Updates:
    if not (folder / WEIGHTS).is_file():
        raise UsageError(f"it has no {WEIGHTS}. Pickled weights (.bin) are never read.")
    unread = read_headers([folder / WEIGHTS])
    if not unread:
        raise UsageError(f"{WEIGHTS} holds no tensors. Save it again.")
    targets = targets_of(family, model)
    by_name = {name: target for target in targets for name in _spellings(target, family)}

    def is_adapted(name: str) -> bool:
        is_linear = len(by_name[name].shape) == 2
        return config.targets_parameter(name) or (is_linear and config.targets_module(module_of(name)))

    found: dict[str, Factors] = {}
    for name, pair in factor_names(by_name, is_adapted).items():
        target = by_name[name]
        in_memory = name if name in target.names else target.names[0]
        if all(factor in unread for factor in pair) and in_memory not in found:
            key = name if config.targets_parameter(name) else module_of(name)
            found[in_memory] = _read(target, [unread.pop(factor) for factor in pair], config, key)
    _refuse_the_rest(unread)

    updates = Updates({}, {})
    for target in targets:
        encoder = found.get(target.names[0])
        decoder = found.get(target.names[-1])
        difference = None
        if decoder is not encoder:
            difference = total([*([decoder] if decoder else []), *([encoder.negated()] if encoder else [])])
        for path, outputs in target.pieces.items():
            if encoder:
                updates.shared[path] = Factors(encoder.a, encoder.b[..., outputs])
            if difference and (model.shifted or not takes_decoder_adapter(path)):
                raise UsageError(
                    f"the encoder and the decoder have different adapters on {target.stored_name}. "
                    "That is supported only on the attention and the dense MLP of a model that is not shifted."
                )
            if difference:
                updates.decoder[path] = Factors(difference.a, difference.b[..., outputs])
    return updates


def _spellings(target: Target, family: Family) -> tuple[str, ...]:
    """An older `transformers`, or a model without its head, has other prefixes."""
    if len(target.names) > 1:
        return target.names
    return (*target.names, target.stored_name, respell(target.stored_name, family))


def _read(target: Target, pair: list[Stored], config: AdapterConfig, key: str) -> Factors:
    """`key` is what the config's patterns are matched against."""
    for tensor, shape in zip(pair, target.factor_shapes(config.rank(key)), strict=True):
        if tensor.shape != shape or 0 in shape:
            raise UsageError(f"{tensor.name} has the shape {tensor.shape}, and its base and {CONFIG} imply {shape}.")
    lora_a, lora_b = map(read_floats, pair)
    return target.from_peft(lora_a, lora_b * np.float32(config.scale(key)))


def read_floats(tensor: Stored) -> np.ndarray:
    if tensor.dtype not in FLOATS:
        raise UsageError(f"{tensor.name} is {tensor.dtype}, and not a float of 16 bits or more.")
    values = tensor.read().astype(np.float32)
    if not np.isfinite(values).all():
        raise UsageError(f"{tensor.name} holds NaN or infinity.")
    return values


def _refuse_the_rest(unread: dict[str, Stored]) -> None:
    """Targets such as `q_proj` also match the vision encoder's, whose `lora_B` stays zero in training on text."""
    for name in sorted(unread):
        module, _, factor = name.removeprefix("base_model.model.").rpartition(".lora_")
        lora_b = unread.get(name.replace(".lora_A.", ".lora_B."))
        if not (is_other_modality(module) and factor in ("A.weight", "B.weight") and lora_b):
            raise UsageError(
                f"the tensor {name} has no place here. Only pairs of LoRA factors are read, for the matrices in the "
                f"base's layers that {CONFIG} targets."
            )
        if lora_b.read().any():
            raise UsageError(f"{lora_b.name} is not zero, and adapters for images or sound are not supported.")
