"""Samplers, the rules that steer them, and the jitted `while_loop` that runs them."""

from diffusiongemma_jax.kernels.belief import Belief
from diffusiongemma_jax.sampling.acceptance import Confidence, EntropyBound, FixedNumber, Margin
from diffusiongemma_jax.sampling.ancestral import Ancestral, Psi, Remasking
from diffusiongemma_jax.sampling.autoregressive import Autoregressive
from diffusiongemma_jax.sampling.best_of import BestOf
from diffusiongemma_jax.sampling.diffusion import Diffusion
from diffusiongemma_jax.sampling.gibbs import Gibbs
from diffusiongemma_jax.sampling.guidance import Guided
from diffusiongemma_jax.sampling.hybrid import Hybrid
from diffusiongemma_jax.sampling.loop import Until, prefill, run
from diffusiongemma_jax.sampling.rules import (
    AcceptRule,
    Confident,
    ConfidentAndStable,
    Decision,
    Never,
    Stable,
    Step,
    StopRule,
)
from diffusiongemma_jax.sampling.sampler import Sampler
from diffusiongemma_jax.sampling.sliding import SlidingDiffusion
from diffusiongemma_jax.sampling.speculative import Speculative
from diffusiongemma_jax.sampling.state import Requests, State, TokenScores, init, insert

__all__ = [
    "AcceptRule",
    "Ancestral",
    "Autoregressive",
    "Belief",
    "BestOf",
    "Confidence",
    "Confident",
    "ConfidentAndStable",
    "Decision",
    "Diffusion",
    "EntropyBound",
    "FixedNumber",
    "Gibbs",
    "Guided",
    "Hybrid",
    "Margin",
    "Never",
    "Psi",
    "Remasking",
    "Requests",
    "Sampler",
    "SlidingDiffusion",
    "Speculative",
    "Stable",
    "State",
    "Step",
    "StopRule",
    "TokenScores",
    "Until",
    "init",
    "insert",
    "prefill",
    "run",
]
