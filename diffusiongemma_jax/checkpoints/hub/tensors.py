"""Reads safetensors files one tensor at a time, giving each device only its own shard."""

import functools
import json
import math
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from diffusiongemma_jax.checkpoints.hub.names import EXTRA, Location, TensorNames, is_other_modality, is_vision
from diffusiongemma_jax.core.errors import UsageError, brief
from diffusiongemma_jax.core.files import read_json_object
from diffusiongemma_jax.kernels.quantized import Quantized
from diffusiongemma_jax.model import Params
from diffusiongemma_jax.model.quantization import Format
from diffusiongemma_jax.model.vision import VISION

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
FLOATS = {"F64": "float32", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_DTYPES = {
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **FLOATS,
    "F64": "float64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "BOOL": "bool",
}
_CODE_TYPES = {"F8_E4M3": "float8_e4m3fn", "E2M1": "float4_e2m1fn"}
_VALUES_COMPARED = 1 << 24  # at a time

Index = tuple[slice, ...]  # of the leading dimensions


class Tensor(Protocol):
    """An array that has yet to be read. It may be made of several in the files."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> str:
        """As safetensors spells it."""

    def read(self, index: Index = ()) -> np.ndarray: ...


class Stored(NamedTuple):
    """One tensor in a file."""

    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str
    offset: int  # in bytes, from the start of the file

    def read(self, index: Index = ()) -> np.ndarray:
        """Not through `safetensors`, which gives NumPy no FP8, and parses a header of megabytes at each opening."""
        if self.dtype not in _DTYPES:
            raise UsageError(f"{self.name} in {self.file} is {self.dtype}, which is not supported.")
        dtype = jnp.dtype(_DTYPES[self.dtype])
        size = math.prod(self.shape)
        # Mapped for each tensor, so that the pages of those already read are unmapped.
        values = np.memmap(self.file, dtype, "r", self.offset, size) if size else np.empty(0, dtype)
        return np.array(values.reshape(self.shape)[index])


class QuantizedTensor(NamedTuple):
    """A matrix whose values are code × scale."""

    codes: Tensor  # [..., out, in]
    scales: Tensor  # [..., out, groups], in float32

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def dtype(self) -> str:
        return self.scales.dtype

    @property
    def format(self) -> Format:
        return Format(_CODE_TYPES[self.codes.dtype], groups=self.scales.shape[-1])

    def read(self, index: Index = ()) -> np.ndarray:
        """Dequantised."""
        *rows, inputs = spans_of(index, self.shape)
        scales = self.scales.read(tuple(rows))
        values = self.codes.read(tuple(rows)).astype(np.float32).reshape(*scales.shape, -1)
        values *= scales[..., None]
        return values.reshape(*scales.shape[:-1], -1)[..., inputs]


def spans_of(index: Index, shape: tuple[int, ...]) -> list[slice]:
    """`index`, with a start and a stop in every dimension."""
    index += (slice(None),) * (len(shape) - len(index))
    return [slice(*span.indices(size)[:2]) for span, size in zip(index, shape, strict=True)]


def write_tensors(tensors: dict[str, np.ndarray], path: Path) -> None:
    """With the permissions of any new file. `safetensors` would let only the owner read it."""
    path.touch()
    mode = path.stat().st_mode
    safetensors.numpy.save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(mode)


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def weight_files(folder: Path) -> list[Path]:
    single = folder / SINGLE_FILE
    index = folder / INDEX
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
            # `safe_open` checks the header against the file, but does not say where a tensor starts.
            with safetensors.safe_open(file, "numpy"), file.open("rb") as data:
                header = json.loads(data.read(int.from_bytes(data.read(8), "little")))
                start = data.tell()
        except (safetensors.SafetensorError, OSError) as error:
            advice = "Fetch or copy it again."
            raise UsageError(f"{file} is missing, truncated or damaged ({brief(error)}). {advice}") from error
        header.pop("__metadata__", None)
        for name, entry in header.items():
            stored[name] = Stored(file, name, tuple(entry["shape"]), entry["dtype"], start + entry["data_offsets"][0])
    return stored


def check_match(
    folder: Path, stored: Mapping[str, Tensor], names: TensorNames, weights: Params, denoises: bool
) -> None:
    """Refuses a tensor that is missing, misshapen or has no place among `weights`, a language model or its vision."""
    locations = names.locate(weights).values()
    wanted = {name: shape for name, shape, *_ in locations if denoises or not name.startswith(EXTRA)}
    for name, shape in wanted.items():
        if name not in stored:
            raise UsageError(f"{folder} lacks the tensor {name}, which its config.json calls for. Fetch it again.")
        if stored[name].shape != shape:
            raise UsageError(f"{name} in {folder} has the shape {stored[name].shape}, and config.json implies {shape}.")
        if stored[name].dtype not in FLOATS:
            raise UsageError(f"{name} in {folder} is {stored[name].dtype}. Quantised weights must be FP8 or NVFP4.")
    for name in sorted(stored.keys() - wanted.keys()):
        is_in_scope = is_vision(name) if VISION in weights else not is_other_modality(name)
        if not is_in_scope or name.endswith("rotary_emb.inv_freq"):  # Older writers stored RoPE's constants.
            continue
        original = names.tied_to(name)
        if original not in wanted:
            raise UsageError(f"{folder} holds the tensor {name}, which has no place in the model of its config.json.")
        if name != names.head and not are_equal(stored[name], stored[original]):  # `Folder` has compared the head.
            raise UsageError(f"{name} in {folder} differs from {original}, and this model has one weight for both.")


def are_equal(first: Tensor, second: Tensor) -> bool:
    """In every value, whatever their types."""
    if first.shape != second.shape:
        return False
    if not first.shape:
        return bool(first.read() == second.read())
    step = max(1, _VALUES_COMPARED // max(1, math.prod(first.shape[1:])))
    for start in range(0, first.shape[0], step):
        rows = (slice(start, start + step),)
        if not np.array_equal(first.read(rows).astype(np.float32), second.read(rows).astype(np.float32)):
            return False
    return True


def read_params(stored: Mapping[str, Tensor], locations: Mapping[str, Location], template: Params) -> Params:
    """Weights with the shapes, types and shardings of `template`, which may be any subtree of the model.

    An autoregressive checkpoint is converted here: it gets the weights that only the decoder has.
    A quantised matrix stays as it is stored where `template` has a `Quantized`, and elsewhere is dequantised.
    """
    params: dict[str, Any] = {}
    for path, weight in flatten_dict(template, sep="/").items():
        location = locations[path]
        if location.name not in stored:
            location = locations[path.replace("decoder_scalar", "encoder_scalar")]
        found = stored.get(location.name)
        if found is None:
            params[path] = _new_self_conditioning(path, weight)
        elif isinstance(weight, Quantized):
            assert isinstance(found, QuantizedTensor)
            params[path] = _read_quantized(found, location, weight)
        else:
            params[path] = _read(found, location, weight)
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


def _read(tensor: Tensor, location: Location, weight: jax.ShapeDtypeStruct) -> jax.Array:
    def read_shard(spans: list[slice], device: Any) -> jax.Array:
        spans[-1] = _shifted(spans[-1], location.first_output)
        if location.transposed:
            spans.insert(-1, spans.pop())
        shard = jax.device_put(tensor.read(tuple(spans)), device)
        return _arrange(shard, location.transposed, location.offset, weight.dtype)

    return _from_shards(weight, read_shard)


def _read_quantized(tensor: QuantizedTensor, location: Location, weight: Quantized) -> Quantized:
    def read_codes(spans: list[slice], device: Any) -> jax.Array:
        *experts, outputs, inputs = spans
        return jax.device_put(tensor.codes.read((*experts, _shifted(outputs, location.first_output), inputs)), device)

    def read_scales(spans: list[slice], device: Any) -> jax.Array:
        *experts, groups, outputs = spans
        scales = tensor.scales.read((*experts, _shifted(outputs, location.first_output), groups))
        return jax.device_put(scales.swapaxes(-1, -2), device)

    return Quantized(_from_shards(weight.codes, read_codes), _from_shards(weight.scales, read_scales))


def _shifted(span: slice, by: int) -> slice:
    return slice(span.start + by, span.stop + by)


def _from_shards(array: jax.ShapeDtypeStruct, read_shard: Callable[[list[slice], Any], jax.Array]) -> jax.Array:
    sharding = array.sharding or jax.device_put(0, jax.local_devices()[0]).sharding
    shards = [
        read_shard(spans_of(index or (), array.shape), device).block_until_ready()
        for device, index in sharding.addressable_devices_indices_map(array.shape).items()
    ]
    return jax.make_array_from_single_device_arrays(array.shape, sharding, shards)
