"""A tokenizer as a grammar sees it: the bytes of each token, and where a reply may think."""

import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import llguidance

from diffusiongemma_jax.core.errors import UsageError, brief
from diffusiongemma_jax.text.byte_tokenizer import ByteTokenizer
from diffusiongemma_jax.text.hub_tokenizer import HubTokenizer
from diffusiongemma_jax.text.tokenizers import Tokenizer

_PROMPT_END = 4  # the tokens in which `split_thought` looks for a mark
_NOT_TEXT = b"\xff"  # llguidance's prefix for a special token


class Thought(enum.Enum):
    """What a prompt leaves to its reply."""

    NONE = enum.auto()
    OPTIONAL = enum.auto()
    OPEN = enum.auto()  # The prompt has begun one.


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    trie: llguidance.LLTokenizer
    stop_tokens: tuple[int, ...]
    marks: tuple[int, int]  # that open and close a thought; −1 if no tokens do
    strips_newlines: bool  # whether line breaks after a thought are no part of the answer
    strips_space: bool  # whether decoding drops a text's first space, as SentencePiece does

    @classmethod
    def of(cls, tokenizer: Tokenizer, stop_tokens: Sequence[int], size: int) -> "Vocabulary":
        """For a model of `size` tokens."""
        stops = tuple(token for token in stop_tokens if token < size)
        if not stops:
            raise UsageError("This model has no stop token, so it could never end a reply to a schema or a regex.")
        if isinstance(tokenizer, ByteTokenizer):
            marks = (tokenizer.THOUGHT, tokenizer.END_OF_THOUGHT)
            return cls(tokenizer, _byte_trie(stops, size), stops, marks, strips_newlines=False, strips_space=False)
        if not isinstance(tokenizer, HubTokenizer):
            raise UsageError("json_schema and regex need the byte tokenizer, or a Hugging Face one.")
        _, marks = tokenizer.thought_marks
        trie = _hub_trie(tokenizer.backend, stops, marks, size)
        strips_space = tokenizer.spell(trie.greedy_tokenize(" a")) == "a"
        return cls(tokenizer, trie, stops, marks, strips_newlines=True, strips_space=strips_space)

    def bytes_of(self, token: int) -> bytes:
        """A token's text, which may be part of a character, or else its name."""
        if self.trie.is_special_token(token):
            return self.tokenizer.spell([token]).encode()
        return self.trie.decode_bytes([token])

    def thought_after(self, prompt: Sequence[int]) -> Thought:
        """Whether the reply to `prompt` may think before its answer."""
        tokenizer = self.tokenizer
        if not isinstance(tokenizer, HubTokenizer):
            return Thought.OPTIONAL if ByteTokenizer.THINK in prompt else Thought.NONE
        tags, (opening, closing) = tokenizer.thought_marks
        if closing < 0:
            if tags and (tokenizer.think or tags.is_open_in(tokenizer.spell(prompt[-4 * _PROMPT_END :]))):
                raise UsageError(
                    f"This tokenizer has no token for {tags.closing}, so a schema or a regex cannot follow a thought. "
                    "Turn thinking off."
                )
            return Thought.NONE
        last_marks = [token for token in prompt[-_PROMPT_END:] if token in (opening, closing)]
        if not last_marks:
            return Thought.OPTIONAL
        return Thought.OPEN if last_marks[-1] == opening else Thought.NONE


@functools.lru_cache(maxsize=4)
def _byte_trie(stops: tuple[int, ...], size: int) -> llguidance.LLTokenizer:
    first = ByteTokenizer.FIRST_BYTE
    pieces = [None] * first + [bytes([token - first]) for token in range(first, ByteTokenizer.THINK)]
    return _trie(pieces, lambda text: [byte + first for byte in text], stops, size)


@functools.lru_cache(maxsize=4)
def _hub_trie(backend: Any, stops: tuple[int, ...], marks: tuple[int, int], size: int) -> llguidance.LLTokenizer:
    """It takes a second or two for a large vocabulary."""
    from llguidance import hf  # It imports `transformers`.

    try:
        theirs = hf.from_tokenizer(backend, eos_token=stops[0], slices=[])
    except ValueError as error:
        raise UsageError(f"json_schema and regex do not work with this tokenizer: {brief(error)}") from error
    skipped = {*marks, *backend.all_special_ids}
    pieces = [
        None if token in skipped or theirs.is_special_token(token) else theirs.decode_bytes([token])
        for token in range(theirs.vocab_size)
    ]
    return _trie(pieces, theirs.tokenize_bytes, stops, size)


@dataclass
class _Pieces:
    """What `llguidance.TokenizerWrapper` reads."""

    tokens: list[bytes]
    special_token_ids: list[int]
    encode: Callable[[bytes], list[int]]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return self.encode(text)


def _trie(
    pieces: Sequence[bytes | None], encode: Callable[[bytes], list[int]], stops: tuple[int, ...], size: int
) -> llguidance.LLTokenizer:
    """No text is made of a token without a piece, of a stop token, or of one that the model lacks."""
    texts = {token: piece for token, piece in enumerate(pieces[:size]) if piece and token not in stops}
    every = range(max(size, len(pieces)))
    tokens = [texts.get(token, _NOT_TEXT + b"<%d>" % token) for token in every]
    wrapper = llguidance.TokenizerWrapper(_Pieces(tokens, [t for t in every if t not in texts], encode, stops[0]))
    return llguidance.LLTokenizer(wrapper, eos_token=list(stops))
