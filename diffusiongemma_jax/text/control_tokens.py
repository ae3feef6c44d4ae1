"""Keeps users' text from making control tokens, such as the end of a turn, by spelling them.

`transformers` has two options for this, and neither is enough. `split_special_tokens` also splits the template's own
tokens, and misses control tokens that are not flagged special. `sanitize_control_tokens` covers only chats, misses a
spelling that two strings form together, and encodes a spelling apart from the text around it.
"""

import functools
import json
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from diffusiongemma_jax.core.errors import UsageError

# Qwen's and DeepSeek's tokenizers flag none of these as special.
_CONTROL_SHAPE = re.compile(r"<[|\uff5c].*>|<.*[|\uff5c]>|</?(think|tool_call|tool_response)>")
_BRACKETED = re.compile(r"<.+>|\[.+\]")


class ControlTokens:
    """A tokenizer's control tokens, and encoding in which only the template makes them.

    They are the added tokens that are special, have the shape of a mark, or are written by the template. Any other
    added token, such as Gemma's `<table>`, is an ordinary piece of text.

    `escape` breaks each spelling in a user's text with a random number, before the template sees it. What is still
    spelt whole afterwards is the template's, and `encode` makes tokens of that alone.
    """

    def __init__(self, tokenizer: Any, stop_tokens: Iterable[int], tags: Iterable[str]) -> None:
        """`tags` are other strings on which the template acts, though they may be no tokens."""
        self._tokenizer = tokenizer
        self._ids = _control_tokens(tokenizer, set(stop_tokens))
        self._id_set = frozenset(self._ids.values()) - {tokenizer.unk_token_id}  # Any rare character may give that.
        self._spellings = _any_of(self._ids)
        escaped = {*self._ids, *tags}
        self._escaped = _any_of(escaped)
        self._starts = tuple({text[:end] for text in escaped for end in range(1, len(text))})
        self._ends = tuple({text[start:] for text in escaped for start in range(1, len(text))})
        self._break = str(10**30 + secrets.randbelow(10**30))  # Digits pass unchanged through `tojson` and `upper`.

    def first_spelt(self, text: str) -> str:
        """The first control token that `text` spells, or "" if there is none."""
        found = self._spellings.search(text)
        return found[0] if found else ""

    def escape(self, value: Any) -> Any:
        """A string, or each one in nested lists and mappings, with no spelling left whole."""
        if isinstance(value, Mapping):
            return {
                self._escape_name(key): self._escape_name(item) if key in ("role", "type") else self.escape(item)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        return self._escape_text(value) if isinstance(value, str) else value

    def unescape(self, text: str) -> str:
        """The text as the user wrote it."""
        return text.replace(self._break, "")

    def encode(self, escaped: str) -> list[int]:
        """The tokens of what a template made of escaped text."""
        text = self.unescape(escaped)
        tokens = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)  # A template writes its own BOS.
        written = len(self._spellings.findall(escaped))
        # Counted in the tokens too, since a normaliser can make a spelling of other characters.
        if len(self._spellings.findall(text)) == written and sum(map(self._id_set.__contains__, tokens)) <= written:
            return tokens
        renamed = self._spellings.sub(lambda found: self._secret_name(found[0]), escaped)
        return self._renamed.encode(self.unescape(renamed), add_special_tokens=False).ids

    def encode_texts(self, texts: Sequence[str], special_tokens: bool) -> list[np.ndarray]:
        """Texts with no template around them. They have no control token, unless `special_tokens` allows it."""
        encoded = self._tokenizer(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False)
        arrays = [np.asarray(ids, np.int32) for ids in encoded["input_ids"]]
        if special_tokens:
            return arrays
        spelling = [
            index
            for index, ids in enumerate(encoded["input_ids"])
            if self.first_spelt(texts[index]) or not self._id_set.isdisjoint(ids)
        ]
        if spelling:
            again = self._renamed.encode_batch([texts[index] for index in spelling], add_special_tokens=False)
            for index, encoding in zip(spelling, again, strict=True):
                arrays[index] = np.asarray(encoding.ids, np.int32)
        return arrays

    def _escape_name(self, name: Any) -> Any:
        """A template looks keys and roles up by name, and some tokenizers have a special token for each role."""
        return name if isinstance(name, str) and name.isidentifier() else self.escape(name)

    def _escape_text(self, text: str) -> str:
        text = self._escaped.sub(lambda found: self._break.join(found[0]), text)
        # Part of a spelling at either end could be completed by its neighbour, even across trimmed blanks.
        start = len(text) - len(text.lstrip())
        if text.startswith(self._ends, start):
            text = text[:start] + self._break + text[start:]
        end = len(text.rstrip())
        if text.endswith(self._starts, 0, end):
            text = text[:end] + self._break + text[end:]
        return text

    def _secret_name(self, spelling: str) -> str:
        return f"<{self._break[::-1]}:{self._ids[spelling]}>"

    @functools.cached_property
    def _renamed(self) -> Any:
        """The same tokenizer with a secret name for each control token, so that no text can spell one."""
        import tokenizers

        if not self._tokenizer.is_fast:
            raise UsageError("This text spells a special token, and keeping it text needs a tokenizer.json. Add one.")
        names = {spelling: self._secret_name(spelling) for spelling in self._ids}
        described = json.loads(self._tokenizer.backend_tokenizer.to_str())
        for token in described["added_tokens"]:
            if token["content"] in names:
                token.update(content=names[token["content"]], normalized=False, single_word=False)
        _rename_pieces(described["model"], names)
        described.update(post_processor=None, padding=None, truncation=None)
        return tokenizers.Tokenizer.from_str(json.dumps(described))


def _control_tokens(tokenizer: Any, stop_tokens: set[int]) -> dict[str, int]:
    template = str(tokenizer.chat_template)
    declared = getattr(tokenizer, "chat_control_tokens", None) or ()
    found = {}
    for token_id, token in tokenizer.added_tokens_decoder.items():
        text = token.content
        if len(text) < 2 or text.isspace():  # There is no other way to write these.
            continue
        is_flagged = token.special or text in declared or token_id in stop_tokens
        if is_flagged or _CONTROL_SHAPE.fullmatch(text) or (_BRACKETED.fullmatch(text) and text in template):
            found[text] = token_id
    return found


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _rename_pieces(model: dict[str, Any], names: dict[str, str]) -> None:
    """A control token may also be a piece of the vocabulary, which the model would then make from plain text."""
    if model["type"] == "Unigram":
        model["vocab"] = [[names.get(piece, piece), score] for piece, score in model["vocab"]]
        return
    model["vocab"] = {names.get(piece, piece): token_id for piece, token_id in model["vocab"].items()}
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    if "merges" in model:
        model["merges"] = [pair for pair in model["merges"] if names.keys().isdisjoint((*pair, "".join(pair)))]
