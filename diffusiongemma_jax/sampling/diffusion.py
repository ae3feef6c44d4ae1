"""The denoising step (DiffusionGemma Technical Report, arXiv 2608.00146)."""

from typing import Any, ClassVar, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from diffusiongemma_jax.diffusion import Corruption, Uniform
from diffusiongemma_jax.diffusion.keys import Purpose
from diffusiongemma_jax.diffusion.pytrees import classes_field, classes_in
from diffusiongemma_jax.kernels.belief import Ban, Belief
from diffusiongemma_jax.model import Block, Transformer, commit
from diffusiongemma_jax.model.transformer import Params
from diffusiongemma_jax.sampling.acceptance import EntropyBound
from diffusiongemma_jax.sampling.rules import AcceptRule, ConfidentAndStable, Step, StopRule
from diffusiongemma_jax.sampling.state import Draft, State, where_rows


class Visit(NamedTuple):
    """What each row's denoising step read and did. It is all zeros in a row that did not denoise."""

    number: Int[Array, "*rows"]  # the canvas's, from 0
    step: Int[Array, "*rows"]  # from 1
    canvas: Int[Array, "*rows canvas"]
    conditioning: Float[Array, "*rows canvas width"]
    hidden: Float[Array, "*rows canvas width"]  # from which the head gives the chance that any token had
    temperature: Float[Array, "*rows"]
    outcome: Int[Array, "*rows canvas"]  # a sample at every position; at a canvas's last step, the argmax
    acted: Bool[Array, "*rows canvas"]  # where the sample went on to the next step
    entropy: Float[Array, "*rows"]  # the mean over positions

    @classmethod
    def idle(cls, model: Transformer, rows: int) -> "Visit":
        shape = (rows, model.config.canvas_length)
        count, tokens, real = jnp.zeros(rows, jnp.int32), jnp.zeros(shape, jnp.int32), jnp.zeros(rows, jnp.float32)
        vectors = jnp.zeros((*shape, model.config.width), model.dtype)
        return cls(count, count, tokens, vectors, vectors, real, tokens, tokens > 0, real)


@flax.struct.dataclass
class Diffusion:
    stop_tokens: tuple[int, ...] = ()
    accept: AcceptRule = flax.struct.field(default_factory=EntropyBound)
    stop: StopRule = flax.struct.field(default_factory=ConfidentAndStable)
    max_steps: int = 48
    temperature_start: float = 0.8
    temperature_end: float = 0.4
    corruption: Corruption = flax.struct.field(default_factory=Uniform)
    _classes: tuple[type, ...] = classes_field()

    held_back: ClassVar[int] = 0  # prompt tokens that `prefill` leaves for `step`

    def __post_init__(self) -> None:
        object.__setattr__(self, "_classes", classes_in(self.accept, self.stop, self.corruption))

    def step(self, model: Transformer, params: Params, state: State) -> State:
        """One forward pass. A row whose cache lacks some of its tokens encodes them, and the others denoise."""
        return self.visit(model, params, state)[0]

    def visit(self, model: Transformer, params: Params, state: State) -> tuple[State, Visit]:
        """`step`, with a record of it for rollouts. Where that is not read, it compiles to nothing."""
        length = model.config.canvas_length
        encoding = ~state.done & (state.cached < state.length)
        denoising = ~state.done & ~encoding

        canvas = self.canvas(model, state)
        tokens = jnp.where(encoding[:, None], state.uncached(length), canvas)
        block = Block.decoder(tokens, state.cached, state.draft.conditioning).encoding_where(encoding)
        output = model.forward(params, block, state.cache)

        count = jnp.where(encoding, jnp.minimum(state.length - state.cached, length), 0)
        # Most passes only denoise, and writing nothing would still be several launches a layer.
        cache = jax.lax.cond(encoding.any(), commit, lambda cache, *_: cache, state.cache, output.kv, count)

        def denoise(state: State) -> tuple[State, Visit]:
            state, finished, visit = self.denoise(model, params, state, canvas, output.hidden, denoising)
            # Stopped or out of steps, a canvas is its last argmax, and never the re-noised tokens.
            state = state.count_steps(visit.number, finished * visit.step)
            state = state.append(state.draft.argmax, finished, self.stop_tokens)
            return state.replace(draft=where_rows(finished, Draft.blank(model, len(finished)), state.draft)), visit

        # The head is most of a step's work, and a pass that only encodes has no use for it.
        state, visit = jax.lax.cond(
            denoising.any(), denoise, lambda state: (state, Visit.idle(model, len(denoising))), state.replace(cache=())
        )
        return state.replace(cache=cache, cached=state.cached + count), visit

    def temperature(self, steps_taken: Int[Array, "..."]) -> Float[Array, "..."]:
        time = 1 - jnp.minimum(steps_taken, self.max_steps - 1) / self.max_steps
        return self.temperature_end + (self.temperature_start - self.temperature_end) * time

    def canvas(self, model: Transformer, state: State) -> Int[Array, "batch canvas"]:
        """What the next denoising step reads."""
        length = model.config.canvas_length
        keys = state.keys(Purpose.NOISE, state.reply_length // length, state.draft.steps)
        noise = jax.vmap(lambda key: self.corruption.noise(key, (length,), model.config.vocab_size))(keys)
        given, pinned = state.given(length)
        return jnp.where(pinned, given, jnp.where(state.draft.held, state.draft.tokens, noise))

    def denoise(
        self,
        model: Transformer,
        params: Params,
        state: State,
        canvas: Int[Array, "batch canvas"],
        hidden: Float[Array, "batch canvas width"],
        rows: Bool[Array, "batch"],
    ) -> tuple[State, Bool[Array, "batch"], Visit]:
        """Moves the drafts of `rows` one step on from the decoder's output, and says which are finished."""
        size, vocab_size = model.config.canvas_length, model.config.vocab_size
        number, taken = state.reply_length // size, state.draft.steps
        temperature, gaps = self.temperature(taken).astype(jnp.float32), state.gaps(size)
        ban = None if gaps is None else Ban(jnp.isin(jnp.arange(vocab_size), jnp.array(self.stop_tokens, int)), gaps)
        belief = model.belief(params, hidden, temperature, state.keys(Purpose.SAMPLE, number, taken), ban)
        failed, (_, pinned) = rows & ~jnp.isfinite(belief.entropy).all(1), state.given(size)
        settled = pinned | self.corruption.is_settled(canvas)
        belief = belief.certain_of(canvas, settled)

        def decide(belief: Belief, taken: Array, argmax: Array, canvas: Array, pinned: Array, key: Array) -> Any:
            most = jnp.asarray(self.max_steps)  # Hybrid mode's later drafts pass it, and repeat the last step.
            step = Step(jnp.minimum(taken + 1, most), most, argmax, canvas, self.corruption, vocab_size, pinned)
            with jax.named_scope("stop_rule"):  # to find it in HLO and in profiles
                stops = self.stop(belief, step) | (step.number >= most)
            return self.accept(belief, step, key), stops

        keys = state.keys(Purpose.ACCEPT, number, taken)
        decision, stops = jax.vmap(decide)(belief, taken, state.draft.argmax, canvas, pinned, keys)
        finished, accepted = rows & stops, decision.accept & ~settled

        draft = state.draft.replace(
            steps=taken + 1,
            tokens=jnp.where(accepted, belief.sample, canvas),
            held=accepted | decision.keep | settled,
            argmax=belief.argmax,
            conditioning=belief.embedding,
            confidence=jnp.exp(belief.top_log_probs[..., 0]),
        )
        visit = Visit(
            number=number,
            step=taken + 1,
            canvas=canvas,
            conditioning=state.draft.conditioning.astype(model.dtype),
            hidden=hidden,
            temperature=temperature,
            outcome=jnp.where(finished[:, None], belief.argmax, belief.sample),
            acted=accepted & ~finished[:, None],
            entropy=belief.entropy.mean(1),
        )
        state = state.replace(draft=where_rows(rows, draft, state.draft), failed=state.failed | failed)
        return state, finished, where_rows(rows, visit, Visit.idle(model, len(rows)))
