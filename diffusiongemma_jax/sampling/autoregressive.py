"""One token a pass, from the same weights: the encoder with the output head is an ordinary language model."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.diffusion.keys import Purpose
from diffusiongemma_jax.kernels.belief import IMPOSSIBLE, argmax, draw
from diffusiongemma_jax.model import Block, ModelConfig, Params, Transformer, commit
from diffusiongemma_jax.sampling.sampler import Sampler
from diffusiongemma_jax.sampling.state import State, TokenScores


@register("sampler", "ar")
class Autoregressive(Sampler):
    """Autoregressive (AR) decoding: greedy, or with a temperature, top-k and nucleus (top-p) sampling.

    Each number may also be an array, with a value for each row of the batch.
    """

    stop_tokens: tuple[int, ...] = ()
    temperature: float = SamplerSettings.temperature  # 0 is greedy
    top_k: int = SamplerSettings.top_k  # 0 keeps every token
    top_p: float = SamplerSettings.top_p
    repetition_penalty: float | None = None  # None is 1, and leaves the penalty out of the compiled program.

    options = frozenset({"temperature", "top_k", "top_p", "repetition_penalty"})
    held_back = 1  # The prompt's last token gives the reply's first.
    denoises = False
    matches_ar = True
    follows_grammar = True

    @classmethod
    def fields_from(cls, settings: SamplerSettings, config: ModelConfig) -> dict[str, Any]:
        return {
            "temperature": settings.temperature,
            "top_k": settings.top_k,
            "top_p": settings.top_p,
            "repetition_penalty": None if settings.repetition_penalty == 1 else settings.repetition_penalty,
        }

    def step(self, model: Transformer, params: Params, state: State) -> State:
        """Encodes each row's next token and, if that was its last, adds one."""
        live = ~state.done
        output = model.forward(params, Block.encoder(state.uncached(1), state.cached), state.cache)
        logits = model.logits(params, output.hidden[:, 0])
        steered = self.steer(logits[:, None], state, masks=jnp.zeros((1, 1), jnp.int32))[:, 0]
        tokens = self.choose(steered, state.keys(Purpose.SAMPLE, state.reply_length))[:, None]
        scores = TokenScores.of(logits[:, None], tokens)
        count = live.astype(jnp.int32)
        return state.append(tokens, live & (state.cached + 1 == state.length), self.stop_tokens, scores).replace(
            cache=commit(state.cache, output.kv, count),
            cached=state.cached + count,
            failed=state.failed | (live & jnp.isnan(scores.confidence[:, 0])),
        )

    def steer(
        self,
        logits: Float[Array, "batch slots vocab"],
        state: State,
        masks: Int[Array, "#batch slots"],
        drafted: Int[Array, "batch slots n"] | None = None,
    ) -> Float[Array, "batch slots vocab"]:
        """Applies the repetition penalty, and then the grammar, if there are any.

        `masks` numbers each slot's mask in `state.allowed`. `drafted` has the tokens between the reply and each slot,
        padded with −1. The penalty is CTRL's (Keskar et al., arXiv 1909.05858), with the sign rule of `transformers`.
        """
        if self.repetition_penalty is not None:
            penalty = jnp.reshape(self.repetition_penalty, (-1, 1, 1))
            penalised = jnp.where(logits < 0, logits * penalty, logits / penalty)
            logits = jnp.where(_seen(state, drafted, logits.shape[-1]), penalised, logits)
        if state.allowed is not None:
            logits = jnp.where(state.allowed.at(masks, logits.shape[-1]), logits, IMPOSSIBLE)
        return logits

    def choose(self, logits: Float[Array, "batch vocab"], keys: PRNGKeyArray) -> Int[Array, "batch"]:
        """Each row's next token: the argmax at temperature 0, and otherwise a `sample`."""
        return jax.lax.cond(
            jnp.any(self.temperature > 0), self.sample, lambda logits, _: logits.argmax(-1), logits, keys
        )

    def sample(self, logits: Float[Array, "batch vocab"], keys: PRNGKeyArray) -> Int[Array, "batch"]:
        """Applies the temperature, then top-k, then top-p, in the order that `transformers` does."""
        scaled = jnp.maximum((logits - logits.max(-1, keepdims=True)) / _column(self.temperature), IMPOSSIBLE)
        truncates = jnp.any((self.top_k > 0) | (self.top_p < 1))
        drawn = jax.vmap(draw)(jax.lax.cond(truncates, self._truncate, lambda scaled: scaled, scaled), keys)
        # Where each row has a temperature of its own, some may be greedy.
        return jnp.where(self.temperature > 0, drawn, argmax(logits)) if jnp.ndim(self.temperature) else drawn

    def _truncate(self, logits: Float[Array, "batch vocab"]) -> Float[Array, "batch vocab"]:
        ranked = jnp.sort(logits, descending=True)
        top_k = _column(self.top_k)
        top_p = _column(self.top_p)
        kept = (top_k == 0) | (jnp.arange(logits.shape[1]) < top_k)
        probabilities = jax.nn.softmax(jnp.where(kept, ranked, IMPOSSIBLE))
        mass_before = jnp.cumulative_sum(probabilities, axis=1, include_initial=True)[:, :-1]
        kept = kept & ((mass_before < top_p) | (top_p >= 1))
        return jnp.where(logits >= jnp.where(kept, ranked, jnp.inf).min(-1, keepdims=True), logits, IMPOSSIBLE)


def _column(number: float | Array) -> Array:
    return jnp.asarray(number)[..., None]


def _seen(state: State, drafted: Array | None, vocab_size: int) -> Bool[Array, "batch #slots vocab"]:
    """The tokens in each row's prompt and reply, and in what was `drafted` before each slot."""

    def as_set(tokens: Int[Array, "n"]) -> Bool[Array, "vocab"]:
        return jnp.zeros(vocab_size, bool).at[jnp.where(tokens < 0, vocab_size, tokens)].set(True, mode="drop")

    tokens = state.requests.tokens
    seen = jax.vmap(as_set)(jnp.where(jnp.arange(tokens.shape[1]) < state.length[:, None], tokens, -1))[:, None]
    return seen if drafted is None else seen | jax.vmap(jax.vmap(as_set))(drafted)
