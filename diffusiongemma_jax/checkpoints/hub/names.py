"""Where each of our weights is in a Hugging Face checkpoint."""

import collections
import re
from collections.abc import Collection
from typing import NamedTuple

from flax.traverse_util import flatten_dict

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.families import Family
from diffusiongemma_jax.families.gemma import SELF_CONDITIONING, under
from diffusiongemma_jax.model import Params
from diffusiongemma_jax.model.decoder import DECODER

# An autoregressive family has no names for the decoder's own weights. They get this prefix, in a file of their own.
EXTRA = "diffusion."

_EXTRA_TENSORS = under(EXTRA, SELF_CONDITIONING | {"layer/decoder_scalar": "model.layers.{layer}.layer_scalar"})
_LAYER = re.compile(r"layer_(\d+)/")
_OTHER_MODALITIES = re.compile(
    r"(model\.)?(encoder\.)?(vision_tower|embed_vision|audio_tower|embed_audio|multi_modal_projector)\."
)


class Location(NamedTuple):
    name: str
    shape: tuple[int, ...]  # of their whole tensor
    transposed: bool  # They store a matrix as [out, in], and we as [in, out].
    first_output: int  # where our weight starts in a tensor that fuses several
    offset: float  # ours less theirs


class TensorNames:
    """A family's table of tensors, in the spelling that the `stored` names have."""

    def __init__(self, family: Family, stored: Collection[str] = ()) -> None:
        self.family = family
        self._table = _EXTRA_TENSORS | dict(family.tensors)
        respelt = {ours: respell(theirs, family) for ours, theirs in self._table.items()}
        if self._name("final_norm") not in stored and respelt["final_norm"] in stored:
            self._table = respelt
        self.embedding = self._name("embedding")
        self.head = self._name("head")

    def locate(self, weights: Params) -> dict[str, Location]:
        """By path, such as `layer_3/mlp/gate`. Weights with one name are fused along their outputs, in table order."""
        shapes = {path: weight.shape for path, weight in flatten_dict(weights, sep="/").items()}
        names = {path: self._name(path) for path in shapes}
        rows = {row: number for number, row in enumerate(self._table)}
        starts = {}
        outputs: dict[str, int] = collections.Counter()
        for path in sorted(shapes, key=lambda path: rows.get(_row(path), 0)):
            starts[path] = outputs[names[path]]
            outputs[names[path]] += shapes[path][-1]
        locations = {}
        for path, name in names.items():
            shape = (*shapes[path][:-1], outputs[name])
            transposed = len(shape) > 1 and not path.endswith(("embedding", "head"))
            if transposed:
                shape = (*shape[:-2], shape[-1], shape[-2])
            offset = self.family.norm_offset if path.endswith("_norm") and not name.startswith(EXTRA) else 0.0
            locations[path] = Location(name, shape, transposed, starts[path], offset)
        return locations

    def tied_to(self, name: str) -> str:
        """The tensor that `name` repeats. Some writers store a tied weight under each of its names."""
        return self.embedding if name == self.head else self.family.tied_to(name)

    def _name(self, path: str) -> str:
        if path.startswith(f"{DECODER}/"):
            return EXTRA + path.replace("/", ".")
        if _row(path) not in self._table:
            raise UsageError(f"{type(self.family).__name__}.tensors has no name for {_row(path)!r}. Add one.")
        layer = _LAYER.search(path)
        return self._table[_row(path)].replace("{layer}", layer[1] if layer else "")


def _row(path: str) -> str:
    """A weight's key in a family's table, which is the same for all layers."""
    return _LAYER.sub("layer/", path)


def respell(name: str, family: Family) -> str:
    """`name` with the family's other prefix."""
    for prefix, other in family.other_prefixes.items():
        if name.startswith(prefix):
            return other + name.removeprefix(prefix)
    return name


def is_other_modality(name: str) -> bool:
    """Whether a tensor is for images or sound. A text-only job reads none, and export gives them all back."""
    return _OTHER_MODALITIES.match(name) is not None


def is_vision(name: str) -> bool:
    return is_other_modality(name) and "vision" in name
