"""What a server takes on. Together these bound its memory, and the number of programs that it compiles."""

from dataclasses import dataclass, replace

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.schema import bounded

USUAL_CONTEXT = 4096
_USUAL_CPU_START = 256
MAX_BATCHES = 3  # of different samplers, held at once
MAX_SAMPLERS = 16  # that need programs of their own

# Of one request.
MAX_CHOICES = 64  # prompts × n
MAX_MESSAGES = 1000
MAX_IMAGES = 16
MAX_IMAGE_PIXELS = 50_000_000
MAX_ALTERNATIVES = 20  # beside a token's own log-probability
MAX_LOG_PROBS = 1_000_000  # tokens × alternatives, over all choices
MAX_STEPS = 256  # of a canvas, during which others may wait
MAX_PASS_TOKENS = 64
CHARACTERS_PER_TOKEN = 32  # Text beyond this many for each token of the context is refused before it is tokenised.
PATIENCE_SECONDS = 60  # for a request's body to arrive, and for its client to read


@dataclass(frozen=True)
class Limits:
    """The limits that `serve` has a flag for. A context of 0 is chosen by `for_model`."""

    batch_size: int = bounded(8, at_least=1)
    min_context: int = bounded(0, at_least=0)
    max_context: int = bounded(0, at_least=0)
    cache_tokens: int = bounded(8192, at_least=0)
    max_requests: int = bounded(128, at_least=1)
    max_request_bytes: int = bounded(16 << 20, at_least=1)

    def check_fits(self, context: int) -> None:
        if self.max_context > context:
            raise UsageError(f"--max_context must be at most the model's context, {context}.")

    def for_model(self, context: int, platform: str) -> "Limits":
        """A CPU pays for every empty position of a row, and an accelerator more for compiling a second length."""
        most = self.max_context or min(USUAL_CONTEXT, context)
        least = self.min_context or (_USUAL_CPU_START if platform == "cpu" else most)
        return replace(self, min_context=min(least, most), max_context=most)
