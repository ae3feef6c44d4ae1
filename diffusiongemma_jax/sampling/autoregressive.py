"""One token a pass, from the same weights: the encoder with the output head is an ordinary language model."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.diffusion.keys import Purpose
from diffusiongemma_jax.kernels.belief import IMPOSSIBLE, draw
from diffusiongemma_jax.model import Block, ModelConfig, Params, Transformer, commit
from diffusiongemma_jax.sampling.sampler import Sampler
from diffusiongemma_jax.sampling.state import State, TokenScores


@register("sampler", "ar")
class Autoregressive(Sampler):
    """Autoregressive (AR) decoding: greedy, or with a temperature, top-k and nucleus (top-p) sampling."""

    stop_tokens: tuple[int, ...] = ()
    temperature: float = SamplerSettings.temperature  # 0 is greedy
    top_k: int = SamplerSettings.top_k  # 0 keeps every token
    top_p: float = SamplerSettings.top_p

    options = frozenset({"temperature", "top_k", "top_p"})
    held_back = 1  # The prompt's last token gives the reply's first.
    denoises = False
    matches_ar = True

    @classmethod
    def fields_from(cls, settings: SamplerSettings, config: ModelConfig) -> dict[str, Any]:
        return {"temperature": settings.temperature, "top_k": settings.top_k, "top_p": settings.top_p}

    def step(self, model: Transformer, params: Params, state: State) -> State:
        """Encodes each row's next token and, if that was its last, adds one."""
        live = ~state.done
        output = model.forward(params, Block.encoder(state.uncached(1), state.cached), state.cache)
        logits = model.logits(params, output.hidden[:, 0])
        tokens = self.choose(logits, state.keys(Purpose.SAMPLE, state.reply_length))[:, None]
        scores = TokenScores.of(logits[:, None], tokens)
        count = live.astype(jnp.int32)
        return state.append(tokens, live & (state.cached + 1 == state.length), self.stop_tokens, scores).replace(
            cache=commit(state.cache, output.kv, count),
            cached=state.cached + count,
            failed=state.failed | (live & jnp.isnan(scores.confidence[:, 0])),
        )

    def choose(self, logits: Float[Array, "batch vocab"], keys: PRNGKeyArray) -> Int[Array, "batch"]:
        """Each row's next token: the argmax at temperature 0, and otherwise a `sample`."""
        return jax.lax.cond(self.temperature > 0, self.sample, lambda logits, _: logits.argmax(-1), logits, keys)

    def sample(self, logits: Float[Array, "batch vocab"], keys: PRNGKeyArray) -> Int[Array, "batch"]:
        """Applies the temperature, then top-k, then top-p, in the order that `transformers` does."""
        logits = jnp.maximum((logits - logits.max(-1, keepdims=True)) / self.temperature, IMPOSSIBLE)
        logits = jax.lax.cond((self.top_k > 0) | (self.top_p < 1), self._truncate, lambda logits: logits, logits)
        return jax.vmap(draw)(logits, keys)

    def _truncate(self, logits: Float[Array, "batch vocab"]) -> Float[Array, "batch vocab"]:
        ranked = jnp.sort(logits, descending=True)
        kept = (self.top_k == 0) | (jnp.arange(logits.shape[1]) < self.top_k)
        probabilities = jax.nn.softmax(jnp.where(kept, ranked, IMPOSSIBLE))
        mass_before = jnp.cumulative_sum(probabilities, axis=1, include_initial=True)[:, :-1]
        kept = kept & ((mass_before < self.top_p) | (self.top_p >= 1))
        return jnp.where(logits >= jnp.where(kept, ranked, jnp.inf).min(-1, keepdims=True), logits, IMPOSSIBLE)
