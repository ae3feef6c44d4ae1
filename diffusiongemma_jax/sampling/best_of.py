"""Best-of-n by the model's own likelihood, a canvas at a time."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.core.schema import bounded
from diffusiongemma_jax.model import Params, Transformer
from diffusiongemma_jax.sampling.diffusion import Diffusion, Transition
from diffusiongemma_jax.sampling.state import Draft, State, TokenScores, where_rows

_SAMPLES_APART = 1 << 20  # An attempt takes the draws of a sample this far on, which no group is large enough to have.


class _Best(NamedTuple):
    attempts: Int[Array, "*rows"]  # that have finished
    log_prob: Float[Array, "*rows"]
    tokens: Int[Array, "*rows canvas"]
    scores: TokenScores


@register("sampler", "best_of")
class BestOf(Diffusion):
    """Denoises each canvas `n` times, and keeps the one whose tokens have the highest sum of log-probabilities.

    Each attempt has the whole step budget, and all their steps are counted.
    """

    n: int = bounded(4, at_least=1, at_most=1024)

    follows_grammar = False

    def init_canvas(self, length: int) -> _Best:
        return _Best(jnp.int32(0), jnp.float32(-jnp.inf), jnp.zeros(length, jnp.int32), TokenScores.blank((length,)))

    def canvas(self, model: Transformer, state: State) -> Int[Array, "batch canvas"]:
        return super().canvas(model, _with_own_draws(state))

    def denoise(
        self, model: Transformer, params: Params, state: State, canvas: Array, hidden: Array, rows: Bool[Array, "batch"]
    ) -> tuple[State, Bool[Array, "batch"], Transition]:
        after, ended, transition = super().denoise(model, params, _with_own_draws(state), canvas, hidden, rows)
        draft = after.draft
        attempt = _Best(after.carry.attempts, draft.scores.log_prob.sum(1), draft.argmax, draft.scores)
        best = where_rows(ended & (attempt.log_prob > after.carry.log_prob), attempt, after.carry)
        best = best._replace(attempts=best.attempts + ended)

        finished = ended & (best.attempts >= self.n)
        again = ended & ~finished
        draft = where_rows(finished, draft.replace(argmax=best.tokens, scores=best.scores), draft)
        draft = where_rows(again, Draft.blank(model, len(rows)), draft)
        after = after.count_steps(transition.number, again * transition.step)
        return after.replace(requests=state.requests, draft=draft, carry=best), finished, transition


def _with_own_draws(state: State) -> State:
    identity = jnp.asarray(state.requests.identity).at[:, 2].add(state.carry.attempts * _SAMPLES_APART)
    return state.replace(requests=state.requests.replace(identity=identity))
