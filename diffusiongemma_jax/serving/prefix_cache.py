"""Prefix caching: the keys and values of recent sequences, so that a conversation's earlier turns are encoded once."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from diffusiongemma_jax.model import ModelConfig
from diffusiongemma_jax.model.cache import Cache
from diffusiongemma_jax.text.images import PromptImage, content_of


def fingerprints(tokens: Sequence[int], images: Sequence[PromptImage]) -> np.ndarray:
    """A number for each position. Every image has the same tokens, so its positions get a hash of its file."""
    numbers = np.array(tokens, np.int64)
    for image in images:
        digest = hashlib.sha256(content_of(image.source)).digest()
        numbers[image.start : image.start + image.rows * image.columns] = -1 - (int.from_bytes(digest[:8]) >> 1)
    return numbers


@dataclass(frozen=True, eq=False)
class _Entry:
    sequence: np.ndarray  # its `fingerprints`
    cache: Cache  # of one row
    capacity: int


class PrefixCache:
    """Holds rows of KV cache with room for `budget` tokens in all, and drops the least recently used."""

    def __init__(self, config: ModelConfig, budget: int) -> None:
        windows = (config.attention(layer).window for layer in range(config.num_layers))
        self.window = min(filter(None, windows), default=config.max_context)
        self._budget = budget
        self._entries: list[_Entry] = []  # the most recently used last

    def find(self, sequence: np.ndarray) -> tuple[int, Cache | None]:
        """The length of the longest prefix of `sequence` that is held, and a cache that starts with it."""
        lengths = [self._reusable(entry, sequence) for entry in self._entries]
        if not any(lengths):
            return 0, None
        self._entries.append(self._entries.pop(int(np.argmax(lengths))))
        return max(lengths), self._entries[-1].cache

    def add(self, sequence: np.ndarray, cache: Cache, capacity: int) -> None:
        """Keeps `cache`, which holds exactly `sequence`, in place of the entries that it covers."""
        if capacity > self._budget or any(self._covers(entry, sequence) for entry in self._entries):
            return
        new = _Entry(sequence, cache, capacity)
        self._entries = [*(entry for entry in self._entries if not self._covers(new, entry.sequence)), new]
        while sum(entry.capacity for entry in self._entries) > self._budget:
            del self._entries[0]

    def _covers(self, entry: _Entry, sequence: np.ndarray) -> bool:
        return len(sequence) <= len(entry.sequence) and self._reusable(entry, sequence) == len(sequence)

    def _reusable(self, entry: _Entry, sequence: np.ndarray) -> int:
        length = min(len(entry.sequence), len(sequence))
        shared = int(np.argmin(np.append(entry.sequence[:length] == sequence[:length], False)))
        # Once a sliding layer's ring has wrapped, it no longer holds what an earlier position would attend to.
        return 0 if len(entry.sequence) > max(self.window, shared) else shared
