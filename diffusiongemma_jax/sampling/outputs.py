"""What generation returns."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Output:
    """One reply.

    `log_probs` and `confidence` are log p(token) and max p, where p is the distribution that the token was chosen from:

    - In AR and hybrid modes, and with a shifted model, p is softmax(logits), before temperature, top-k and top-p.
    - In diffusion mode, p is the belief, at its temperature, of the step that last put the token on the canvas: the
      one that accepted it, or else the canvas's last. A fixed token has 0 and 1.

    Both are empty if a sampler gives none. Their rounding depends on the batch, so `==` leaves them out.
    """

    text: str  # the answer, without the thought or the stop token; empty if the model has no tokenizer
    tokens: list[int]  # every new token, with the stop token if there is one
    steps: list[int]  # denoising passes, one number a canvas; empty in AR mode
    forwards: int  # the NFE: passes after the prompt's. In diffusion mode, the steps and one between each two canvases.
    finish_reason: Literal["stop", "length"]
    thought: str = ""
    verifications: int = 0  # the passes that verified a draft: in hybrid mode, all of them
    log_probs: list[float] = field(default_factory=list, compare=False, repr=False)  # one for each of `tokens`
    confidence: list[float] = field(default_factory=list, compare=False, repr=False)
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # with `tools`; as a message's `tool_calls` are


@dataclass(frozen=True)
class Chunk:
    """What a reply has gained since the last one. Text that ends inside a character waits for the rest."""

    text: str
    thought: str
    tokens: list[int]
    output: Output | None = None  # the whole reply, in the last


@dataclass
class Timing:
    """Where the time of `generate_timed` went."""

    compile_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    # Summed over the decoding passes: all the batch's rows, and those whose reply was not yet finished.
    computed_rows: int = 0
    live_rows: int = 0
