"""Classifier-free guidance (Ho and Salimans, arXiv 2207.12598; for text diffusion, Nie et al., arXiv 2410.18514)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.core.schema import bounded
from diffusiongemma_jax.model import Block, Params, Transformer
from diffusiongemma_jax.model.cache import Cache
from diffusiongemma_jax.sampling.diffusion import Diffusion
from diffusiongemma_jax.sampling.state import Draft, State, where_rows


@register("sampler", "guided")
class Guided(Diffusion):
    """Diffusion on (1 + scale) · the logits with the prompt − scale · those without it, before any soft cap.

    The second pass sees only the prompt's first token, and has a cache of its own. So a step counts as two forwards.
    """

    scale: float = bounded(0.5, at_least=0)

    def init_carry(self, model: Transformer, state: State) -> Cache:
        return jax.tree.map(jnp.zeros_like, state.cache)

    def new_canvas(self, model: Transformer, state: State, rows: Bool[Array, "batch"]) -> State:
        """The second cache lasts for the whole reply."""
        return state.replace(draft=where_rows(rows, Draft.blank(model, len(rows)), state.draft))

    def _forward(
        self, model: Transformer, params: Params, state: State, block: Block, count: Int[Array, "batch"]
    ) -> tuple[State, Array]:
        prompt_length = state.requests.prompt_length
        first_token = tuple(layer.before(1) for layer in state.cache)
        second_cache = where_rows(state.cached <= prompt_length, first_token, state.carry)
        second, without = super()._forward(model, params, state.replace(cache=second_cache), block, count)
        state, hidden = super()._forward(model, params, state, block, count)

        # The head is linear, so it can stay streamed.
        guided = hidden + self.scale * (hidden.astype(jnp.float32) - without)
        forwards = state.forwards + (~state.done & (state.cached >= prompt_length))
        return state.replace(carry=second.cache, forwards=forwards), guided.astype(hidden.dtype)
