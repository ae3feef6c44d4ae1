"""The tokenizer of models that are trained from scratch."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from diffusiongemma_jax.core.errors import UsageError

Messages = Sequence[Mapping[str, Any]]

_SPECIALS = ("<pad>", "<eos>", "<bos>", "<reply>")
_TEMPLATE = (
    "<bos>{% for turn in messages %}{{ turn.content }}{{ '<reply>' if turn.role == 'user' else '<eos>' }}{% endfor %}"
)


@dataclass(frozen=True)
class ByteTokenizer:
    """UTF-8 bytes after four special tokens. A user's turn ends with REPLY, and any other with EOS."""

    plain: bool = False

    PAD, EOS, BOS, REPLY = range(4)
    FIRST_BYTE = 4
    VOCAB_SIZE = FIRST_BYTE + 256

    stop_tokens = (EOS,)

    def prompt(self, prompt: str | Messages) -> list[int]:
        if self.plain:
            return [self.BOS, *self.document(only_turn(prompt)).tolist()]
        tokens = [self.BOS]
        for turn in as_messages(prompt):
            # Without the REPLY mark, AR mode could not tell a whole prompt from the start of one.
            tokens += [*self.document(turn["content"]).tolist(), self.REPLY if turn["role"] == "user" else self.EOS]
        return tokens

    def reply(self, prompt: str | Messages, response: str) -> list[int]:
        return [*self.document(response).tolist(), self.EOS]

    def document(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8).astype(np.uint16) + self.FIRST_BYTE

    def documents(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [self.document(text) for text in texts]

    def decode(self, tokens: Sequence[int], cut: bool = False) -> str:
        # 0xFF is never valid UTF-8, so a stray special token shows as U+FFFD and cannot pass for a right answer.
        values = (token - self.FIRST_BYTE if self.FIRST_BYTE <= token < self.VOCAB_SIZE else 0xFF for token in tokens)
        return bytes(values).decode(errors="replace")

    def spell(self, tokens: Sequence[int]) -> str:
        pieces = (_SPECIALS[token].encode() if token < self.FIRST_BYTE else bytes([token - 4]) for token in tokens)
        return b"".join(pieces).decode(errors="replace")

    def for_plain_text(self, plain: bool) -> "ByteTokenizer":
        return ByteTokenizer(plain)

    def for_training(self) -> "ByteTokenizer":
        return self

    def cache_key(self) -> str:
        return "bytes"

    def save(self, folder: Path) -> None:
        """As a `tokenizers` model with no merges, in which every character falls back to its bytes."""
        import tokenizers

        vocabulary = [*_SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256))]
        model = tokenizers.models.BPE({token: index for index, token in enumerate(vocabulary)}, [], byte_fallback=True)
        tokenizer = tokenizers.Tokenizer(model)
        tokenizer.decoder = tokenizers.decoders.Sequence(
            [tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()]
        )
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<bos> $A", None, [("<bos>", self.BOS)])
        tokenizer.add_special_tokens(list(_SPECIALS))
        tokenizer.save(str(folder / "tokenizer.json"))
        names = {f"{name}_token": f"<{name}>" for name in ("pad", "eos", "bos")}
        (folder / "tokenizer_config.json").write_text(
            json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **names})
        )
        if not self.plain:
            (folder / "chat_template.jinja").write_text(_TEMPLATE)


def as_messages(prompt: str | Messages) -> Messages:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def only_turn(prompt: str | Messages) -> str:
    if [turn["role"] for turn in as_messages(prompt)] != ["user"]:
        raise UsageError(
            "This model continues text and has no chat template, so a prompt is text or a single user message. "
            "For conversations, use an instruction-tuned model, or put a chat_template.jinja in a base model's folder."
        )
    return as_messages(prompt)[0]["content"]
