"""Diffusion drafts a canvas, and one causal pass verifies it. The reply is the one that AR mode would give.

Each position's token is drawn as AR mode draws it, with the same key, so a draft decides only how many a pass yields.
A canvas stays where training saw it, with its verified prefix pinned, and enters the cache when it is full.
"""

from typing import ClassVar

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from diffusiongemma_jax.diffusion.keys import Purpose
from diffusiongemma_jax.model import Block, Transformer, commit
from diffusiongemma_jax.model.transformer import Params
from diffusiongemma_jax.sampling.autoregressive import Autoregressive
from diffusiongemma_jax.sampling.diffusion import Diffusion
from diffusiongemma_jax.sampling.state import Draft, State, where_rows

_POSITIONS_AT_ONCE = 32  # whose logits are held; none is computed far past a mismatch


@flax.struct.dataclass
class Hybrid:
    """A canvas's first draft ends by the drafter's stop rule. After a mismatch, one more step makes the next."""

    drafter: Diffusion = flax.struct.field(default_factory=Diffusion)
    verifier: Autoregressive = flax.struct.field(default_factory=Autoregressive)  # Its stop tokens end the reply.

    held_back: ClassVar[int] = 1  # The prompt's last token gives the reply's first.

    def step(self, model: Transformer, params: Params, state: State) -> State:
        """One forward pass, in which some rows denoise and the others verify."""
        size, draft = model.config.canvas_length, state.draft
        # The block is a canvas, or what is left of the prompt.
        left = state.requests.prompt_length - state.cached
        width = jnp.where(left > 0, jnp.minimum(left, size), size)
        known = state.cached[:, None] + jnp.arange(size) < state.length[:, None]
        verifying = ~state.done & (draft.ready | (state.length >= state.cached + width))
        denoising = ~state.done & ~verifying

        canvas = self.drafter.canvas(model, state)
        tokens = jnp.where(verifying[:, None], jnp.where(known, state.uncached(size), draft.argmax), canvas)
        block = Block.decoder(tokens, state.cached, draft.conditioning).encoding_where(verifying)
        output, cache = model.forward(params, block, state.cache), state.cache

        def redraft(state: State) -> State:
            state, stops, visit = self.drafter.denoise(model, params, state, canvas, output.hidden, denoising)
            state = state.count_steps(visit.number, denoising.astype(jnp.int32))
            return state.replace(draft=state.draft.replace(ready=draft.ready | stops | (denoising & draft.refuted)))

        state = jax.lax.cond(denoising.any(), redraft, lambda state: state, state.replace(cache=()))
        before = state.length
        state = self._verify(model, params, state, tokens, output.hidden, width, verifying)

        is_whole = verifying & (state.length > state.cached + width)  # Every token that the pass read was right.
        count = jnp.where(is_whole, width, 0)
        draft = state.draft.replace(ready=state.draft.ready & ~verifying, refuted=state.draft.refuted | verifying)
        return state.replace(
            cache=commit(cache, output.kv, count),
            cached=state.cached + count,
            draft=where_rows(is_whole, Draft.blank(model, len(count)), draft),
            verifications=state.verifications + (state.length > before),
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

        def extend(carry: tuple[State, Array]) -> tuple[State, Array]:
            state, going = carry
            places = (state.length - 1 - state.cached)[:, None] + offsets  # Each predicts the token after it.
            logits = model.logits(params, jnp.take_along_axis(hidden, places[..., None], 1, mode="clip"))
            keys = jax.vmap(lambda offset: state.keys(Purpose.SAMPLE, state.reply_length + offset), out_axes=1)(offsets)
            chosen = jax.vmap(self.verifier.choose, 1, 1)(logits, keys)
            agrees = (chosen == jnp.take_along_axis(tokens, places + 1, 1, mode="clip")) & (places + 1 < width[:, None])
            taken = going[:, None] & (offsets <= agrees.cumprod(1).sum(1, keepdims=True))
            failed = state.failed | (taken & ~jnp.isfinite(logits).all(-1)).any(1)
            state = state.append(chosen, taken, self.verifier.stop_tokens).replace(failed=failed)
            return state, going & agrees.all(1) & ~state.done

        reaches_the_end = state.length <= state.cached + width
        return jax.lax.while_loop(lambda carry: carry[1].any(), extend, (state, rows & reaches_the_end))[0]
