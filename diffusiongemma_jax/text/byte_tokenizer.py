"""The tokenizer of models that are trained from scratch."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.text.messages import IMAGE_TYPES, Messages, as_messages, only_turn, parts_of, refuse_extra_keys
from diffusiongemma_jax.text.thoughts import split_thought
from diffusiongemma_jax.text.tokenizers import NO_TOOLS, Tokenizer
from diffusiongemma_jax.text.tools import ToolCall

_SPECIALS = ("<pad>", "<eos>", "<bos>", "<reply>")
# These take the ids of the bytes from 0xF8, which UTF-8 never uses.
_MARKS = dict(enumerate(("<|think|>", "<|thought>", "<thought|>", "<|image|>", "<|image>", "<image|>"), 252))
_IDS = {name: token for token, name in (*enumerate(_SPECIALS), *_MARKS.items())}
_SPELLINGS = re.compile(f"({'|'.join(map(re.escape, _IDS))})")
_TEMPLATE = (
    "<bos>{{ '<|think|>' if enable_thinking }}{% for turn in messages %}"
    "{% if loop.last and turn.reasoning_content %}<|thought>{{ turn.reasoning_content }}<thought|>{% endif %}"
    "{% if turn.content is string %}{{ turn.content }}{% else %}"
    "{% for part in turn.content %}{{ part.text if part.type == 'text' else '<|image|>' }}{% endfor %}{% endif %}"
    "{{ '<reply>' if turn.role == 'user' else '<eos>' }}{% endfor %}"
)


@dataclass(frozen=True)
class ByteTokenizer(Tokenizer):
    """UTF-8 bytes after four special tokens. A user's turn ends with REPLY, and any other with EOS."""

    plain: bool = False
    think: bool | None = None
    special_tokens: bool = False

    PAD, EOS, BOS, REPLY = range(4)
    THINK, THOUGHT, END_OF_THOUGHT, IMAGE = list(_MARKS)[:4]
    FIRST_BYTE = 4
    VOCAB_SIZE = FIRST_BYTE + 256

    stop_tokens = (EOS,)

    def prompt(self, prompt: str | Messages) -> list[int]:
        if self.plain:
            return [self.BOS, *self.document(only_turn(prompt)).tolist()]
        refuse_extra_keys(as_messages(prompt))
        tokens = [self.BOS, *[self.THINK] * bool(self.think)]
        for turn in as_messages(prompt):
            for part in parts_of(turn["content"]):
                tokens += [self.IMAGE] if part["type"] in IMAGE_TYPES else self.document(part["text"]).tolist()
            # Without the REPLY mark, AR mode could not tell a whole prompt from the start of one.
            tokens.append(self.REPLY if turn["role"] == "user" else self.EOS)
        return tokens

    def reply(
        self, prompt: str | Messages, response: str, thought: str = "", tool_calls: Sequence[ToolCall] = ()
    ) -> list[int]:
        if tool_calls:
            raise UsageError(NO_TOOLS)
        before = [self.THOUGHT, *self.document(thought).tolist(), self.END_OF_THOUGHT] if thought else []
        return [*before, *self.document(response).tolist(), self.EOS]

    def begun(self, prompt: str | Messages, start: str, continuation: str = "") -> list[int]:
        return [*self.prompt(prompt), *self.document(start + continuation).tolist()]

    def first_special(self, text: str) -> str:
        found = _SPELLINGS.search(text)
        return found[0] if found else ""

    def document(self, text: str) -> np.ndarray:
        if not self.special_tokens:
            return self._bytes(text)
        pieces = _SPELLINGS.split(text)
        tokens = [np.array([_IDS[piece]], np.uint16) if piece in _IDS else self._bytes(piece) for piece in pieces]
        return np.concatenate(tokens)

    def _bytes(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8).astype(np.uint16) + self.FIRST_BYTE

    def documents(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [self.document(text) for text in texts]

    def split(
        self, tokens: Sequence[int], cut: bool = False, prompt: Sequence[int] = (), spelt: bool = False
    ) -> tuple[str, str]:
        thought, answer = split_thought(tokens, cut, (), self.THOUGHT, self.END_OF_THOUGHT, must_open=True)
        text = self.spell if spelt else self._text
        return text(thought), text(answer)

    def _text(self, tokens: Sequence[int]) -> str:
        # 0xFF is never valid UTF-8, so a stray special token shows as U+FFFD and cannot pass for a right answer.
        values = (token - self.FIRST_BYTE if self.FIRST_BYTE <= token < self.VOCAB_SIZE else 0xFF for token in tokens)
        return bytes(values).decode(errors="replace")

    def spell(self, tokens: Sequence[int]) -> str:
        names = dict(enumerate(_SPECIALS)) | _MARKS
        names |= {token: f"<{token}>" for token in tokens if token >= self.VOCAB_SIZE}  # A model may have more.
        pieces = (names[token].encode() if token in names else bytes([token - self.FIRST_BYTE]) for token in tokens)
        return b"".join(pieces).decode(errors="replace")

    def cache_key(self) -> str:
        return f"bytes {self.think} {self.special_tokens}"

    def save(self, folder: Path) -> None:
        """As a `tokenizers` model with no merges, in which every character falls back to its bytes."""
        import tokenizers
        from tokenizers import decoders, models, processors

        vocabulary = [*_SPECIALS, *(_MARKS.get(byte + self.FIRST_BYTE, f"<0x{byte:02X}>") for byte in range(256))]
        model = models.BPE({token: index for index, token in enumerate(vocabulary)}, [], byte_fallback=True)
        tokenizer = tokenizers.Tokenizer(model)
        tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
        tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", None, [("<bos>", self.BOS)])
        tokenizer.add_special_tokens([*_SPECIALS, *_MARKS.values()])
        tokenizer.save(str(folder / "tokenizer.json"))
        names = {f"{name}_token": f"<{name}>" for name in ("pad", "eos", "bos")}
        config = {"tokenizer_class": "PreTrainedTokenizerFast", **names}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        if not self.plain:
            (folder / "chat_template.jinja").write_text(_TEMPLATE)
