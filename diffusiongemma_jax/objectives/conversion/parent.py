"""What `convert` has the parent write: its replies to the prompts, and free text on which it must not be forgotten."""

import contextlib
import io
import logging
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from diffusiongemma_jax.core.errors import UsageError, brief
from diffusiongemma_jax.core.files import write_atomically
from diffusiongemma_jax.core.progress import Progress
from diffusiongemma_jax.data.datasets import digest
from diffusiongemma_jax.lm import LanguageModel
from diffusiongemma_jax.model import Params, Transformer
from diffusiongemma_jax.objectives.conversion.loss import parent_of
from diffusiongemma_jax.parallel import processes
from diffusiongemma_jax.text.tokenizers import Tokenizer

_ROWS = 32  # generated at once
_PROMPTS_A_FILE = 256  # A run that is killed loses no more replies than these.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Parent:
    """Its writing takes minutes, so it is kept under `cache`, for resuming and for later runs.

    Each method takes the run's present weights, from which the parent's are those without the adapters.
    """

    model: Transformer
    tokenizer: Tokenizer
    cache: Path
    identity: str  # of all that its output depends on

    def free_text(self, params: Params, count: int, length: int, seed: int) -> np.ndarray:
        """Samples at a temperature of 1. Each continues a random token, so they range over the parent's subjects."""
        log.info(f"The parent writes {count} short texts, on which to limit and measure forgetting.")
        opening = self.tokenizer.for_plain_text(True).prompt("")
        first_tokens = np.random.default_rng(seed).integers(self.model.config.vocab_size, size=count)
        prompts = [[*opening, token] for token in first_tokens.tolist()]
        endless = LanguageModel(self.model, parent_of(params), self.tokenizer, stop_tokens=())
        texts = self._generate(endless, prompts, temperature=1.0, max_new_tokens=length, seed=seed)
        return np.array([[*prompt, *text][:length] for prompt, text in zip(prompts, texts, strict=True)], np.int32)

    def replies(self, params: Params, prompts: Sequence[Any], max_new_tokens: int) -> list[list[int]]:
        """Its greedy reply to each prompt's tokens."""
        log.info(f"The parent answers {len(prompts):,} prompts, in up to {max_new_tokens} tokens each.")
        lm = LanguageModel(self.model, parent_of(params), self.tokenizer, self.tokenizer.stop_tokens)
        # Prompts of like length share a compiled program.
        by_length = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
        replies: list[list[int]] = []
        with contextlib.closing(Progress("answering", 0, len(prompts), may_draw=False)) as progress:
            for first in range(0, len(prompts), _PROMPTS_A_FILE):
                some = [np.asarray(prompts[index]).tolist() for index in by_length[first : first + _PROMPTS_A_FILE]]
                replies += self._generate(lm, some, max_new_tokens=max_new_tokens)
                progress.advance(len(replies), f"{len(replies):,} of {len(prompts):,} replies")
        replies = [replies[place] for place in np.argsort(by_length)]
        parts = (self.tokenizer.split(reply, True, prompt) for prompt, reply in zip(prompts, replies, strict=True))
        if sum(bool(thought and not answer) for thought, answer in parts) > len(replies) / 2:
            log.warning("Most replies end inside a thought. Raise convert.parent_tokens, or set sampler.think=False.")
        return replies

    def _generate(self, lm: LanguageModel, prompts: list[list[int]], **options: Any) -> list[list[int]]:
        path = self.cache / f"parent-{digest([self.identity, lm.stop_tokens, prompts, options])}.npz"
        # Generating takes every process, so one that has the file cannot go ahead alone.
        if not processes.gather(np.array(path.exists())).all():
            outputs = lm.generate(prompts, mode="ar", batch_size=_ROWS, **options)
            content = io.BytesIO()
            np.savez(content, *(np.array(output.tokens, np.int32) for output in outputs))
            write_atomically(path, content.getvalue())
        try:
            with np.load(path, allow_pickle=False) as stored:
                return [stored[name].tolist() for name in stored.files]
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise UsageError(f"{path} is damaged ({brief(error)}). Delete it, and it is written again.") from error
