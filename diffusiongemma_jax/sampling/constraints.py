"""The keywords of `generate` that constrain a reply's text."""

from collections.abc import Mapping
from typing import Any

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.sampling.grammar import Grammar
from diffusiongemma_jax.sampling.sampler import Sampler
from diffusiongemma_jax.sampling.stop_strings import StopStrings
from diffusiongemma_jax.sampling.vocabulary import Vocabulary
from diffusiongemma_jax.text.tokenizers import Tokenizer

Constraint = Grammar | StopStrings  # Each makes a `Monitor` for a reply.

CONSTRAINTS = ("json_schema", "regex", "stop_strings")


def constraint_in(options: Mapping[str, Any]) -> str | None:
    """The one of `CONSTRAINTS` that `options` set, if any."""
    given = [name for name in CONSTRAINTS if options.get(name) is not None]
    if options.get("stop_strings") in ([], ()):
        given.remove("stop_strings")
    if len(given) > 1:
        raise UsageError(f"{given[1]} does not apply with {given[0]}, which says how the answer ends. Leave one out.")
    return next(iter(given), None)


def build_constraint(
    name: str, options: Mapping[str, Any], sampler: Sampler, tokenizer: Tokenizer | None, vocab_size: int
) -> Constraint:
    if tokenizer is None:
        raise UsageError(f"{name} does not apply: this checkpoint has no tokenizer.")
    if name == "stop_strings":
        return StopStrings.of(options[name], tokenizer)
    if options.get("fixed") is not None:
        raise UsageError(f"fixed does not apply with {name}. Put the fixed text in the {name}.")
    if not sampler.follows_grammar:
        raise UsageError(f"{name} does not apply to {type(sampler).__name__}, which does not follow a grammar.")
    return Grammar(name, options[name], Vocabulary.of(tokenizer, sampler.final_tokens, vocab_size))
