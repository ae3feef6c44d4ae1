"""Noise schedules, corruption and the ELBO: pure maths."""

from diffusiongemma_jax.diffusion.corruptions import Corruption, Masked, Uniform, corrupt, uniform_noise
from diffusiongemma_jax.diffusion.schedules import Cosine, CosineSquared, Geometric, Linear, Polynomial, Schedule
from diffusiongemma_jax.diffusion.times import StratifiedTimes, TimeSampler, UniformTimes

__all__ = [
    "Corruption",
    "Cosine",
    "CosineSquared",
    "Geometric",
    "Linear",
    "Masked",
    "Polynomial",
    "Schedule",
    "StratifiedTimes",
    "TimeSampler",
    "Uniform",
    "UniformTimes",
    "corrupt",
    "uniform_noise",
]
