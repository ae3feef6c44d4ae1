"""Block diffusion: the reply is denoised one canvas at a time (DiffusionGemma Technical Report, arXiv 2608.00146)."""

from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.diffusion import Corruption, Uniform
from diffusiongemma_jax.diffusion.corruptions import build_corruption
from diffusiongemma_jax.diffusion.keys import Purpose
from diffusiongemma_jax.kernels.belief import Ban, Belief
from diffusiongemma_jax.model import Block, ModelConfig, Params, Transformer, commit
from diffusiongemma_jax.sampling.acceptance import EntropyBound
from diffusiongemma_jax.sampling.rules import AcceptRule, ConfidentAndStable, Decision, Step, StopRule, build_rule
from diffusiongemma_jax.sampling.sampler import Sampler
from diffusiongemma_jax.sampling.sliding import SlidingDiffusion
from diffusiongemma_jax.sampling.state import UNSCORED, Draft, State, TokenScores, where_rows


class Transition(NamedTuple):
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
    def idle(cls, model: Transformer, rows: int) -> "Transition":
        """The record of `rows` that did not denoise."""
        count = jnp.zeros(rows, jnp.int32)
        real = jnp.zeros(rows, jnp.float32)
        tokens = jnp.zeros((rows, model.config.canvas_length), jnp.int32)
        vectors = jnp.zeros((*tokens.shape, model.config.width), model.dtype)
        return cls(count, count, tokens, vectors, vectors, real, tokens, tokens > 0, real)


@register("sampler", "diffusion")
class Diffusion(Sampler):
    """Block diffusion. A canvas starts as noise; each step accepts some samples, and re-noises the other positions.

    Once the stop rule says so, or after `max_steps`, the canvas's argmax joins the reply. For a denoising sampler of
    your own, subclass it and override `init_canvas`, `decide` and perhaps `is_finished`. They see one canvas.
    """

    stop_tokens: tuple[int, ...] = ()
    accept: AcceptRule = flax.struct.field(default_factory=EntropyBound)
    stop: StopRule = flax.struct.field(default_factory=ConfidentAndStable)
    max_steps: int = SamplerSettings.max_steps
    temperature_start: float = SamplerSettings.temperature_start
    temperature_end: float = SamplerSettings.temperature_end
    corruption: Corruption = flax.struct.field(default_factory=Uniform)

    options = frozenset(
        {"accept", "accept_args", "entropy_bound", "stop", "stop_args", "stop_entropy"}
        | {"max_steps", "temperature_start", "temperature_end", "fixed"}
    )
    follows_grammar = True

    def init_canvas(self, length: int) -> Any:
        """The carry with which each canvas of `length` tokens starts: any pytree of arrays."""
        return None

    def decide(self, carry: Any, belief: Belief, step: Step, key: PRNGKeyArray) -> tuple[Decision, Any]:
        """One step's decision, and the carry for the next step. By default it is the acceptance rule's."""
        return self.accept(belief, step, key), carry

    def is_finished(self, carry: Any, belief: Belief, step: Step) -> Bool[Array, ""]:
        """Whether the canvas is finished, given the carry that `decide` returned. By default the stop rule says."""
        return self.stop(belief, step)

    @classmethod
    def class_for(cls, config: ModelConfig) -> type[Sampler]:
        if config.shifted and cls is not Diffusion:
            raise UsageError(f"{cls.__name__} does not apply to a shifted model, which accepts tokens from the left.")
        return SlidingDiffusion if config.shifted else cls

    @classmethod
    def fields_from(cls, settings: SamplerSettings, config: ModelConfig) -> dict[str, Any]:
        return {
            "accept": build_rule("accept", settings),
            "stop": build_rule("stop", settings),
            "max_steps": settings.max_steps,
            "temperature_start": settings.temperature_start,
            "temperature_end": settings.temperature_end,
            "corruption": build_corruption(settings),
        }

    def furthest(self, state: State) -> Int[Array, "batch"]:
        return state.requests.limit

    def init_carry(self, model: Transformer, state: State) -> Any:
        carry = self.init_canvas(model.config.canvas_length)
        return jax.tree.map(lambda x: jnp.full((len(state.length), *jnp.shape(x)), x, jnp.result_type(x)), carry)

    def step(self, model: Transformer, params: Params, state: State) -> State:
        """One forward pass. A row whose cache lacks some of its tokens encodes them, and the others denoise."""
        return self.step_and_record(model, params, state)[0]

    def step_and_record(self, model: Transformer, params: Params, state: State) -> tuple[State, Transition]:
        """`step`, with a record of it for rollouts. Where that is not read, it compiles to nothing."""
        length = model.config.canvas_length
        # Under a grammar, a reply may end inside its canvas. That part is pinned, and waits to be encoded.
        start = state.length if state.allowed is None else state.length - state.reply_length % length
        encoding = ~state.done & (state.cached < start)
        denoising = ~state.done & ~encoding

        canvas = self.canvas(model, state)
        tokens = jnp.where(encoding[:, None], state.uncached(length), canvas)
        block = Block.decoder(tokens, state.cached, state.draft.conditioning).encoding_where(encoding)
        count = jnp.where(encoding, jnp.minimum(start - state.cached, length), 0)
        state, hidden = self._forward(model, params, state, block, count)
        cache = state.cache

        def denoise(state: State) -> tuple[State, Transition]:
            state, finished, transition = self.denoise(model, params, state, canvas, hidden, denoising)
            # Stopped or out of steps, a canvas is its last argmax, and never the re-noised tokens.
            tokens, taken, scores = _proposal(state, finished)
            state = state.count_steps(transition.number, finished * transition.step)
            state = state.append(tokens, taken, self.stop_tokens, scores)
            return self.new_canvas(model, state, finished), transition

        # The head is most of a step's work, and a pass that only encodes has no use for it.
        state, transition = jax.lax.cond(
            denoising.any(),
            denoise,
            lambda state: (state, Transition.idle(model, len(denoising))),
            state.replace(cache=()),
        )
        return state.replace(cache=cache, cached=state.cached + count), transition

    def _forward(
        self, model: Transformer, params: Params, state: State, block: Block, count: Int[Array, "batch"]
    ) -> tuple[State, Float[Array, "batch canvas width"]]:
        """The hidden states of `block`, of which each row's first `count` tokens join its cache."""
        output = model.forward(params, block, state.cache)
        # Most passes only denoise, and writing nothing would still be several launches a layer.
        cache = jax.lax.cond(count.any(), commit, lambda cache, *_: cache, state.cache, output.kv, count)
        return state.replace(cache=cache), output.hidden

    def new_canvas(self, model: Transformer, state: State, rows: Bool[Array, "batch"]) -> State:
        """Gives `rows` a blank draft, and the carry that a canvas starts with."""
        draft = where_rows(rows, Draft.blank(model, len(rows)), state.draft)
        return state.replace(draft=draft, carry=where_rows(rows, self.init_carry(model, state), state.carry))

    def temperature(self, steps_taken: Int[Array, "..."]) -> Float[Array, "..."]:
        """Falls linearly from `temperature_start`, and would reach `temperature_end` after `max_steps`."""
        time = 1 - jnp.minimum(steps_taken, self.max_steps - 1) / self.max_steps
        return self.temperature_end + (self.temperature_start - self.temperature_end) * time

    def canvas(self, model: Transformer, state: State) -> Int[Array, "batch canvas"]:
        """What the next denoising step reads."""
        length = model.config.canvas_length
        keys = state.keys(Purpose.NOISE, state.reply_length // length, state.draft.steps)
        noise = jax.vmap(lambda key: self.corruption.noise(key, (length,), model.config.vocab_size))(keys)
        given, pinned = state.given(length)
        return jnp.where(pinned, given, jnp.where(state.draft.held, state.draft.tokens, noise))

    def belief(self, model: Transformer, params: Params, state: State, canvas: Array, hidden: Array) -> Belief:
        """Every row's belief, from the decoder's output for `canvas`. Override it to guide or constrain the model."""
        length = model.config.canvas_length
        temperature = self.temperature(state.draft.steps).astype(jnp.float32)
        keys = state.keys(Purpose.SAMPLE, state.reply_length // length, state.draft.steps)
        return model.belief(params, hidden, temperature, keys, self._ban(state, model.config.vocab_size), canvas)

    def _ban(self, state: State, vocab_size: int) -> Ban | None:
        """No stop token comes before a fixed one. A grammar says what may come at the first place that is open."""
        length = state.canvas_length
        gaps = state.gaps(length)
        is_stop = jnp.isin(jnp.arange(vocab_size), jnp.array(self.stop_tokens, int))
        if state.allowed is None:
            return None if gaps is None else Ban(is_stop, gaps)
        rows = state.allowed.rows[:, None]
        allowed = state.allowed.at(jnp.zeros((1, 1), jnp.int32), vocab_size)[:, 0]
        is_next = jnp.arange(length) == (state.reply_length % length)[:, None]
        return Ban(jnp.where(rows, ~allowed, is_stop), jnp.where(rows, is_next, False if gaps is None else gaps))

    def denoise(
        self, model: Transformer, params: Params, state: State, canvas: Array, hidden: Array, rows: Bool[Array, "batch"]
    ) -> tuple[State, Bool[Array, "batch"], Transition]:
        """Moves the drafts of `rows` one step on from the decoder's output, and says which are finished."""
        number = state.reply_length // model.config.canvas_length
        belief = self.belief(model, params, state, canvas, hidden)
        _, pinned = state.given(model.config.canvas_length)
        keys = state.keys(Purpose.ACCEPT, number, state.draft.steps)
        each_canvas = jax.vmap(lambda *row: self._denoise_canvas(model.config.vocab_size, *row))
        after = each_canvas(state.draft, state.carry, belief, canvas, pinned, keys, _hurried(state))
        transition = Transition(
            number=number,
            step=after.draft.steps,
            canvas=canvas,
            conditioning=state.draft.conditioning.astype(model.dtype),
            hidden=hidden,
            temperature=self.temperature(state.draft.steps).astype(jnp.float32),
            outcome=jnp.where(after.finished[:, None], after.belief.argmax, after.belief.sample),
            acted=after.sampled & ~after.finished[:, None],
            entropy=after.belief.entropy.mean(1),
        )
        state = state.replace(
            draft=where_rows(rows, after.draft, state.draft),
            carry=where_rows(rows, after.carry, state.carry),
            failed=state.failed | (rows & ~jnp.isfinite(belief.entropy).all(1)),
        )
        return state, rows & after.finished, where_rows(rows, transition, Transition.idle(model, len(rows)))

    def _denoise_canvas(
        self,
        vocab_size: int,
        draft: Draft,
        carry: Any,
        predicted: Belief,
        canvas: Array,
        pinned: Array,
        key: Array,
        is_last: Array,
    ) -> "_Denoised":
        max_steps = jnp.asarray(self.max_steps)
        number = jnp.minimum(draft.steps + 1, max_steps)  # Hybrid mode's later drafts repeat the last step.
        step = Step(number, max_steps, draft.argmax, canvas, self.corruption, vocab_size, pinned, draft.held & ~pinned)
        belief = predicted.certain_of(canvas, step.settled)
        decided = self.decide(carry, belief, step, key)
        if isinstance(decided, Decision):
            raise UsageError("decide must return (decision, carry), and not the decision alone.")
        decision, next_carry = decided
        if _shapes(next_carry) != _shapes(carry):
            raise UsageError(f"decide returned the carry {_shapes(next_carry)}, but init_canvas gave {_shapes(carry)}.")

        remasked = jnp.zeros_like(pinned) if decision.remask is None else decision.remask & ~pinned
        accepted = decision.accept & ~step.settled & ~remasked
        tokens = jnp.where(accepted, belief.sample if decision.tokens is None else decision.tokens, canvas)
        with jax.named_scope("stop_rule"):  # to find it in HLO and in profiles
            stops = self.is_finished(next_carry, belief, step)
            if jnp.ndim(stops):
                raise UsageError("A stop rule, and is_finished, must return one Boolean. Use .all() or .any().")
            finished = (stops & ~remasked.any()) | (number >= max_steps) | is_last
        draft = Draft(
            steps=draft.steps + 1,
            tokens=tokens,
            held=(accepted | decision.keep | step.settled) & ~remasked,
            argmax=belief.argmax,
            conditioning=belief.embedding,
            confidence=jnp.exp(belief.top_log_probs[:, 0]),
            scores=_scores(jnp.where(finished, belief.argmax, tokens), predicted, step, draft.scores),
        )
        return _Denoised(draft, next_carry, belief, accepted & (tokens == belief.sample), finished)


class _Denoised(NamedTuple):
    draft: Draft
    carry: Any
    belief: Belief
    sampled: Array  # where the belief's sample was accepted
    finished: Array


def _hurried(state: State) -> Bool[Array, "batch"]:
    """Where a grammar has sent a canvas back until it has cost a step for each of its tokens.

    The rest is then written from the left, in attempts of one step. So a canvas of C tokens takes at most
    `max_steps` + 2C steps.
    """
    if state.allowed is None:
        return jnp.zeros_like(state.stopped)
    spent = jnp.take_along_axis(state.steps, (state.reply_length // state.canvas_length)[:, None], 1, mode="clip")
    return state.allowed.rows & (spent[:, 0] >= state.canvas_length)


def _proposal(state: State, finished: Bool[Array, "batch"]) -> tuple[Int[Array, "batch canvas"], Array, TokenScores]:
    """What finished canvases add to their replies: the tokens, which of them are taken, and their scores."""
    draft = state.draft
    if state.allowed is None:
        return draft.argmax, finished, draft.scores
    offsets = jnp.arange(state.canvas_length)
    places = (state.reply_length % state.canvas_length)[:, None] + offsets

    def rest(array: Array) -> Array:
        return jnp.take_along_axis(array, places, 1, mode="clip")

    # One step says little of the far tokens, so after the first it is trusted only where the rule accepted them.
    is_sure = ~_hurried(state)[:, None] | (offsets == 0) | rest(draft.held & (draft.tokens == draft.argmax))
    taken = finished[:, None] & (places < state.canvas_length) & is_sure.cumprod(1).astype(bool)
    return rest(draft.argmax), taken, jax.tree.map(rest, draft.scores)


def _scores(tokens: Int[Array, "canvas"], belief: Belief, step: Step, earlier: TokenScores) -> TokenScores:
    """A token keeps the scores of the step that put it on the canvas: later steps read it, and mostly copy it."""
    assert belief.canvas_log_prob is not None
    top = belief.top_log_probs[:, 0]
    known = [tokens == belief.argmax, tokens == belief.sample, tokens == step.canvas]
    log_prob = jnp.select(known, [top, belief.sample_log_prob, belief.canvas_log_prob], UNSCORED)
    now = TokenScores(jnp.where(step.pinned, 0, log_prob), jnp.where(step.pinned, 1, jnp.exp(top)))
    stays = step.accepted & (tokens == step.canvas) & (earlier.log_prob != UNSCORED)
    return where_rows(stays, earlier, now)


def _shapes(carry: Any) -> Any:
    return jax.tree.map(lambda x: f"{jnp.result_type(x)}{list(jnp.shape(x))}", carry)
