"""Matrices stored as codes of 8 or 4 bits, with scales. Products are still in the model's own type."""

import math
from typing import Any

import flax.struct
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Shaped

GROUP = 64  # inputs that share a scale, at 4 bits


@flax.struct.dataclass
class Quantized:
    """Stands for a matrix [..., in, out]. The codes are transposed, as a GPU's tensor cores read them.

    A value is code × scale, where a scale serves one output and one of `groups` equal runs of inputs. `quantize` makes
    int8 or int4 codes with bfloat16 scales. A published checkpoint has FP8 or FP4 codes, with float32 scales.
    """

    codes: Shaped[Any, "... out in"]
    scales: Float[Any, "... groups out"]

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-2], self.codes.shape[-1], self.codes.shape[-2])

    def astype(self, dtype: DTypeLike) -> Float[Array, "... in out"]:
        # Rounding a float32 scale first would shift its whole group one way.
        wide = jnp.float32 if self.scales.dtype == jnp.float32 else dtype
        groups = self.codes.reshape(*self.codes.shape[:-1], self.scales.shape[-2], -1)
        values = groups.astype(wide) * self.scales.mT[..., None].astype(wide)
        return values.astype(dtype).reshape(self.codes.shape).mT

    def specs(self, spec: PartitionSpec) -> "Quantized":
        """The sharding of the codes and the scales, if the matrix's is `spec`."""
        *leading, inputs, outputs = spec
        groups = inputs if self.scales.shape[-2] > 1 else None
        return Quantized(PartitionSpec(*leading, outputs, inputs), PartitionSpec(*leading, groups, outputs))


def quantize(matrix: Float[Array, "... in out"], bits: int) -> Quantized:
    """Rounds to the nearest code. At 8 bits each output has one scale, and at 4 it has one for each group of inputs.

    As in llama.cpp's Q4_0, a group's largest weight takes the lowest code, which has no positive twin.
    """
    size = matrix.shape[-2] if bits == 8 else math.gcd(matrix.shape[-2], GROUP)
    groups = matrix.mT.astype(jnp.float32).reshape(*matrix.mT.shape[:-1], -1, size)
    least = groups.min(-1)
    most = groups.max(-1)
    lowest = -(1 << bits - 1)
    scales = (jnp.where(most > -least, most, least) / lowest).astype(jnp.bfloat16)
    codes = jnp.round(groups / jnp.where(scales == 0, 1, scales)[..., None]).clip(lowest, -lowest - 1)
    return Quantized(codes.reshape(matrix.mT.shape).astype(f"int{bits}"), scales.mT)
