"""The keys under `sampler`, which are also the flags of `sample` and `eval`."""

from dataclasses import dataclass, field
from typing import Any

from diffusiongemma_jax.core.schema import bounded


@dataclass(frozen=True)
class SamplerSettings:
    """How a checkpoint generates unless told otherwise. The defaults are the released model's."""

    mode: str = "diffusion"  # the name of a registered sampler
    mode_args: dict[str, Any] = field(default_factory=dict)
    max_new_tokens: int = bounded(256, at_least=1)
    max_steps: int = bounded(48, at_least=1)
    accept: str = "entropy_bound"
    accept_args: dict[str, Any] = field(default_factory=dict)
    entropy_bound: float = bounded(0.1, at_least=0)
    stop: str = "confident_and_stable"
    stop_args: dict[str, Any] = field(default_factory=dict)
    stop_entropy: float = bounded(0.005, at_least=0)
    temperature_start: float = bounded(0.8, at_least=1e-4)
    temperature_end: float = bounded(0.4, at_least=0)
    temperature: float = bounded(0.0, at_least=0)
    top_k: int = bounded(0, at_least=0)
    top_p: float = bounded(1.0, above=0, at_most=1)
    repetition_penalty: float = bounded(1.0, at_least=0.01, at_most=100)  # 1 is none
    # For a shifted model.
    confidence: float = bounded(0.9, at_least=0, at_most=1)  # the least probability that diffusion mode accepts
    pass_tokens: int = bounded(12, at_least=2, at_most=256)  # the width of a forward pass
    # What the weights were trained to undo. Only `noise.corruption` changes it.
    corruption: str = "uniform"
    corruption_args: dict[str, Any] = field(default_factory=dict)
    think: bool | None = None  # None leaves it to the chat template.
    special_tokens: bool = False  # True makes a special token of its spelling in a prompt.
