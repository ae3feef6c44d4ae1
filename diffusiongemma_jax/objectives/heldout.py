"""Held-out evaluation that several objectives share: the loss by noise level, and a few replies for the log."""

import functools
import logging
import operator
import time
from collections.abc import Mapping, Sequence
from typing import Any

import flax.struct
import jax
import numpy as np
from jaxtyping import Array

from diffusiongemma_jax.data.batches import Batch, Row, collate
from diffusiongemma_jax.data.datasets import Dataset
from diffusiongemma_jax.diffusion import Corruption, UniformTimes
from diffusiongemma_jax.lm import LanguageModel
from diffusiongemma_jax.model import Params, Transformer
from diffusiongemma_jax.objectives.denoising import Metrics, Sft, Totals
from diffusiongemma_jax.objectives.losses import Prediction
from diffusiongemma_jax.parallel import processes
from diffusiongemma_jax.sampling.outputs import Output

# Chances of corruption, not times, so that runs with different schedules can be compared.
NOISE_LEVELS = (0.1, 0.3, 0.5, 0.7, 0.9)
MODES = ("diffusion", "ar", "hybrid")
SHOWN_PROMPTS = 2
_SHOWN_TOKENS = 64
_SHOWN_CHARACTERS = 160
# Each mode is a program to compile, so replies that scoring does not need are written only in a long run.
_LEAST_SECONDS_BETWEEN = 120
_LARGEST_SHARE = 0.05  # of the run's time

log = logging.getLogger(__name__)


def split_rows(batch: Any, rows: int) -> list[Any]:
    """`batch` in parts of `rows` rows."""
    slices = (slice(first, first + rows) for first in range(0, len(batch.index), rows))
    return [jax.tree.map(operator.itemgetter(part), batch) for part in slices]


def denoising_losses(lm: LanguageModel, dataset: Dataset, corruption: Corruption, batch_size: int) -> dict[str, float]:
    """Cross-entropy on the held-out examples, whatever the run's own loss, with the same noise every time."""
    padding = list[Row]([()] * (-len(dataset.heldout) % batch_size))  # No reply, so no weight.
    whole = collate([*dataset.heldout, *padding], dataset.layout, dataset.vision)
    parts = split_rows(whole, batch_size)

    def at_noise(level: float) -> dict[str, float]:
        times = UniformTimes(level, level)
        sft = Sft(times=times, self_conditioning_rate=0.0, corruption=corruption, denoising_loss=_Unsettled())
        shares = jax.device_get([_losses(lm.model, lm.params, sft, part, sft.totals(whole)) for part in parts])
        return {name: sum(share[name] for share in shares) for name in ("denoising_loss", "encoder_loss")}

    by_level = {level: at_noise(level) for level in NOISE_LEVELS}
    denoising = {f"loss_at_noise_{level}": losses["denoising_loss"] for level, losses in by_level.items()}
    mean = float(np.mean(list(denoising.values())))
    return {"loss": mean, **denoising, "encoder_loss": by_level[NOISE_LEVELS[0]]["encoder_loss"]}


@flax.struct.dataclass
class _Unsettled:
    """The sampler never asks about a settled token, and the bound never trains one."""

    def __call__(self, prediction: Prediction) -> Array:
        return prediction.unsettled_cross_entropy()


@functools.partial(jax.jit, static_argnames="model")
def _losses(model: Transformer, weights: Params, objective: Sft, batch: Batch, totals: Totals) -> Metrics:
    return objective.loss(weights, model, batch, totals, jax.random.key(0))[1]


class ReplyLog:
    """Logs the replies that were scored anyway, and one in every mode whenever that costs the run little."""

    def __init__(self, prompts: Sequence[Sequence[int] | np.ndarray]) -> None:
        self._prompts = [[int(token) for token in prompt] for prompt in prompts[:SHOWN_PROMPTS]]
        self._next_time = time.monotonic() + _LEAST_SECONDS_BETWEEN

    def show(self, lm: LanguageModel, scored: Sequence[Output] = ()) -> None:
        """`scored` are the replies to the same prompts in the model's own mode, if there are any."""
        by_mode: dict[str, Sequence[Output]] = {lm.sampler_defaults.mode: scored} if scored else {}
        began = time.monotonic()
        is_time = processes.on_first(lambda: began >= self._next_time)
        if self._prompts and is_time:
            most = min(_SHOWN_TOKENS, lm.sampler_defaults.max_new_tokens)
            for mode in MODES:
                if mode not in by_mode:
                    by_mode[mode] = lm.generate(self._prompts, mode=mode, max_new_tokens=most)
            spent = time.monotonic() - began
            self._next_time = began + max(_LEAST_SECONDS_BETWEEN, spent / _LARGEST_SHARE)
        if by_mode:
            log_replies(lm, self._prompts, by_mode)


def log_replies(lm: LanguageModel, prompts: Sequence[list[int]], by_mode: Mapping[str, Sequence[Output]]) -> None:
    """The end of each prompt, and the start of its reply in each mode."""
    assert lm.tokenizer is not None
    for number, prompt in enumerate(prompts):
        text = lm.tokenizer.decode(prompt)
        log.info(f"  prompt     {'…' * (len(text) > _SHOWN_CHARACTERS)}{text[-_SHOWN_CHARACTERS:]!r}")
        for mode, outputs in by_mode.items():
            reply = outputs[number]
            shown = f"{reply.text[:_SHOWN_CHARACTERS]!r}{'…' * (len(reply.text) > _SHOWN_CHARACTERS)}"
            log.info(f"  {mode:<10} {shown} ({len(reply.tokens)} tokens in {reply.forwards} forwards)")
