"""Noise schedules and corruption: pure maths."""

from diffusiongemma_jax.diffusion.noise import StratifiedTimes, TimeSampler, UniformTimes, corrupt, uniform_noise
from diffusiongemma_jax.diffusion.schedules import Cosine, CosineSquared, Geometric, Linear, Polynomial, Schedule

__all__ = [
    "Cosine",
    "CosineSquared",
    "Geometric",
    "Linear",
    "Polynomial",
    "Schedule",
    "StratifiedTimes",
    "TimeSampler",
    "UniformTimes",
    "corrupt",
    "uniform_noise",
]
