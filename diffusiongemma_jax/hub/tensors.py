"""Reads safetensors files one tensor at a time, giving each device only its own shard."""

import functools
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from diffusiongemma_jax.core.errors import UsageError, brief
from diffusiongemma_jax.core.files import read_json_object
from diffusiongemma_jax.hub.names import EXTRA, Location, Naming, is_other_modality
from diffusiongemma_jax.model.transformer import Params

FLOATS = {"F64": "float32", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_ROWS_COMPARED = 64


class Stored(NamedTuple):
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def read(self, index: Any = None) -> np.ndarray:
        # Opened for each tensor, so that the pages of those already read are unmapped.
        with safetensors.safe_open(self.file, "numpy") as tensors:
            return tensors.get_tensor(self.name) if index is None else np.asarray(tensors.get_slice(self.name)[index])


def write_tensors(tensors: dict[str, np.ndarray], path: Path) -> None:
    """With the permissions of any new file. `safetensors` would let only the owner read it."""
    path.touch()
    mode = path.stat().st_mode
    safetensors.numpy.save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(mode)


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


def read_headers(files: Iterable[Path]) -> dict[str, Stored]:
    stored = {}
    for file in files:
        try:
            with safetensors.safe_open(file, "numpy") as tensors:
                for name in tensors.keys():  # noqa: SIM118 (not a dict)
                    tensor = tensors.get_slice(name)
                    stored[name] = Stored(file, name, tuple(tensor.get_shape()), tensor.get_dtype())
        except (safetensors.SafetensorError, OSError) as error:
            raise UsageError(
                f"{file} is missing, truncated or damaged ({brief(error)}). Fetch or copy it again."
            ) from error
    return stored


def check_match(folder: Path, stored: dict[str, Stored], naming: Naming, shapes: Params, denoises: bool) -> None:
    """Refuses a tensor that is missing, misshapen or has no place among the model's `shapes`."""
    locations = [naming.locate(path, weight.shape) for path, weight in flatten_dict(shapes, sep="/").items()]
    wanted = {name: shape for name, shape, *_ in locations if denoises or not name.startswith(EXTRA)}
    check_present(folder, stored, wanted)
    for name in sorted(stored.keys() - wanted.keys()):
        if is_other_modality(name) or name.endswith("rotary_emb.inv_freq"):  # Older writers stored RoPE's constants.
            continue
        if (original := naming.tied_to(name)) not in wanted:
            raise UsageError(f"{folder} holds the tensor {name}, which has no place in the model of its config.json.")
        if not _start_alike(stored[name], stored[original]):
            raise UsageError(f"{name} in {folder} differs from {original}, and config.json ties them. Mend the config.")


def check_present(folder: Path, stored: dict[str, Stored], wanted: dict[str, tuple[int, ...]]) -> None:
    for name, shape in wanted.items():
        if name not in stored:
            raise UsageError(f"{folder} lacks the tensor {name}, which its config.json calls for. Fetch it again.")
        if stored[name].shape != shape:
            raise UsageError(f"{name} in {folder} has the shape {stored[name].shape}, and config.json implies {shape}.")
        if stored[name].dtype not in FLOATS:
            raise UsageError(f"{name} in {folder} is {stored[name].dtype}. Quantised weights are not supported.")


def _start_alike(first: Stored, second: Stored) -> bool:
    rows = slice(min(_ROWS_COMPARED, second.shape[0]))
    return first.shape == second.shape and np.array_equal(first.read(rows), second.read(rows))


def read_params(stored: dict[str, Stored], naming: Naming, template: Params) -> Params:
    """Weights with the shapes, types and shardings of `template`, which may be any part of the model.

    An autoregressive checkpoint is converted here: it gets the weights that only the decoder has.
    """
    params = {}
    for path, weight in flatten_dict(template, sep="/").items():
        location = naming.locate(path, weight.shape)
        if location.name not in stored:
            location = naming.locate(path.replace("decoder_scalar", "encoder_scalar"), weight.shape)
        found = stored.get(location.name)
        params[path] = _read(found, location, weight) if found else _new_self_conditioning(path, weight)
    return unflatten_dict(params, sep="/")


def _new_self_conditioning(path: str, weight: jax.ShapeDtypeStruct) -> jax.Array:
    """Its last projection is zero, so it starts with no effect."""
    if weight.ndim == 1 or path.endswith("down"):
        values = np.full(weight.shape, weight.ndim == 1)
    else:
        values = np.random.default_rng(zlib.crc32(path.encode())).normal(0, weight.shape[0] ** -0.5, weight.shape)
    return jax.device_put(values.astype(weight.dtype), weight.sharding)


@functools.partial(jax.jit, static_argnames=("transposed", "offset", "dtype"))
def _arrange(shard: jax.Array, transposed: bool, offset: float, dtype: Any) -> jax.Array:
    arranged = (jnp.swapaxes(shard, -1, -2) if transposed else shard).astype(dtype)
    return arranged + offset if offset else arranged


def _read(tensor: Stored, location: Location, weight: jax.ShapeDtypeStruct) -> jax.Array:
    sharding = weight.sharding or jax.device_put(0, jax.local_devices()[0]).sharding
    shards = []
    for device, index in sharding.addressable_devices_indices_map(weight.shape).items():
        spans = [slice(*span.indices(size)[:2]) for span, size in zip(index or (), weight.shape, strict=True)]
        if location.transposed:
            first, outputs = location.first_output, spans.pop()
            spans.insert(-1, slice(first + outputs.start, first + outputs.stop))
        shard = jax.device_put(tensor.read(tuple(spans)), device)
        shards.append(_arrange(shard, location.transposed, location.offset, weight.dtype).block_until_ready())
    return jax.make_array_from_single_device_arrays(weight.shape, sharding, shards)
