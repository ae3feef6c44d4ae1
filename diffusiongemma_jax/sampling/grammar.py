"""Constrained decoding with llguidance (https://github.com/guidance-ai/llguidance): a reply's answer matches a grammar.

The token after a reply, and after each draft token that a pass verifies, is drawn under the grammar's mask. Tokens that
are drawn in parallel cannot be, as each one's mask depends on those before it. They are kept up to the first that the
grammar rejects, and drawn again from there.
"""

import re
from collections.abc import Sequence
from typing import Any

import llguidance
import numpy as np

from diffusiongemma_jax.core.errors import UsageError, printable
from diffusiongemma_jax.sampling.monitoring import MOST_FORCED, Amendment, Monitor, Reply
from diffusiongemma_jax.sampling.outputs import Output
from diffusiongemma_jax.sampling.schemas import json_rule, regex_terminal
from diffusiongemma_jax.sampling.vocabulary import Thought, Vocabulary

# Masks then allow every spelling of a valid text, and not only the tokenizer's own, so they agree with the checks.
_OPTIONS = '%llguidance {"no_forcing": true}'
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class Grammar:
    """A JSON schema or a regular expression, checked against a model's vocabulary."""

    has_masks = True

    def __init__(self, name: str, given: Any, vocabulary: Vocabulary) -> None:
        """`name` is `json_schema` or `regex`."""
        self.name = name
        self.vocabulary = vocabulary
        rules = _json_rules(given, vocabulary) if name == "json_schema" else _regex_rules(given, vocabulary)
        self._rules = "\n".join(rules)
        # A warning says that some part would be ignored.
        _, complaints = llguidance.LLMatcher.validate_grammar_with_warnings(
            self._lark(Thought.NONE), vocabulary.trie, limits=_LIMITS
        )
        if complaints:
            raise UsageError(f"{name} cannot be enforced: {_reason(complaints[0])}")

    def monitor(self, prompt: Sequence[int]) -> Monitor:
        """For one reply to `prompt`."""
        lark = self._lark(self.vocabulary.thought_after(prompt))
        return _GrammarMonitor(self, llguidance.LLMatcher(self.vocabulary.trie, lark, log_level=0, limits=_LIMITS))

    def _lark(self, thought: Thought) -> str:
        opening, closing = self.vocabulary.marks
        gap = r"/\n{1,2}/?" if self.vocabulary.strips_newlines else ""
        rest_of_thought = f"/(?s:.*)/ <[{closing}]> {gap} after_thought"
        starts = {
            Thought.NONE: "alone",
            Thought.OPTIONAL: f"alone | <[{opening}]> {rest_of_thought}",
            Thought.OPEN: rest_of_thought,
        }
        return f"{_OPTIONS}\nstart: {starts[thought]}\n{self._rules}"


def _json_rules(schema: Any, vocabulary: Vocabulary) -> list[str]:
    """For an answer that comes `alone`, and for one `after_thought`."""
    space = '" "?' if vocabulary.strips_space else ""
    return [f"alone: {space} value", "after_thought: value", f"value: {json_rule(schema)}"]


def _regex_rules(regex: Any, vocabulary: Vocabulary) -> list[str]:
    """The same two. The text must match after decoding, so no match starts with what decoding would strip."""
    stripped = " " * vocabulary.strips_space + r"\n" * vocabulary.strips_newlines
    return [
        'alone: " " MATCH | UNSTRIPPED' if vocabulary.strips_space else "alone: MATCH",
        "after_thought: UNSTRIPPED",
        f"UNSTRIPPED: MATCH & ~/[{stripped}](?s:.*)/" if stripped else "UNSTRIPPED: MATCH",
        f"MATCH: {regex_terminal(regex)}",
    ]


def _reason(complaint: str) -> str:
    """llguidance's message on one line, without the place in our Lark text or the listing of it."""
    words = " ".join(re.split(r"\n +\d+ \|", complaint)[0].split())
    words = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", words)
    if "does not fetch" in words:
        address = re.search(r"'(?:json-schema:///)?(.*?)'", words)
        words = f"$ref {address[1] if address else ''} is outside the schema, and nothing is fetched. Put it in $defs"
    elif words.startswith("oneOf"):
        words = "oneOf has branches that may overlap. Use anyOf"
    return printable(words[:300]).rstrip(".") + "."


class _GrammarMonitor(Monitor):
    has_masks = True

    def __init__(self, grammar: Grammar, matcher: llguidance.LLMatcher) -> None:
        self._name = grammar.name
        self._vocabulary = grammar.vocabulary
        self._matcher = matcher
        self._read = 0  # tokens of the reply
        self._has_begun = False
        self._failure = ""

    def review(self, reply: Reply) -> Amendment | None:
        new = reply.tokens[self._read :]
        # Each reply is reviewed at its start and when it grows, however often its neighbours stop the loop.
        if not new and (self._has_begun or reply.is_done):
            return None
        self._has_begun = True
        valid = self._consume(new)
        kept = self._read + valid
        is_cut = valid < len(new)
        if self._matcher.is_error():
            self._failure = _reason(self._matcher.get_error())
        elif is_cut and (not valid or kept <= reply.cached):
            self._failure = "No token can go on from here, or the sampler did not follow the grammar's mask."
        if self._failure:
            return Amendment(self._read, ends=True)
        has_stopped = valid > 0 and new[valid - 1] in self._vocabulary.stop_tokens
        forced = [] if has_stopped else self._force(min(reply.furthest - kept, MOST_FORCED))
        self._read = kept + len(forced)
        return Amendment(kept, forced) if is_cut or forced else None

    def present(self, output: Output, is_done: bool) -> Output:
        if self._failure:
            raise UsageError(f"{self._name} could not be enforced after {self._read} tokens: {self._failure}")
        return output

    def fill_masks(self, bits: np.ndarray, chain: list[int], siblings: list[int]) -> None:
        """A draft token that the grammar rejects is never verified, so nothing after it needs a mask."""
        bits[0] = self._mask(bits.shape[1])
        first_sibling = 1 + len(chain)
        for first, way in [(1, chain), *((first_sibling + number, [one]) for number, one in enumerate(siblings))]:
            last = bits[0]
            steps = 0
            for token in way:
                if token < 0 or token in self._vocabulary.stop_tokens or not last[token // 32] >> token % 32 & 1:
                    break
                self._matcher.consume_token(token)
                last = bits[first + steps] = self._mask(bits.shape[1])
                steps += 1
            if steps:
                self._matcher.rollback(steps)

    def _mask(self, words: int) -> np.ndarray:
        return np.frombuffer(self._matcher.compute_bitmask(), np.uint32)[:words]

    def _consume(self, tokens: list[int]) -> int:
        """Takes the longest valid start of `tokens`, and gives its length. Only the last may be a stop token."""
        stops = bool(tokens) and tokens[-1] in self._vocabulary.stop_tokens
        text = tokens[: len(tokens) - stops]
        valid = self._matcher.validate_tokens(text) if text else 0
        if valid:
            self._matcher.consume_tokens(text[:valid])
        return valid + (stops and valid == len(text) and self._matcher.is_accepting())

    def _force(self, room: int) -> list[int]:
        """Jump-forward decoding: takes any text that must come next, and then the stop token if it must too."""
        if room <= 0:
            return []
        # The end of that text may merge with what follows it, and so is left to the model.
        tokens, _ = self._vocabulary.trie.tokenize_partial(self._matcher.compute_ff_bytes())
        tokens = [token for token in tokens[:room] if token not in self._vocabulary.stop_tokens]
        tokens = tokens[: self._consume(tokens)]
        if len(tokens) < room and self._matcher.is_stopped() and self._matcher.is_accepting():
            tokens.append(self._vocabulary.stop_tokens[0])
        return tokens
