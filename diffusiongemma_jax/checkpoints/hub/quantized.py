"""Joins the codes and scales in an FP8 or NVFP4 checkpoint into matrices, under their 16-bit names.

| Writer             | Codes           | Scales             | NVFP4's global scale          |
| ------------------ | --------------- | ------------------ | ----------------------------- |
| compressed-tensors | weight[_packed] | weight_scale       | weight_global_scale, divides  |
| ModelOpt           | weight          | weight_scale       | weight_scale_2, multiplies    |
| quant_method: fp8  | weight          | weight_scale[_inv] |                               |

Despite its name, `weight_scale_inv` multiplies.
"""

import collections
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from diffusiongemma_jax.checkpoints.hub.quantization_config import FP8_PER_TENSOR, Scheme
from diffusiongemma_jax.checkpoints.hub.tensors import FLOATS, Index, QuantizedTensor, Stored, Tensor, spans_of
from diffusiongemma_jax.core.errors import UsageError

_ROLES = "_packed|_scale|_scale_inv|_scale_2|_global_scale|_zero_point|_g_idx"
_WEIGHT = re.compile(rf"(?P<module>.+)\.weight(?P<role>{_ROLES})?")
# Fused experts are parameters and not modules, and writers differ in how they name what goes with one.
_FUSED_EXPERTS = re.compile(rf"(?P<module>.+\.experts\.(gate_up|down)_proj)([._]weight)?(?P<role>{_ROLES})?")
# We quantise neither activations nor the KV cache.
_NOT_FOR_WEIGHTS = re.compile(
    r".+[._](input|output|activation)_(global_scale|scale|zero_point)|.+\.(q|k|v|kv|prob)_(scale|zero_point)"
    r"|.+\.[kv]_proj\.[kv]_bias"
)
_CODES = {"F8_E4M3": "FP8", "U8": "NVFP4"}
_SCALE_TYPES = (*FLOATS, "F8_E4M3", "F8_E8M0")


def join_quantized(headers: Mapping[str, Stored], schemes: Collection[Scheme] | None) -> dict[str, Tensor]:
    """`headers`, with one tensor for each matrix. `schemes` are those that the config declares."""
    tensors: dict[str, Tensor] = {}
    matrices: dict[str, dict[str, Stored]] = collections.defaultdict(dict)
    for name, tensor in headers.items():
        if name.endswith("pre_quant_scale"):
            raise UsageError(f"{name} is a smoothing scale, as in AWQ or SmoothQuant, which are not supported.")
        if schemes is not None and _NOT_FOR_WEIGHTS.fullmatch(name):
            continue
        fused = _FUSED_EXPERTS.fullmatch(name)
        match = fused or _WEIGHT.fullmatch(name)
        if not match:
            tensors[name] = tensor
            continue
        parts = matrices[match["module"] + ("" if fused else ".weight")]
        role = "weight" + (match["role"] or "")
        if role in parts:
            raise UsageError(f"{name} and {parts[role].name} are two spellings of one tensor.")
        parts[role] = tensor
    for name, parts in matrices.items():
        is_plain = parts.keys() == {"weight"} and parts["weight"].dtype not in _CODES
        tensors[name] = parts["weight"] if is_plain else _matrix(name, parts, schemes)
    return tensors


@dataclass(frozen=True)
class _Fp4Codes:
    """E2M1 codes, stored two to a byte along the inputs. The low nibble comes first."""

    packed: Stored
    dtype: str = "E2M1"

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.packed.shape[:-1], 2 * self.packed.shape[-1])

    def read(self, index: Index = ()) -> np.ndarray:
        *rows, inputs = spans_of(index, self.shape)
        packed = self.packed.read(tuple(rows)).astype("<u2")
        nibbles = (packed | packed << 4) & 0x0F0F  # Each now has a byte of its own, as NumPy holds FP4.
        return nibbles.view(jnp.float4_e2m1fn)[..., inputs]


@dataclass(frozen=True)
class _Blocks:
    """A stored scale for each block of `outputs` × `inputs`. The last blocks may be short."""

    tensor: Stored
    outputs: int
    inputs: int

    def at(self, matrix: tuple[int, ...], experts: Index, outputs: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """The scales of those outputs and inputs, in a matrix of the shape `matrix`."""
        grid = (math.ceil(matrix[-2] / self.outputs), math.ceil(matrix[-1] / self.inputs))
        scales = self.tensor.read().reshape(-1, *grid)
        scales = np.broadcast_to(scales, (*matrix[:-2], *grid))[experts] if experts else scales[0]
        return scales.astype(np.float32).take(outputs // self.outputs, -2).take(inputs // self.inputs, -1)


@dataclass(frozen=True)
class _Scales:
    """A float32 scale for each output and each group of inputs, with any global scale folded in."""

    matrix: tuple[int, ...]
    blocks: _Blocks
    global_scale: _Blocks | None = None
    divides: bool = False
    dtype: str = "F32"

    @property
    def group(self) -> int:
        """Groups are equal, so 704 inputs in blocks of 128 become groups of 64."""
        inputs = self.matrix[-1]
        return inputs if self.blocks.inputs >= inputs else math.gcd(inputs, self.blocks.inputs)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.matrix[:-1], self.matrix[-1] // self.group)

    def read(self, index: Index = ()) -> np.ndarray:
        *experts, rows, groups = spans_of(index, self.shape)
        outputs = np.arange(rows.start, rows.stop)
        inputs = np.arange(groups.start, groups.stop) * self.group
        scales = self.blocks.at(self.matrix, tuple(experts), outputs, inputs)
        if self.global_scale:
            factor = self.global_scale.at(self.matrix, tuple(experts), outputs, inputs[:1])
            with np.errstate(all="ignore"):
                scales = scales / factor if self.divides else scales * factor
        if not np.isfinite(scales).all():
            tensor = self.blocks.tensor
            raise UsageError(f"{tensor.name} in {tensor.file} gives a scale that is NaN or infinite. Fetch it again.")
        return scales


def _matrix(name: str, parts: dict[str, Stored], schemes: Collection[Scheme] | None) -> QuantizedTensor:
    """Every one of `parts` must be used: one left over could change what the codes mean."""
    if schemes is None:
        raise UsageError(f"{name} is quantised, but there is no quantization_config and no hf_quant_config.json.")
    stored = _take(name, parts, "weight", "weight_packed")
    kind = _CODES.get(stored.dtype)
    if kind is None or len(stored.shape) not in (2, 3):
        raise UsageError(f"{stored.name} has scales, but is {stored.dtype} {stored.shape}, not an FP8 or NVFP4 matrix.")
    schemes = [scheme for scheme in schemes if scheme.codes == kind]
    if not schemes:
        raise UsageError(f"{stored.name} is {stored.dtype}, but the quantization_config declares no {kind} weights.")

    codes: Tensor = _Fp4Codes(stored) if kind == "NVFP4" else stored
    blocks = _blocks(name, _take(name, parts, "weight_scale", "weight_scale_inv"), codes.shape, schemes)
    if kind == "NVFP4":
        divides = "weight_global_scale" in parts
        factor = _take(name, parts, "weight_global_scale", "weight_scale_2")
        whole = FP8_PER_TENSOR._replace(codes="NVFP4")
        scales = _Scales(codes.shape, blocks, _blocks(name, factor, codes.shape, [whole]), divides)
    else:
        scales = _Scales(codes.shape, blocks)

    for role, tensor in parts.items():
        # Older writers stored the zero points of a symmetric scheme.
        if role != "weight_zero_point" or tensor.read().any():
            raise UsageError(f"{tensor.name} has no place in symmetric {kind} weights.")
    return QuantizedTensor(codes, scales)


def _take(name: str, parts: dict[str, Stored], *roles: str) -> Stored:
    for role in roles:
        if role in parts:
            return parts.pop(role)
    raise UsageError(f"{name} is quantised, but has no {' or '.join(roles)}. Fetch the checkpoint again.")


def _blocks(name: str, scales: Stored, matrix: tuple[int, ...], schemes: Collection[Scheme]) -> _Blocks:
    """The one reading of `scales` that their shape and the declared schemes allow."""
    if scales.dtype not in _SCALE_TYPES:
        raise UsageError(f"{scales.name} is {scales.dtype}, and scales must be floats.")
    *experts, outputs, inputs = matrix
    holds_two = ".gate_up_proj" in name
    readings = {(min(rows or outputs, outputs), min(columns or inputs, inputs)) for _, rows, columns in schemes}
    if holds_two and (outputs, inputs) in readings:
        readings.add((outputs // 2, inputs))  # The gate and the up projection may have a scale each.
    fitting = [
        (rows, columns)
        for rows, columns in readings
        if scales.shape in _spellings(tuple(experts), math.ceil(outputs / rows), math.ceil(inputs / columns))
    ]
    if not fitting:
        declared = " or ".join(sorted(map(str, schemes)))
        raise UsageError(f"{scales.name} has the shape {scales.shape}, which does not fit {matrix} in {declared}.")
    rows, columns = fitting[0]
    # Blocks may run through both halves or start again at the second, and only their number tells which.
    may_restart = holds_two and outputs // 2 % rows != 0 and math.ceil(outputs / rows) % 2 == 0
    if len(fitting) > 1 or may_restart:
        raise UsageError(f"{scales.name} has the shape {scales.shape}, which fits {matrix} in more than one way.")
    return _Blocks(scales, rows, columns)


def _spellings(experts: tuple[int, ...], rows: int, columns: int) -> list[tuple[int, ...]]:
    """The shapes that writers give to a grid of scales."""
    shapes = [(*experts, rows, columns), (*experts, rows, 1, columns, 1)]  # The second is ModelOpt's.
    if columns == 1:
        shapes.append((*experts, rows))
    if rows == columns == 1:
        shapes += [experts, (), (1,)]
    return shapes
