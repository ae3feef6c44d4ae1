"""How long a run is, in steps, examples, epochs and tokens, and whether its data is enough for that."""

import logging
import math

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.schema import check
from diffusiongemma_jax.core.settings import TrainSettings
from diffusiongemma_jax.objectives.data import DataSize

# Repeated data is nearly as good as new for about 4 epochs, and worth little after 16 (arXiv 2305.16264).
_MANY_EPOCHS = 16
_FEW_EXAMPLES = 10_000
# Plain denoising SFT takes billions of tokens to convert an AR model.
_TOKENS_TO_CONVERT = 1e9

log = logging.getLogger(__name__)


def steps_for(train: TrainSettings, size: DataSize) -> int:
    """`train.steps`, unless `train.tokens` or `train.epochs` decides."""
    if train.tokens and train.epochs:
        raise UsageError("train.tokens and train.epochs both say how long to train. Set one of them to 0.")
    if train.tokens:
        if not size.tokens_per_row:
            raise UsageError("train.tokens does not apply to replies that are yet to be written. Set train.steps.")
        steps = train.tokens / (train.batch_size * size.tokens_per_row)
        return check("The steps for train.tokens", math.ceil(steps), int)
    if train.epochs:
        if size.examples is None:
            raise UsageError("train.epochs does not apply to a task's generator, which never repeats. Set train.steps.")
        steps = train.epochs * size.examples / (train.batch_size * size.examples_per_row)
        return check("The steps for train.epochs", math.ceil(steps), int)
    return train.steps


def deciding_key(train: TrainSettings) -> str:
    """The key to raise for a longer run."""
    if train.tokens:
        return "train.tokens"
    return "train.epochs" if train.epochs else "train.steps"


def announce(train: TrainSettings, size: DataSize, converts: bool) -> None:
    """Says what the run amounts to, and warns if that cannot end well. `converts` means that `init` is AR."""
    rows = train.steps * train.batch_size
    seen = rows * size.examples_per_row
    tokens = rows * (size.tokens_per_row or 0)
    epochs = seen / size.examples if size.examples else 0
    examples = f"{_rounded(epochs)} epochs of {size.examples:,} examples" if epochs else f"{seen:,.0f} new examples"
    supervised = f", and about {tokens:,.0f} supervised tokens" if tokens else ""
    log.info(f"This run is {train.steps:,} steps: {examples}{supervised}.")
    if size.examples and epochs > _MANY_EPOCHS and size.examples < _FEW_EXAMPLES:
        log.warning(
            f"That is too little data for so long a run: each example is seen {epochs:,.0f} times, so the model is "
            "likely to memorise them. Add data, or train for less, as with --config.train.epochs=4."
        )
    if converts and 0 < tokens < _TOKENS_TO_CONVERT:
        log.warning(
            f"init is autoregressive, and {tokens:,.0f} tokens are far too few for this recipe to teach it to denoise "
            "open text, which takes billions. On a small budget, use --config=convert."
        )


def _rounded(epochs: float) -> str:
    return f"{epochs:,.0f}" if epochs >= 100 else f"{epochs:.3g}"
