"""Acceptance rules that follow the reverse process on a noise schedule, whatever the model's confidence.

Step n of N goes from t = 1 − (n − 1)/N to s = 1 − n/N. With an exact denoiser, each rule leaves every position with the
forward process's distribution at s.
"""

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.core.schema import bounded
from diffusiongemma_jax.diffusion import Corruption, Linear, Masked, Schedule, Uniform
from diffusiongemma_jax.kernels.belief import Belief
from diffusiongemma_jax.sampling.rules import Decision, Step


@register("accept", "ancestral")
@flax.struct.dataclass
class Ancestral:
    """Ancestral sampling from q(xₛ | xₜ, x₀ = the sample). Step n of N goes from t = 1 − (n − 1)/N to s = 1 − n/N."""

    schedule: Schedule = flax.struct.field(default_factory=Linear)

    def __call__(self, belief: Belief, step: Step, key: PRNGKeyArray) -> Decision:
        alpha_t, alpha_s = _alphas(self.schedule, step)
        return posterior_step(step.corruption, step.vocab_size, step.canvas, belief.sample, alpha_t, alpha_s, key)


@register("accept", "psi")
@flax.struct.dataclass
class Psi:
    """A Ψ-sampler (Deschenaux et al., arXiv 2602.21185): κ · q(xₛ | xₜ, x₀) + (1 − κ) · q(xₛ | x₀).

    The second term forgets the canvas and noises the sample afresh, so that a mistake can be undone.
    """

    kappa: float = bounded(0.9, at_least=0, at_most=1)  # 1 is ancestral sampling.
    schedule: Schedule = flax.struct.field(default_factory=Linear)

    def __call__(self, belief: Belief, step: Step, key: PRNGKeyArray) -> Decision:
        return _psi_step(belief, step, *_alphas(self.schedule, step), self.kappa, key)


@register("accept", "remasking")
@flax.struct.dataclass
class Remasking:
    """ReMDM with a cap (Wang et al., arXiv 2503.00307): a step remasks a token with chance σ = min(η, 1 − αₛ).

    That is the Ψ-sampler whose κ is 1 − σ / (1 − αₛ), which is how it carries over to uniform noise. The paper
    caps σ at (1 − αₛ) / αₜ, which would need a negative κ in the last steps.
    """

    eta: float = bounded(0.1, at_least=0, at_most=1)
    schedule: Schedule = flax.struct.field(default_factory=Linear)

    def __call__(self, belief: Belief, step: Step, key: PRNGKeyArray) -> Decision:
        alpha_t, alpha_s = _alphas(self.schedule, step)
        kappa = 1 - self.eta / jnp.maximum(1 - alpha_s, 1e-30)
        return _psi_step(belief, step, alpha_t, alpha_s, jnp.maximum(kappa, 0), key)


def posterior_step(
    corruption: Corruption,
    vocab_size: int,
    noisy: Int[Array, "..."],
    clean: Int[Array, "..."],
    alpha_t: Array,
    alpha_s: Array,
    key: PRNGKeyArray,
) -> Decision:
    """A draw from q(xₛ | xₜ = `noisy`, x₀ = `clean`): each position takes x₀, keeps xₜ, or gets fresh noise."""
    survives = alpha_t / jnp.maximum(alpha_s, 1e-30)  # the chance that a token is kept from s to t
    accept = alpha_s - alpha_t  # `accept`, `keep` and `fresh` are in proportion to their chances.
    if type(corruption) is Masked:
        keep = jnp.zeros(noisy.shape)
        fresh = 1 - alpha_s
    elif type(corruption) is Uniform:
        keep = survives * (1 - alpha_s + vocab_size * alpha_s * (clean == noisy))
        fresh = (1 - survives) * (1 - alpha_s)
    else:
        raise UsageError("The reverse process is known only for uniform and masked noise.")
    draw = jax.random.uniform(key, keep.shape) * (accept + keep + fresh)
    return Decision(accept=draw < accept, keep=(accept <= draw) & (draw < accept + keep))


def _alphas(schedule: Schedule, step: Step) -> tuple[Array, Array]:
    return schedule(1 - (step.number - 1) / step.max_steps), schedule(1 - step.number / step.max_steps)


def _psi_step(
    belief: Belief, step: Step, alpha_t: Array, alpha_s: Array, kappa: Array | float, key: PRNGKeyArray
) -> Decision:
    posterior_key, mixture_key, forward_key = jax.random.split(key, 3)
    posterior = posterior_step(
        step.corruption, step.vocab_size, step.canvas, belief.sample, alpha_t, alpha_s, posterior_key
    )
    follows_posterior = jax.random.uniform(mixture_key, belief.sample.shape) < kappa
    stays_clean = jax.random.uniform(forward_key, belief.sample.shape) < alpha_s
    return Decision(
        accept=jnp.where(follows_posterior, posterior.accept, stays_clean),
        keep=follows_posterior & posterior.keep,
        remask=step.settled & ~follows_posterior & ~stays_clean,
    )
