"""Reads safetensors files one tensor at a time, giving each device only its own shard."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from flax.traverse_util import flatten_dict, unflatten_dict

from diffusiongemma_jax.core.errors import UsageError, brief
from diffusiongemma_jax.core.files import read_json_object
from diffusiongemma_jax.hub.names import VISION_PREFIXES, Location, locate, tied_to
from diffusiongemma_jax.model.transformer import Params

_FLOATS = ("F64", "F32", "F16", "BF16")


class _Stored(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: str


def weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.is_file():
        return [single]
    if not index.is_file():
        raise UsageError(f"{folder} has no {single.name} and no {index.name}. Pickled weights (.bin) are never read.")
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise UsageError(f"{index} has no weight_map. Fetch it again.")
    names = sorted(set(map(str, weight_map.values())))
    for name in names:
        if Path(name).name != name or not (folder / name).is_file():
            raise UsageError(f"{index} lists {name}, which is not in that folder. Fetch the checkpoint again.")
    return [folder / name for name in names]


def read_params(folder: Path, template: Params) -> Params:
    """Weights with the shapes, types and shardings of `template`. Every header is checked before any is read."""
    stored = read_headers(folder)
    wanted = flatten_dict(template, sep="/")
    locations = {path: locate(path, weight.shape) for path, weight in wanted.items()}
    _check_match(folder, stored, list(locations.values()))
    params = {path: _read(stored[place.name].file, place, wanted[path]) for path, place in locations.items()}
    return unflatten_dict(params, sep="/")


def read_headers(folder: Path) -> dict[str, _Stored]:
    stored = {}
    for file in weight_files(folder):
        try:
            with safetensors.safe_open(file, "numpy") as tensors:
                for name in tensors.keys():  # noqa: SIM118 (not a dict)
                    tensor = tensors.get_slice(name)
                    stored[name] = _Stored(file, tuple(tensor.get_shape()), tensor.get_dtype())
        except (safetensors.SafetensorError, OSError) as error:
            raise UsageError(f"{file} is truncated or damaged ({brief(error)}). Fetch or copy it again.") from error
    return stored


def _check_match(folder: Path, stored: dict[str, _Stored], locations: list[Location]) -> None:
    for name, shape, *_ in locations:
        if name not in stored:
            raise UsageError(f"{folder} lacks the tensor {name}, which its config.json calls for. Fetch it again.")
        if stored[name].shape != shape:
            raise UsageError(f"{name} in {folder} has the shape {stored[name].shape}, and config.json implies {shape}.")
        if stored[name].dtype not in _FLOATS:
            raise UsageError(f"{name} in {folder} is {stored[name].dtype}. Quantised weights are not supported.")
    used = {location.name for location in locations}
    for name in stored:
        if tied_to(name) not in used and not name.startswith(VISION_PREFIXES):
            raise UsageError(f"{folder} holds the tensor {name}, which has no place in the model of its config.json.")


@functools.partial(jax.jit, static_argnames=("transposed", "dtype"))
def _arrange(shard: jax.Array, transposed: bool, dtype: Any) -> jax.Array:
    return (jnp.swapaxes(shard, -1, -2) if transposed else shard).astype(dtype)


def _read(file: Path, location: Location, weight: jax.ShapeDtypeStruct) -> jax.Array:
    sharding = weight.sharding or jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
    shards = []
    # Opened for each tensor, so that the pages of those already read are unmapped.
    with safetensors.safe_open(file, "numpy") as tensors:
        for device, index in sharding.addressable_devices_indices_map(weight.shape).items():
            spans = [slice(*span.indices(size)[:2]) for span, size in zip(index or (), weight.shape, strict=True)]
            if location.transposed:
                first, outputs = location.first_output, spans.pop()
                spans.insert(-1, slice(first + outputs.start, first + outputs.stop))
            shard = jax.device_put(np.asarray(tensors.get_slice(location.name)[tuple(spans)]), device)
            shards.append(_arrange(shard, location.transposed, weight.dtype).block_until_ready())
    return jax.make_array_from_single_device_arrays(weight.shape, sharding, shards)
