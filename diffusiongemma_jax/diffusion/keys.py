"""Random keys are folded from what they are for, never carried, so no draw depends on the draws around it."""

import enum
import functools

import jax
from jaxtyping import Array, PRNGKeyArray


class Purpose(enum.IntEnum):
    """Changing a value changes what every seed gives."""

    NOISE = 0
    SAMPLE = 1
    ACCEPT = 2
    TIME = 3
    SELF_CONDITIONING = 4
    RESERVOIR = 5
    CORRECTOR = 6


def fold(key: PRNGKeyArray, *indices: Array | int) -> PRNGKeyArray:
    return functools.reduce(jax.random.fold_in, indices, key)
