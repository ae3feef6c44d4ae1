"""Speculative decoding with diffusion's canvas as the draft. The reply is the one that AR mode would give.

Each position's token is drawn as AR mode draws it, with the same key, so a draft decides only how many a pass yields.
A canvas stays where training saw it, with its verified prefix pinned, and enters the cache when it is full.
"""

from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.diffusion.keys import Purpose
from diffusiongemma_jax.model import Block, ModelConfig, Params, Transformer, commit
from diffusiongemma_jax.sampling.autoregressive import Autoregressive
from diffusiongemma_jax.sampling.diffusion import Diffusion
from diffusiongemma_jax.sampling.sampler import Drafted, Sampler
from diffusiongemma_jax.sampling.speculative import Speculative
from diffusiongemma_jax.sampling.state import State, TokenScores, where_rows

_POSITIONS_AT_ONCE = 32  # whose logits are held; none is computed far past a mismatch


class _Carry(NamedTuple):
    ready: Bool[Array, "batch"]  # The drafter has finished the draft.
    drafter: Any  # its own carry


@register("sampler", "hybrid")
class Hybrid(Sampler):
    """Speculative decoding: `drafter` denoises a canvas, and the same pass verifies its last draft in AR mode.

    The reply is that of `verifier`, and every pass adds at least one token to it.
    """

    drafter: Diffusion = flax.struct.field(
        default_factory=Diffusion
    )  # Its stop rule says when to draft the next canvas.
    verifier: Autoregressive = flax.struct.field(default_factory=Autoregressive)  # Its stop tokens, if any, come first.

    options = (Diffusion.options | Autoregressive.options) - {"fixed"}
    held_back = 1  # The prompt's last token gives the reply's first.
    matches_ar = True
    follows_grammar = True

    @classmethod
    def class_for(cls, config: ModelConfig) -> type[Sampler]:
        if config.shifted and cls is not Hybrid:
            raise UsageError(f"{cls.__name__} does not apply to a shifted model. Subclass Speculative.")
        return Speculative if config.shifted else cls

    @classmethod
    def fields_from(cls, settings: SamplerSettings, config: ModelConfig) -> dict[str, Any]:
        return {
            "drafter": Diffusion(**Diffusion.fields_from(settings, config)),
            "verifier": Autoregressive(**Autoregressive.fields_from(settings, config)),
        }

    @property
    def final_tokens(self) -> tuple[int, ...]:
        return self.verifier.stop_tokens or self.stop_tokens

    def drafted(self, state: State) -> Drafted:
        places = (state.length - state.cached)[:, None] + jnp.arange(state.canvas_length)
        chain = jnp.take_along_axis(state.draft.argmax, places, 1, mode="fill", fill_value=-1)
        return Drafted(chain, chain[:, :0])

    def init_carry(self, model: Transformer, state: State) -> _Carry:
        return _Carry(jnp.zeros_like(state.stopped), self.drafter.init_carry(model, state))

    def step(self, model: Transformer, params: Params, state: State) -> State:
        """One forward pass of two canvases: the encoder verifies the draft, and the decoder takes a step beside it."""
        size = model.config.canvas_length
        # The encoder reads a canvas, or what is left of the prompt.
        left = state.requests.prompt_length - state.cached
        width = jnp.where(left > 0, jnp.minimum(left, size), size)
        end = state.cached + width
        generating = ~state.done & (left <= size)
        known = state.cached[:, None] + jnp.arange(size) < state.length[:, None]
        tokens = jnp.where(known, state.uncached(size), state.draft.argmax)

        # With a finished draft, the decoder starts the next canvas as though all of this one were right.
        moves_on = state.carry.ready | (state.length >= end)
        current = state.replace(cache=(), carry=state.carry.drafter, allowed=None)  # as the drafter sees it
        drafting = self.drafter.new_canvas(model, current, moves_on)
        drafting = drafting.replace(length=jnp.where(moves_on, end, state.length))
        canvas = self.drafter.canvas(model, drafting)
        decoder = Block.decoder(canvas, jnp.where(moves_on, end, state.cached), drafting.draft.conditioning)
        output = model.forward(params, Block.encoder(tokens, state.cached).beside(decoder), state.cache)

        drafted, stops, _ = self.drafter.denoise(model, params, drafting, canvas, output.hidden[:, size:], generating)
        after = state.replace(cache=(), failed=drafted.failed).count_pass(size, generating)
        after = self._verify(model, params, after, tokens, output.hidden[:, :size], width, generating)

        is_whole = ~state.done & (after.length > end)  # Every token that the encoder read was right.
        # The decoder's step is of use only if it was on the canvas that the reply is now in.
        is_useful = generating & (moves_on == is_whole)
        unused = self.drafter.new_canvas(model, current, is_whole)
        count = jnp.where(is_whole, width, 0)
        return after.replace(
            cache=commit(state.cache, output.kv, count),
            cached=state.cached + count,
            draft=where_rows(is_useful, drafted.draft, unused.draft),
            carry=_Carry(is_useful & stops, where_rows(is_useful, drafted.carry, unused.carry)),
        )

    def _verify(
        self,
        model: Transformer,
        params: Params,
        state: State,
        tokens: Int[Array, "batch canvas"],
        hidden: Float[Array, "batch canvas width"],
        width: Int[Array, "batch"],
        rows: Bool[Array, "batch"],
    ) -> State:
        """Appends AR's tokens up to and including the first that differs from `tokens`."""
        offsets = jnp.arange(min(_POSITIONS_AT_ONCE, tokens.shape[1]))
        began = state.length

        def extend(loop: tuple[State, Array]) -> tuple[State, Array]:
            state, going = loop
            places = (state.length - 1 - state.cached)[:, None] + offsets  # Each predicts the token after it.
            logits = model.logits(params, jnp.take_along_axis(hidden, places[..., None], 1, mode="clip"))
            keys = jax.vmap(lambda offset: state.keys(Purpose.SAMPLE, state.reply_length + offset), out_axes=1)(offsets)
            read = jnp.take_along_axis(tokens, places, 1, mode="clip")
            drafted = jnp.where(offsets <= offsets[:, None], read[:, None], -1)
            steered = self.verifier.steer(logits, state, (state.length - began)[:, None] + offsets, drafted)
            chosen = jax.vmap(self.verifier.choose, 1, 1)(steered, keys)
            agrees = (chosen == jnp.take_along_axis(tokens, places + 1, 1, mode="clip")) & (places + 1 < width[:, None])
            taken = going[:, None] & (offsets <= agrees.cumprod(1).sum(1, keepdims=True))
            scores = TokenScores.of(logits, chosen)
            failed = state.failed | (taken & jnp.isnan(scores.confidence)).any(1)
            state = state.append(chosen, taken, self.final_tokens, scores)
            return state.replace(failed=failed), going & agrees.all(1) & ~state.done

        return jax.lax.while_loop(lambda loop: loop[1].any(), extend, (state, rows))[0]
