"""What the two samplers of a shifted model share: a pass over encoder tokens and canvases, and reading its head.

Every slot of such a pass predicts the token after its own position, whether it holds a token or noise.
"""

from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.diffusion import Corruption, Uniform
from diffusiongemma_jax.diffusion.corruptions import build_corruption
from diffusiongemma_jax.diffusion.keys import Purpose
from diffusiongemma_jax.kernels.belief import argmax
from diffusiongemma_jax.model import ModelConfig, Transformer
from diffusiongemma_jax.sampling.autoregressive import Autoregressive
from diffusiongemma_jax.sampling.sampler import Sampler
from diffusiongemma_jax.sampling.state import Draft, State, TokenScores


class Predictions(NamedTuple):
    """The token that each slot predicts."""

    tokens: Int[Array, "batch slots"]
    scores: TokenScores  # at temperature 1; NaN if the logits are not finite

    @property
    def probability(self) -> Float[Array, "batch slots"]:
        return jnp.exp(self.scores.log_prob)

    def at(self, slots: Int[Array, "batch n"]) -> "Predictions":
        """Those of `slots`. Past the end they mean nothing."""
        return jax.tree.map(lambda array: jnp.take_along_axis(array, slots, 1, mode="clip"), self)


class ShiftedSampler(Sampler):
    """A sampler whose every pass has `pass_tokens` slots, and adds at least one token to each live reply."""

    chooser: Autoregressive = flax.struct.field(default_factory=Autoregressive)  # draws each slot's token
    corruption: Corruption = flax.struct.field(default_factory=Uniform)
    pass_tokens: int = flax.struct.field(pytree_node=False, default=SamplerSettings.pass_tokens)

    options = Autoregressive.options | {"pass_tokens", "max_steps"}  # A draft is one step, and so within any budget.
    held_back = 1  # The prompt's last token gives the reply's first.
    follows_grammar = True

    @classmethod
    def class_for(cls, config: ModelConfig) -> type[Sampler]:
        if not config.shifted:
            raise UsageError(f"{cls.__name__} applies only to a shifted model, such as `convert` makes.")
        return cls

    @classmethod
    def fields_from(cls, settings: SamplerSettings, config: ModelConfig) -> dict[str, Any]:
        chooser = Autoregressive(**Autoregressive.fields_from(settings, config))
        return {"chooser": chooser, "corruption": build_corruption(settings), "pass_tokens": settings.pass_tokens}

    @property
    def final_tokens(self) -> tuple[int, ...]:
        return self.chooser.stop_tokens or self.stop_tokens

    def _predict(
        self,
        state: State,
        logits: Float[Array, "batch slots vocab"],
        positions: Int[Array, "batch slots"],
        masks: Int[Array, "#batch slots"],
        drafted: Int[Array, "batch slots n"] | None = None,
    ) -> Predictions:
        """Chooses the token after each of `positions` as AR mode would, with AR mode's key.

        The shared key couples a canvas's draw to AR's, so the two agree far more often than independent draws would.
        `masks` and `drafted` are those of `Autoregressive.steer`.
        """

        def sample_slot(logits: Array, position: Array) -> Array:
            return self.chooser.sample(logits, state.keys(Purpose.SAMPLE, position + 1 - state.requests.prompt_length))

        sample = jax.vmap(sample_slot, 1, 1)
        steered = self.chooser.steer(logits, state, masks, drafted)
        samples = jnp.any(self.chooser.temperature > 0)
        tokens = jax.lax.cond(samples, lambda: sample(steered, positions), lambda: argmax(steered))
        return Predictions(tokens, TokenScores.of(logits, tokens))

    def _noise(self, model: Transformer, state: State) -> Int[Array, "batch canvas"]:
        """Fresh for each pass. A shorter canvas takes the start of it."""
        keys = state.keys(Purpose.NOISE, state.reply_length)
        return jax.vmap(lambda key: self.corruption.noise(key, (state.canvas_length,), model.config.vocab_size))(keys)

    def _append(self, state: State, predicted: Predictions, accepted: Bool[Array, "batch slots"]) -> State:
        """Adds each row's `accepted` prefix to its reply, and counts the pass."""
        generating = accepted[:, 0]
        failed = state.failed | (generating & jnp.isnan(predicted.scores.confidence).any(1))
        counted = state.count_pass(state.canvas_length, generating).replace(failed=failed)
        return counted.append(predicted.tokens, accepted, self.final_tokens, predicted.scores)


def prompt_left(state: State) -> Int[Array, "batch"]:
    """The tokens that `prefill` would have encoded. A row that has any encodes them before it generates."""
    return jnp.maximum(state.requests.prompt_length - 1 - state.cached, 0)


def with_guesses(draft: Draft, guesses: Predictions, made: Bool[Array, "batch canvas"], rows: Array) -> Draft:
    """Gives `rows` a new draft of the tokens that follow their replies. It is −1 where no guess was `made`."""
    made &= rows[:, None]
    return draft.replace(
        steps=draft.steps + rows,
        argmax=jnp.where(made, guesses.tokens, -1),
        confidence=jnp.where(made, guesses.probability, 0),
    )
