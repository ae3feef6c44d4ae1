"""What the engine is asked for, and what it tells in return."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from diffusiongemma_jax.sampling import Sampler, Until
from diffusiongemma_jax.sampling.generation import Snapshot
from diffusiongemma_jax.sampling.monitoring import Monitor
from diffusiongemma_jax.serving.prefill import Scores
from diffusiongemma_jax.text.prompts import Encoded
from diffusiongemma_jax.text.tokenizers import Tokenizer


@dataclass(eq=False)
class Job:
    """One reply. It is the one that `generate` gives to its prompt number `index`, with this `seed`."""

    prompt: Encoded
    sampler: Sampler
    max_new_tokens: int  # 0 only scores the prompt.
    tokenizer: Tokenizer
    seed: int = 0
    index: int = 0
    monitor: Monitor | None = None
    reports: Until = Until.DONE  # how often `listener` is called: at the end, as the reply grows, or after each pass
    scores_prompt: bool = False
    scores_reply: bool = False
    # Called on the engine's thread. The last call has a snapshot that is done, or an error.
    listener: Callable[[Snapshot | Exception], None] = lambda update: None
    is_cancelled: bool = False  # Any thread may set it.

    # The engine sets these before the last call.
    cached_tokens: int = field(default=0, init=False)  # of the prompt, from the prefix cache
    prompt_scores: Scores | None = field(default=None, init=False)  # from its second token
    reply_scores: Scores | None = field(default=None, init=False)

    @property
    def length(self) -> int:
        """The most tokens that prompt and reply can have."""
        return len(self.prompt.tokens) + self.max_new_tokens


class Finished(NamedTuple):
    job: Job
    snapshot: Snapshot
