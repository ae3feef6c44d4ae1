"""Stacks experts that are stored one by one, as quantisers leave them, into the tensors that `transformers` has."""

import collections
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from diffusiongemma_jax.checkpoints.hub.tensors import Index, QuantizedTensor, Tensor, spans_of
from diffusiongemma_jax.core.errors import UsageError

# Some Gemma 4 checkpoints have vLLM's own `moe.` in their names.
_ONE_EXPERT = re.compile(
    r"(?P<layer>.+?)\.(moe\.)?experts\.(?P<expert>\d+)\.(?P<part>gate|up|gate_up|down)_proj\.weight"
)


def stack_experts(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`tensors`, with each layer's experts as `experts.gate_up_proj` and `experts.down_proj`."""
    stacked: dict[str, Tensor] = {}
    layers: dict[str, dict[tuple[int, str], Tensor]] = collections.defaultdict(dict)
    for name, tensor in tensors.items():
        match = _ONE_EXPERT.fullmatch(name)
        if match:
            layers[match["layer"]][int(match["expert"]), match["part"]] = tensor
        else:
            stacked[name] = tensor
    for layer, found in layers.items():
        is_fused = (0, "gate_up") in found
        count = 1 + max(expert for expert, _ in found)
        for whole, parts in {"gate_up": ["gate_up"] if is_fused else ["gate", "up"], "down": ["down"]}.items():
            name = f"{layer}.experts.{whole}_proj"
            if name in stacked:
                raise UsageError(f"{name} is stored both whole and expert by expert.")
            experts = [[_pop(found, layer, expert, part) for part in parts] for expert in range(count)]
            stacked[name] = _stack(name, experts)
        if found:
            raise UsageError(f"Some of {layer}.experts have a gate_up_proj, and some a gate_proj or an up_proj.")
    _check_one_type_a_layer(stacked)
    return stacked


@dataclass(frozen=True)
class _Stack:
    """[experts, outputs, inputs]. Each expert's parts, such as gate and up, follow each other along the outputs."""

    experts: Sequence[Sequence[Tensor]]

    @property
    def shape(self) -> tuple[int, ...]:
        outputs, inputs = self.experts[0][0].shape
        return (len(self.experts), len(self.experts[0]) * outputs, inputs)

    @property
    def dtype(self) -> str:
        return self.experts[0][0].dtype

    def read(self, index: Index = ()) -> np.ndarray:
        experts, outputs, inputs = spans_of(index, self.shape)
        size = self.experts[0][0].shape[0]
        numbers = range(outputs.start // size, (outputs.stop - 1) // size + 1)
        rows = {
            number: slice(max(outputs.start - number * size, 0), outputs.stop - number * size) for number in numbers
        }
        pieces = [parts[number].read((rows[number], inputs)) for parts in self.experts[experts] for number in numbers]
        return np.concatenate(pieces).reshape(-1, outputs.stop - outputs.start, inputs.stop - inputs.start)


def _pop(found: dict[tuple[int, str], Tensor], layer: str, expert: int, part: str) -> Tensor:
    if (expert, part) not in found:
        raise UsageError(f"{layer}.experts.{expert}.{part}_proj is missing. Fetch the checkpoint again.")
    return found.pop((expert, part))


def _stack(name: str, experts: list[list[Tensor]]) -> Tensor:
    forms = {_form(part) for parts in experts for part in parts}
    if len(forms) > 1 or len(experts[0][0].shape) != 2:
        raise UsageError(f"The experts of {name} must be matrices stored alike, not {' and '.join(sorted(forms)[:2])}.")
    if not isinstance(experts[0][0], QuantizedTensor):
        return _Stack(experts)
    quantized = [[part for part in parts if isinstance(part, QuantizedTensor)] for parts in experts]
    return QuantizedTensor(
        codes=_Stack([[part.codes for part in parts] for parts in quantized]),
        scales=_Stack([[part.scales for part in parts] for parts in quantized]),
    )


def _form(tensor: Tensor) -> str:
    if isinstance(tensor, QuantizedTensor):
        return f"{tensor.codes.dtype} {tensor.shape} with scales {tensor.scales.shape}"
    return f"{tensor.dtype} {tensor.shape}"


def _check_one_type_a_layer(tensors: Mapping[str, Tensor]) -> None:
    """As in vLLM, one kernel runs all three projections."""

    def codes(tensor: Tensor) -> str:
        return tensor.format.codes if isinstance(tensor, QuantizedTensor) else "unquantised"

    for name, gate_up in tensors.items():
        if name.endswith(".experts.gate_up_proj"):
            down = tensors.get(name.replace("gate_up_proj", "down_proj"), gate_up)
            if codes(gate_up) != codes(down):
                raise UsageError(f"{name} is {codes(gate_up)} and its down_proj is {codes(down)}. They must be alike.")
