"""Rows from a task's generator."""

import statistics
from collections.abc import Container

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.data.batches import Example, Layout, Row
from diffusiongemma_jax.data.encoding import tokenise
from diffusiongemma_jax.data.parts import Part, Rows
from diffusiongemma_jax.hub.tokenizers import Tokenizer
from diffusiongemma_jax.tasks import GeneratedTask
from diffusiongemma_jax.tasks.task import heldout_problems, nth_problem

ENDLESS_ROWS = 2**31 - 1
SIZING_EXAMPLES = 256


def generated_rows(
    task: GeneratedTask, tokenizer: Tokenizer, limits: Layout, excluded: Container[str], held_count: int, seed: int
) -> Part:
    def generate(index: int) -> Example:
        return tokenise(tokenizer, nth_problem(task, "train", index, seed, excluded))

    # A generator's lengths are unknown. If a sample shows one length, that is the shape; if not, the limits are.
    sample = [generate(index) for index in range(SIZING_EXAMPLES)]
    prompts, replies = (
        {len(part) for part in parts} for parts in zip(*(example[:2] for example in sample), strict=True)
    )
    layout = limits
    if len(prompts) == 1:
        layout = layout._replace(prompt_tokens=min(limits.prompt_tokens, *prompts))
    if len(replies) == 1:
        layout = layout._replace(canvases=min(limits.canvases, limits.canvases_for(*replies)))

    def checked(example: Example) -> Row:
        room = layout.canvases * layout.canvas_length
        if len(example.prompt) > layout.prompt_tokens or len(example.reply) > room:
            raise UsageError(
                f"The task made a prompt of {len(example.prompt)} tokens and a reply of {len(example.reply)}, "
                f"which pass {layout.prompt_tokens} and {room}. Raise data.max_prompt_tokens or data.max_canvases."
            )
        return [example]

    checked(sample[0])
    problems = heldout_problems(task, "validation", held_count, excluded)
    return Part(
        train=Rows(ENDLESS_ROWS, lambda index: checked(generate(index))),
        tokens_per_row=statistics.fmean(len(example.reply) for example in sample),
        heldout=[checked(tokenise(tokenizer, problem)) for problem in problems],
        layout=layout,
        problems=problems,
    )
