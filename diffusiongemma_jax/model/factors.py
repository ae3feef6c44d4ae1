"""Initial values for low-rank factors."""

from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import PRNGKeyArray


def init_factors(template: dict[str, Any], key: PRNGKeyArray) -> dict[str, Any]:
    """Each `b` is zero, and any other weight is normal with a variance of 1 / its inputs.

    Weights of one shape share a draw, which the host splits. XLA would compile a kernel for each of hundreds.
    """
    shapes = flatten_dict(template)
    values = {path: np.zeros(weight.shape, np.float32) for path, weight in shapes.items()}
    groups: dict[tuple[int, ...], list[tuple[str, ...]]] = {}
    for path in sorted(shapes):
        if path[-1] != "b":
            groups.setdefault(shapes[path].shape, []).append(path)
    for number, (shape, paths) in enumerate(groups.items()):
        drawn = jax.random.normal(jax.random.fold_in(key, number), (len(paths), *shape))
        inputs = shape[-2] if len(shape) > 1 else shape[0]
        values.update(zip(paths, np.asarray(drawn) * np.float32(inputs**-0.5), strict=True))
    return unflatten_dict({path: jax.device_put(value, shapes[path].sharding) for path, value in values.items()})
