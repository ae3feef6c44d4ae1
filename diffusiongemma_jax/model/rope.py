"""Rotary position embeddings (RoPE; Su et al., arXiv 2104.09864), and their scaling for long contexts."""

import math
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.schema import INT32_MAX, bounded
from diffusiongemma_jax.kernels.norms import rotate

Heads = Float[Array, "batch length heads head_dim"]


@dataclass(frozen=True)
class RopeScaling:
    """Divides frequencies by `factor`: all of them, or only the slow ones (Llama 3; YaRN, arXiv 2309.00071)."""

    kind: Literal["linear", "llama3", "yarn"] = "linear"
    factor: float = bounded(1.0, above=0)
    original_context: int = bounded(8192, at_least=1)
    # Turns within the original context. Fewer than the first are slowed in full, and more than the second not at all.
    slow_turns: float = bounded(1.0, above=0)
    fast_turns: float = bounded(4.0, above=0)
    amplitude: float = bounded(1.0, above=0)  # of the rotated queries and keys

    def __post_init__(self) -> None:
        if self.slow_turns >= self.fast_turns:
            raise UsageError(f"RoPE scaling needs slow_turns < fast_turns, not {self.slow_turns}, {self.fast_turns}.")

    def apply(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        turns = self.original_context * frequencies / (2 * math.pi)
        pairs = len(frequencies)
        slowed = np.ones(pairs)
        if self.kind == "llama3":
            slowed = np.interp(turns, [self.slow_turns, self.fast_turns], [1, 0])
        elif self.kind == "yarn":  # Its ramp is linear in a pair's index, between whole numbers.
            first = max(math.floor(pairs * math.log(turns[0] / self.fast_turns, theta)), 0)
            last = min(math.ceil(pairs * math.log(turns[0] / self.slow_turns, theta)), 2 * pairs - 1)
            slowed = np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)
        return frequencies * (1 - slowed + slowed / self.factor)


@dataclass(frozen=True)
class RopeGrid:
    """For text that spells grids: one pair of each head turns with each coordinate of a token's cell, once an axis."""

    shape: tuple[int, ...] = ()  # The last axis varies fastest. Empty is no grid.
    start: int = bounded(0, at_least=0)  # the position of the first grid's first cell
    gap: int = bounded(0, at_least=0)  # tokens between one grid and the next

    def __post_init__(self) -> None:
        if min(self.shape, default=2) < 2 or math.prod(self.shape) + self.gap > INT32_MAX:
            raise UsageError(f"model.rope_grid.shape needs sizes from 2 up, and under 2³¹ cells, not {self.shape}.")
        if not self.shape and (self.start or self.gap):
            raise UsageError("model.rope_grid.start and gap do not apply without model.rope_grid.shape. Give one.")

    def angles(self, positions: Int[Array, "..."]) -> Float[Array, "... axes"]:
        cells = (positions - self.start) % (math.prod(self.shape) + self.gap)
        strides = np.array([math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))], np.int32)
        sizes = np.array(self.shape, np.int32)
        return cells[..., None] // strides % sizes * (2 * math.pi / sizes).astype(np.float32)


@dataclass(frozen=True)
class Rope:
    """Turns pair i of each head by the angle position · theta^(−2i / head_dim)."""

    theta: float
    fraction: float
    scaling: RopeScaling
    grid: RopeGrid = RopeGrid()

    def __call__(self, x: Heads, positions: Int[Array, "batch length"], on_cpu: bool = False) -> Heads:
        return (_rotate_on_cpu if on_cpu else rotate)(x, *self.waves(positions, x.shape[-1], on_cpu))

    def waves(
        self, positions: Int[Array, "batch length"], head_dim: int, on_cpu: bool = False
    ) -> list[Float[Array, "batch length 1 pairs"]]:
        """Cosines and sines at the usual frequencies, with all but the fastest `fraction` set to 0."""
        pairs = np.arange(head_dim // 2)
        frequencies = self.scaling.apply(self.theta ** (-2 * pairs / head_dim), self.theta)
        turning = pairs < int(self.fraction * head_dim // 2)
        angles = positions[:, :, None, None] * np.where(turning, frequencies, 0).astype(np.float32)
        if self.grid.shape:  # It takes the place of the fastest pairs.
            angles = angles.at[..., : len(self.grid.shape)].set(self.grid.angles(positions[:, :, None]))
        if on_cpu:
            # There XLA may ignore the barrier below. It does not repeat a division, so we divide by cos² + sin².
            cos = jnp.cos(angles)
            sin = jnp.sin(angles)
            one = cos * cos + sin * sin
            return [self.scaling.amplitude * cos / one, self.scaling.amplitude * sin / one]
        # The barrier stops XLA from fusing the sines into their users, which computes them again for every head.
        return jax.lax.optimization_barrier([self.scaling.amplitude * wave(angles) for wave in (jnp.cos, jnp.sin)])


def _rotate_on_cpu(x: Array, cos: Array, sin: Array) -> Array:
    """`rotate` with no concatenation, which a CPU does not vectorise."""
    halves = x.astype(jnp.float32).reshape(*x.shape[:-1], 2, -1)
    signs = np.array([[-1], [1]], np.float32)
    rotated = halves * cos[..., None, :] + jnp.flip(halves, -2) * (signs * sin[..., None, :])
    return rotated.reshape(x.shape).astype(x.dtype)


@dataclass(frozen=True)
class AxialRope:
    """For an image: the first half of each head turns with a patch's column, and the second with its row."""

    rope: Rope

    @staticmethod
    def position(column: Int[Array, "..."], row: Int[Array, "..."]) -> Int[Array, "..."]:
        return row << 16 | column

    def __call__(self, x: Heads, positions: Int[Array, "batch length"], on_cpu: bool = False) -> Heads:
        first, second = jnp.split(x, 2, axis=-1)
        halves = self.rope(first, positions & 0xFFFF, on_cpu), self.rope(second, positions >> 16, on_cpu)
        return jnp.concatenate(halves, -1)
