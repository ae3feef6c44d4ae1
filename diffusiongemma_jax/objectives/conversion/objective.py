"""`objective=convert`: packed batches with a growing canvas, held-out scores, and the choice of a sampler."""

import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.core.settings import LoraSettings, Settings
from diffusiongemma_jax.data.batches import Row
from diffusiongemma_jax.data.packing import PackedBatch, Packing, pack
from diffusiongemma_jax.diffusion import Corruption
from diffusiongemma_jax.lm import LanguageModel
from diffusiongemma_jax.model import Params, Transformer
from diffusiongemma_jax.objectives.context import TrainStep
from diffusiongemma_jax.objectives.conversion import modes
from diffusiongemma_jax.objectives.conversion.data import ConversionData, holds_replies
from diffusiongemma_jax.objectives.conversion.loss import Conversion, encode, next_token_losses, parent_kl
from diffusiongemma_jax.objectives.conversion.parent import Parent
from diffusiongemma_jax.objectives.denoising import Metrics, Totals
from diffusiongemma_jax.objectives.heldout import SHOWN_PROMPTS, split_rows
from diffusiongemma_jax.objectives.objective import Objective
from diffusiongemma_jax.objectives.workload import Passes, Workload

_FREE_TEXT_TOKENS = 32
_FREE_TEXTS = 256
_HELDOUT_FREE_TEXTS = 32

log = logging.getLogger(__name__)


@register("objective", "convert")
@dataclass
class ConvertObjective(Objective):
    """The `Conversion` loss, by LoRA on an AR parent. docs/conversion.md describes it."""

    config_keys = ("convert.",)
    trains_shifted = True

    def configure(self, settings: Settings) -> Settings:
        """Decides whose replies are learnt, and what follows from that."""
        if not settings.init:
            raise UsageError("convert teaches an AR model to denoise. Give one with --config.init=SRC.")
        replies = settings.convert.replies
        if replies == "auto":
            replies = "data" if holds_replies(settings) else "parent"
        settings = replace(settings, convert=replace(settings.convert, replies=replies))
        if replies == "data":  # Its settings are chosen, and its accuracy told, for greedy replies.
            greedy = {"mode": "diffusion", "temperature": 0.0, "top_k": 0, "top_p": 1.0}
            return replace(settings, sampler=greedy | settings.sampler)
        if settings.lora.targets not in ((), LoraSettings().targets):
            raise UsageError("lora.targets does not apply when the parent writes the replies. Leave it at its default.")
        # No adapter acts on the encoder, so AR mode cannot change, and hybrid mode gives the parent's own replies.
        return replace(settings, lora=replace(settings.lora, targets=()), sampler={"mode": "hybrid"} | settings.sampler)

    def make_data(self) -> ConversionData:
        data = ConversionData(self.context)
        data.reads = "examples" if self.context.settings.convert.replies == "data" else "prompts"
        return data

    def setup(self) -> None:
        options = self.context.settings.convert
        self._trains_encoder = options.replies == "data"
        self._check_settings()
        self.conversion = Conversion(self.context.corruption, self._trains_encoder, options.loss, options.kl_weight)
        self._free_text: np.ndarray | None = None
        self._rows: Iterator[Row] | None = None

    def batches(self, items: int, step: TrainStep) -> list[PackedBatch]:
        settings = self.context.settings
        if self._rows is None:
            self._answer(step.params())
            self._rows = itertools.islice(self.data.rows(), items, None)
        rows = list(itertools.islice(self._rows, settings.train.batch_size))
        batch = self._pack(rows, self.data.packing, step)
        step.metrics |= {"tokens": int(batch.is_predictor.sum()), "canvas_length": self._canvas_length(step)}
        step.passes += self._passes(batch, remat=False)
        return [batch]

    def totals(self, batch: PackedBatch) -> Totals:
        return self.conversion.totals(batch)

    def loss(
        self, params: Params, model: Transformer, batch: Any, totals: Totals, key: PRNGKeyArray, reference: Any
    ) -> tuple[Array, Metrics]:
        return self.conversion.loss(params, model, batch, totals, key)

    def evaluate(self, lm: LanguageModel) -> dict[str, float]:
        """Teacher-forced, with the same canvases every time. Two replies in each mode are shown too."""
        self._answer(lm.params)
        packing = self.data.packing
        rows = list(packing.rows(self.data.heldout)) or [()]
        rows += [()] * (-len(rows) % self.data.eval_batch_size)
        no_text = np.zeros((len(rows), 0), np.int32)
        whole = pack(rows, packing, packing.row_targets, lm.config.canvas_length, no_text, np.random.default_rng(0))
        parts = split_rows(whole, self.data.eval_batch_size)
        losses = jax.device_get([_losses(lm.model, lm.params, self.conversion.corruption, part) for part in parts])
        next_token, canvas = (np.concatenate(each) for each in zip(*losses, strict=True))
        in_first_slot = whole.in_canvas & (whole.canvas_places == whole.canvas_starts)
        scores = {
            "loss": canvas[whole.in_canvas].sum() / max(1, whole.in_canvas.sum()),
            "first_slot_loss": canvas[in_first_slot].sum() / max(1, in_first_slot.sum()),
            "encoder_loss": next_token.sum() / max(1, whole.is_predictor.sum()),
        }
        if self._trains_encoder:
            scores["parent_kl"] = self._forgotten(lm)
        modes.show_replies(lm, self.data.heldout[:SHOWN_PROMPTS])
        return scores

    def rank(self, scores: Mapping[str, float]) -> tuple[float, ...]:
        return (-scores["loss"] - scores["encoder_loss"],)

    def finish(self, lm: LanguageModel) -> dict[str, Any]:
        """Chooses the sampler's settings on the held-out examples, and prints how each mode does on them."""
        settings = self.context.settings
        if not self.data.heldout:
            log.info("Nothing is held out to choose a confidence on, so the default mode is hybrid, which is lossless.")
            return {"mode": "hybrid"}
        self._answer(lm.params)
        scorer = modes.Scorer(lm, self.data.heldout, self.data.task, self.data.problems)
        chosen = {}
        if self._trains_encoder and "confidence" not in settings.sampler:
            chosen = scorer.choose(settings.convert.tolerance)
        confidence = chosen.get("confidence", lm.sampler_defaults.confidence)
        log.info(scorer.table(confidence, "right" if self._trains_encoder or self.data.task else "as the parent"))
        if self._trains_encoder:
            log.info(f"Forgotten: AR loss on free text of the parent's rose by {self._forgotten(lm):.2f} nats a token.")
        elif settings.lora.quantize != "none":
            log.info(f"Forgotten: nothing. AR mode has the parent's weights, in {settings.lora.quantize}.")
        else:
            log.info("Forgotten: nothing. AR mode has the parent's weights.")
        return chosen

    def abstract_batch(self, step: TrainStep) -> PackedBatch:
        """Rows of `convert.row_tokens`, in which every token may be a reply's."""
        settings = self.context.settings
        length = settings.convert.row_tokens
        packing = Packing((), length, length, examples=0, reply_tokens=0, longest_prompt=0, longest_reply=0)
        return self._pack([()] * settings.train.batch_size, packing, step)

    def workload(self, params: Params, batch: PackedBatch) -> Workload:
        rows, length = batch.tokens.shape
        noisy = batch.canvas_places.shape[1]
        return Workload(
            f"conversion on {rows} × ({length:,} + {noisy:,} tokens)",
            passes=self._passes(batch, self.context.settings.train.remat),
            advice=["Lower convert.row_tokens or convert.canvas_tokens."],
        )

    def _passes(self, batch: PackedBatch, remat: bool) -> list[Passes]:
        rows, length = batch.tokens.shape
        noisy = batch.canvas_places.shape[1]
        trained = 2 + remat  # The matrices are frozen, so a backward pass costs one more.
        return [
            Passes(rows * length, length, trained if self._trains_encoder else 1, 2 * self._trains_encoder),
            Passes(rows * noisy, length + noisy, trained, 2),
            Passes(batch.parent_text.size, batch.parent_text.shape[1], trained + 1, 3),
        ]

    def _check_settings(self) -> None:
        context = self.context
        settings = context.settings
        if context.init and context.init.denoises and not context.init.config.shifted:
            raise UsageError(f"{settings.init} can already denoise. Tune it with --config=sft.")
        if not context.model.config.shifted:
            raise UsageError("objective=convert trains a shifted model. Set model.shifted=True.")
        if not settings.lora.rank:
            raise UsageError("convert leaves the parent's weights frozen, so lora.rank must be above 0.")
        if self._trains_encoder:
            context.refuse_idle("to data with replies", "convert.parent_")
            return
        if not settings.convert.canvas_tokens:
            raise UsageError("The parent's replies train only the canvas, so convert.canvas_tokens must be above 0.")
        idle = ("convert.kl_weight", "convert.tolerance", "lora.rank", "lora.alpha")
        context.refuse_idle("when the parent writes the replies, and AR mode is not trained", *idle)

    def _pack(self, rows: list[Row], packing: Packing, step: TrainStep) -> PackedBatch:
        options = self.context.settings.convert
        if not (self._trains_encoder and options.kl_weight):
            text = np.zeros((len(rows), 0), np.int32)
        elif step.number == 1:  # The adapters are still zero, so the KL has no gradient, and no text is waited for.
            text = np.zeros((len(rows), _FREE_TEXT_TOKENS), np.int32)
        else:
            text = self._written_by_parent(step.params)[step.rng.integers(_FREE_TEXTS, size=len(rows))]
        return pack(rows, packing, options.canvas_tokens, self._canvas_length(step), text, step.rng, options.decay)

    def _canvas_length(self, step: TrainStep) -> int:
        """Short canvases come first: a slot is of no use until those before it are right."""
        last = self.context.model.config.canvas_length
        first = min(self.context.settings.convert.first_canvas, last)
        return min(last, first + 2 * (last - first) * (step.number - 1) // step.total)

    @functools.cached_property
    def _parent(self) -> Parent:
        context = self.context
        assert context.init is not None
        identity = f"{context.init.identity()} {context.settings.lora.quantize} {jnp.dtype(context.model.dtype).name}"
        return Parent(context.model, self.data.tokenizer, context.builder.cache, identity)

    def _answer(self, params: Params) -> None:
        """With prompts alone, fills in the parent's replies, once."""
        if not self.data.awaits_replies:
            return
        settings = self.context.settings
        self.data.fill_in(lambda prompts: self._parent.replies(params, prompts, settings.convert.parent_tokens))
        packing = self.data.packing
        seen = settings.train.steps * settings.train.batch_size * packing.examples_per_row
        epochs = seen / sum(map(len, self.data.sources))
        log.info(f"The parent wrote {packing.reply_tokens:,} tokens. The run is {epochs:.3g} epochs of them.")

    def _written_by_parent(self, params: Callable[[], Params]) -> np.ndarray:
        if self._free_text is None:
            count = _FREE_TEXTS + _HELDOUT_FREE_TEXTS
            self._free_text = self._parent.free_text(params(), count, _FREE_TEXT_TOKENS, self.context.settings.seed)
        return self._free_text

    def _forgotten(self, lm: LanguageModel) -> float:
        """On the parent's own samples, KL(parent ‖ AR mode) is the expected rise in the next-token loss."""
        text = self._written_by_parent(lambda: lm.params)[_FREE_TEXTS:]
        return float(_mean_parent_kl(lm.model, lm.params, text))


@functools.partial(jax.jit, static_argnames="model")
def _losses(model: Transformer, params: Params, corruption: Corruption, batch: PackedBatch) -> tuple[Array, Array]:
    """Cross-entropies, whatever the run's own loss, so that runs can be compared."""
    hidden, cache = encode(model, params, batch)
    conversion = Conversion(corruption, trains_encoder=True)
    canvas = conversion.canvas_losses(model, params, batch, hidden, cache, jax.random.key(0))
    return next_token_losses(model, params, batch, hidden), canvas


@functools.partial(jax.jit, static_argnames="model")
def _mean_parent_kl(model: Transformer, params: Params, text: Array) -> Array:
    return parent_kl(model, params, text).mean()
