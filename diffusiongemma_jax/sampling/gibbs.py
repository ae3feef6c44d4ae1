"""Predictor-corrector sampling for uniform noise, with a Gibbs corrector (Gourevitch et al., arXiv 2605.22765)."""

import dataclasses
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.core.schema import bounded
from diffusiongemma_jax.diffusion import Uniform, bound
from diffusiongemma_jax.diffusion.keys import Purpose
from diffusiongemma_jax.kernels.belief import Belief
from diffusiongemma_jax.model import ModelConfig, Params, Transformer
from diffusiongemma_jax.sampling.ancestral import Ancestral
from diffusiongemma_jax.sampling.diffusion import Diffusion
from diffusiongemma_jax.sampling.rules import Decision, Step
from diffusiongemma_jax.sampling.state import State, where_rows


@register("sampler", "gibbs")
class Gibbs(Diffusion):
    """Ancestral steps on a linear schedule, with corrector steps between them. `max_steps` counts both kinds.

    A corrector step draws `count` positions again from α · p_leave-one-out + (1 − α)/V, which is their distribution
    given the rest of the noisy canvas. It takes those whose token has the lowest log margin over any other.
    """

    correctors: int = bounded(1, at_least=0)  # for each ancestral step
    count: int = bounded(4, static=True, at_least=1)
    selection_temperature: float = bounded(1.0, at_least=0)  # of Gumbel noise on the margins; high chooses at random
    leave_one_out: bool = flax.struct.field(pytree_node=False, default=False)  # True if that loss trained the model

    options = Diffusion.options - {"accept", "accept_args", "entropy_bound", "fixed"}
    follows_grammar = False

    @classmethod
    def fields_from(cls, settings: SamplerSettings, config: ModelConfig) -> dict[str, Any]:
        fields = super().fields_from(settings, config)
        _check_is_uniform(fields["corruption"])
        return fields | {"accept": Ancestral()}

    def belief(self, model: Transformer, params: Params, state: State, canvas: Array, hidden: Array) -> Belief:
        """At a corrector step, its `sample` is the corrected canvas."""
        _check_is_uniform(self.corruption)
        belief = super().belief(model, params, state, canvas, hidden)
        taken = state.draft.steps
        corrects = self._predicted(taken + 1) == self._predicted(taken)
        alpha = jnp.where(corrects, self._predicted(taken) / self._predictors, 0)
        keys = state.keys(Purpose.CORRECTOR, state.reply_length // state.canvas_length, taken)
        correct = jax.vmap(lambda *row: self._correct(model, params, *row))
        return where_rows(corrects, correct(belief, canvas, hidden, self.temperature(taken), alpha, keys), belief)

    def decide(self, carry: Any, belief: Belief, step: Step, key: PRNGKeyArray) -> tuple[Decision, Any]:
        number = self._predicted(step.number)
        corrects = number == self._predicted(step.number - 1)
        predictor = Ancestral()(belief, dataclasses.replace(step, number=number, max_steps=self._predictors), key)
        return predictor.replace(accept=predictor.accept | corrects), carry

    @property
    def _predictors(self) -> Array:
        """The first step is one, and so is the last."""
        return jnp.maximum(-(-self.max_steps // (1 + self.correctors)), jnp.minimum(self.max_steps, 2))

    def _predicted(self, steps: Array) -> Array:
        """How many of the first `steps` are ancestral."""
        later = (steps - 1) * (self._predictors - 1) // jnp.maximum(self.max_steps - 1, 1)
        return jnp.where(steps > 0, 1 + later, 0)

    def _correct(
        self,
        model: Transformer,
        params: Params,
        belief: Belief,
        canvas: Int[Array, "canvas"],
        hidden: Float[Array, "canvas width"],
        temperature: Array,
        alpha: Array,
        key: PRNGKeyArray,
    ) -> Belief:
        """Only the chosen positions go through the whole head."""
        vocab_size = model.config.vocab_size
        selection_key, token_key = jax.random.split(key)
        boost = jnp.zeros(()) if self.leave_one_out else jnp.log1p(bound.odds(alpha, vocab_size))
        noise = self.selection_temperature * jax.random.gumbel(selection_key, canvas.shape)
        margins = _log_margins(belief, canvas, boost, alpha, vocab_size)
        _, places = jax.lax.top_k(noise - margins, min(self.count, len(canvas)))

        log_p = jax.nn.log_softmax(model.logits(params, hidden[places]) / temperature)
        left_out = jax.nn.softmax(log_p - boost * jax.nn.one_hot(canvas[places], vocab_size))
        tokens = jax.random.categorical(token_key, _log_noised(left_out, alpha, vocab_size), mode="high")
        assert belief.canvas_log_prob is not None
        log_probs = belief.canvas_log_prob.at[places].set(jnp.take_along_axis(log_p, tokens[:, None], 1)[:, 0])
        return dataclasses.replace(belief, sample=canvas.at[places].set(tokens), sample_log_prob=log_probs)


def _log_margins(belief: Belief, canvas: Array, boost: Array, alpha: Array, vocab_size: int) -> Float[Array, "canvas"]:
    """Of each token on the canvas over the likeliest other, under the corrector's distribution."""
    assert belief.canvas_log_prob is not None
    own = jnp.exp(belief.canvas_log_prob - boost)
    other = jnp.exp(jnp.where(belief.argmax == canvas, belief.top_log_probs[:, 1], belief.top_log_probs[:, 0]))
    total = own + jnp.maximum(-jnp.expm1(belief.canvas_log_prob), other)
    return _log_noised(own / total, alpha, vocab_size) - _log_noised(other / total, alpha, vocab_size)


def _log_noised(p: Array, alpha: Array, vocab_size: int) -> Array:
    return jnp.log(alpha * p + (1 - alpha) / vocab_size)


def _check_is_uniform(corruption: Any) -> None:
    if type(corruption) is not Uniform:
        raise UsageError("The Gibbs corrector is for uniform noise. Under masked noise, use accept=remasking.")
