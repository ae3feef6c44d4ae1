"""Draws a canvas on the terminal while it is denoised."""

import itertools
from collections.abc import Callable, Iterable, Iterator

from rich.console import Console
from rich.live import Live
from rich.text import Text

from diffusiongemma_jax.core.errors import printable
from diffusiongemma_jax.sampling.generation import Snapshot

# The style of a token whose probability is under each bound.
_STYLES = {0.5: "red", 0.9: "yellow", float("inf"): "green"}
_LINES_OF_REPLY = 3


def watched(snapshots: Iterable[Snapshot], spell: Callable[[list[int]], str]) -> Iterator[Snapshot]:
    """Passes `snapshots` on. It draws on standard error, in place on a terminal and frame after frame elsewhere."""
    console = Console(stderr=True, highlight=False)
    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        for snapshot in snapshots:
            if console.is_terminal:
                live.update(frame(snapshot, spell, _LINES_OF_REPLY * console.width), refresh=True)
            elif snapshot.step:
                console.print(frame(snapshot, spell, 0), soft_wrap=True)
            yield snapshot


def frame(snapshot: Snapshot, spell: Callable[[list[int]], str], most_before: int) -> Text:
    """The end of the reply so far, then the canvas's likeliest tokens. Line breaks are marked, to keep its height."""

    def shown(tokens: list[int]) -> str:
        return printable(spell(tokens)).replace("\n", "↵")

    def style(pair: tuple[int, float]) -> str:
        return next((name for bound, name in _STYLES.items() if pair[1] < bound), "red")

    title = f"{len(snapshot.so_far.tokens)} tokens" + (f", step {snapshot.step}" if snapshot.step else "")
    text = Text.assemble((title + "\n", "bold"), shown(snapshot.so_far.tokens)[-most_before:] if most_before else "")
    for name, run in itertools.groupby(zip(snapshot.argmax, snapshot.confidence, strict=True), style):
        text.append(shown([token for token, _ in run]), name)
    return text
