"""Where PEFT keeps the factors of each of our matrices, and in what shape."""

import collections
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict

from diffusiongemma_jax.checkpoints.hub.names import EXTRA, TensorNames
from diffusiongemma_jax.checkpoints.peft.factors import Factors
from diffusiongemma_jax.families import Family
from diffusiongemma_jax.model import ModelConfig, Transformer, abstract_params

Path = tuple[str, ...]  # of one of our weights


class Target(NamedTuple):
    """One of their matrices, or a stack of experts, that an adapter may update."""

    stored_name: str  # in a checkpoint
    names: tuple[str, ...]  # in memory. DiffusionGemma's encoder and decoder each have one for a shared matrix.
    shape: tuple[int, ...]  # [*experts, outputs, inputs]
    pieces: dict[Path, slice]  # our matrices in it, with the outputs of each

    def factor_shapes(self, rank: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """Of `lora_A` and `lora_B`, in which the experts share one axis with the rank."""
        *experts, outputs, inputs = self.shape
        joint = rank * (experts[0] if experts else 1)
        return (joint, inputs), (outputs, joint)

    def from_peft(self, lora_a: np.ndarray, lora_b: np.ndarray) -> Factors:
        """The expert varies slowest in `lora_A`, and fastest in `lora_B`."""
        *experts, outputs, inputs = self.shape
        return Factors(lora_a.reshape(*experts, -1, inputs).mT, lora_b.reshape(outputs, -1, *experts).T)

    def to_peft(self, factors: Factors) -> tuple[np.ndarray, np.ndarray]:
        *_, outputs, inputs = self.shape
        return factors.a.mT.reshape(-1, inputs), factors.b.T.reshape(outputs, -1)


def targets_of(family: Family, config: ModelConfig) -> list[Target]:
    """Every matrix of the language model but its embedding tables and head, in the order that its module has them."""
    shapes = abstract_params(Transformer(config))
    weights = flatten_dict(shapes, sep="/")
    targets: dict[str, Target] = {}
    locations = TensorNames(family).locate(shapes)
    for path in sorted(locations, key=lambda path: path.endswith("down")):
        name, shape, is_matrix, first_output, _ = locations[path]
        if is_matrix and not name.startswith(EXTRA):
            target = targets.setdefault(name, Target(name, family.in_memory(name), shape, {}))
            target.pieces[tuple(path.split("/"))] = slice(first_output, first_output + weights[path].shape[-1])
    return list(targets.values())


def module_of(name: str) -> str:
    return name.rpartition(".")[0]


def factor_names(names: Iterable[str], is_adapted: Callable[[str], bool]) -> dict[str, tuple[str, str]]:
    """The file's names for `lora_A` and `lora_B`, for each adapted weight among `names`.

    They name only the module. If several of its weights are adapted, each wrapper is the `base_layer` of the next.
    """
    by_module = collections.defaultdict(list)
    for name in filter(is_adapted, names):
        by_module[module_of(name)].append(name)
    found = {}
    for module, weights in by_module.items():
        for depth, name in enumerate(reversed(weights)):
            prefix = f"base_model.model.{module}{'.base_layer' * depth}"
            found[name] = (f"{prefix}.lora_A.weight", f"{prefix}.lora_B.weight")
    return found
