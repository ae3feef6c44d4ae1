"""The one split of a user's records into training and held-out, which every objective shares."""

import hashlib
import json
import logging
import math
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from diffusiongemma_jax.data.images import by_content
from diffusiongemma_jax.data.records import Record
from diffusiongemma_jax.text.messages import as_messages, images_in, text_of

NO_HASHES = np.zeros(0, np.uint64)

log = logging.getLogger(__name__)


def text_hash(text: str) -> int:
    """The first 64 bits of its SHA-256."""
    return int(hashlib.sha256(text.encode()).hexdigest()[:16], 16)


def question_hash(prompt: Any) -> int:
    """Of the first user turn with its images, whatever the system prompt, the letter case and the white space."""
    return _hash_of(_user_turns(prompt)[:1])


def matching_hashes(prompt: Any) -> tuple[int, int]:
    """A model has been asked `prompt` if it was trained on either. Few-shot examples may precede it there or here."""
    whole, marked_last = _follow_up_hashes(_user_turns(prompt))
    return whole, marked_last ^ 1


def _follow_up_hashes(turns: list[Any]) -> tuple[int, int]:
    """Of all the user's turns, and of the last alone. The last is marked, as "Go on" is not the same question twice."""
    whole = _hash_of(turns)
    return whole, (_hash_of(turns[-1:]) ^ 1 if len(turns) > 1 else whole)


def _user_turns(prompt: Any) -> list[Any]:
    turns = as_messages(prompt)
    return [turn for turn in turns if turn["role"] == "user"] or [turns[0]]


def _hash_of(turns: list[Any]) -> int:
    text = " ".join(text_of(turn["content"], " ") for turn in turns)
    words = unicodedata.normalize("NFKC", text).casefold().split()
    return text_hash(" ".join([*words, *images_in(by_content(turns))]))


class Hashes(NamedTuple):
    """Of one record."""

    key: int  # decides the side of the split
    question: int
    follow_up: tuple[int, int]


class Sides(NamedTuple):
    """Which records are held out."""

    limit: int  # Keys below this are held out.
    scored: np.ndarray  # the held-out keys that training reports on

    def is_held_out(self, keys: np.ndarray) -> np.ndarray:
        return keys < np.uint64(self.limit)


@dataclass(frozen=True)
class Split:
    """A record is held out if the hash of its question is in the lowest `fraction` of all possible hashes.

    So its side depends on no other record, seed or objective. A run that was stored in format version 1 held out the
    lowest hashes that its data happened to have, of the system prompt and the question. It keeps that split, or it
    would report on what it has trained on.
    """

    fraction: float
    most_scored: int
    is_version_1: bool = False

    def hashes(self, record: Record) -> Hashes:
        """What decides a record's side, and whether a later test has been trained on."""
        turns = _user_turns(record.as_asked)
        follow_up = _follow_up_hashes(turns)
        question = _hash_of(turns[:1]) if len(turns) > 1 else follow_up[0]  # Hashing an image reads its file.
        return Hashes(_key_in_version_1(record) if self.is_version_1 else question, question, follow_up)

    def sides(self, batches: Callable[[], Iterable[Any]], seen: np.ndarray = NO_HASHES) -> Sides:
        """From batches with the columns `key` and `question`. Nothing is scored that `init` has `seen` in training."""
        limit = self._limit_in_version_1(batches()) if self.is_version_1 else int(self.fraction * 2**64)
        scored = NO_HASHES
        passed_over = 0
        for batch in batches():
            is_held_out = batch["key"] < np.uint64(limit)
            is_new = ~is_among(batch["question"][is_held_out], seen)
            scored = np.union1d(scored, batch["key"][is_held_out][is_new])[: self.most_scored]
            passed_over += int((~is_new).sum())
        if passed_over:
            log.warning(f"{passed_over:,} held-out records are not scored, as init was trained on their questions.")
        return Sides(limit, scored)

    def _limit_in_version_1(self, batches: Iterable[Any]) -> int:
        enough = math.ceil(self.most_scored / self.fraction) + 1 if self.fraction else 0
        lowest = NO_HASHES
        for batch in batches:
            lowest = np.union1d(lowest, batch["key"])[:enough]
        count = min(int(self.fraction * len(lowest)), self.most_scored)
        return int(lowest[count]) if count else 0


def _key_in_version_1(record: Record) -> int:
    turns = as_messages(by_content(record.prompt))
    asked = next((index for index, turn in enumerate(turns) if turn["role"] == "user"), 0)
    return text_hash(json.dumps(turns[: asked + 1]) if asked or images_in(turns[:1]) else turns[0]["content"])


def is_among(hashes: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """`np.isin`, without sorting `ordered` again."""
    return np.searchsorted(ordered, hashes, "right") > np.searchsorted(ordered, hashes)
