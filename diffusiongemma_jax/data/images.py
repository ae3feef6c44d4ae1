"""Puts a record's images into its messages, each as a path that holds from anywhere or as a `data:` URL."""

import base64
import hashlib
import os
import re
from typing import Any

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.data.cells import Turn
from diffusiongemma_jax.data.tables import JSON_DECODER
from diffusiongemma_jax.text.images import content_of
from diffusiongemma_jax.text.messages import map_images, parts_of

_MARK = re.compile(r"\n?<image>\n?")  # LLaVA's, in a turn's text


def illustrated(place: str, turns: list[Turn], cell: Any, folder: str) -> list[Turn]:
    """The images of `cell` go to the image parts that name none, or to each `<image>`, or before the first question.

    `cell` is None if no column was named, and `<image>` is then text like any other.
    """
    waiting = _listed(place, cell)
    contents = [_marked(turn.content) if cell is not None and turn.role == "user" else turn.content for turn in turns]
    parts = [part for content in contents for part in parts_of(content)]
    places = sum(part["type"] == "image" and part["image"] is None for part in parts)
    first = next((index for index, turn in enumerate(turns) if turn.role == "user"), None)
    if waiting and not places and first is not None:
        places = len(waiting)
        contents[first] = [*({"type": "image", "image": None} for _ in waiting), *parts_of(contents[first])]
    if places != len(waiting):
        raise UsageError(f"{place}: the messages have {places} places for images, and image_column has {len(waiting)}.")
    messages = map_images(
        [{"content": content} for content in contents],
        lambda source: _resolved(place, waiting.pop(0) if source is None else source, folder),
    )
    return [turn._replace(content=message["content"]) for turn, message in zip(turns, messages, strict=True)]


def by_content(prompt: Any) -> Any:
    """With a hash in place of each image, so that files may move and may not change."""
    return map_images(prompt, content_hash)


def content_hash(source: str) -> str:
    return hashlib.sha256(content_of(source)).hexdigest()


def _listed(place: str, cell: Any) -> list[Any]:
    if isinstance(cell, str) and re.match(r'\s*\[\s*["\]]', cell):  # A spreadsheet's cell holds a list as JSON.
        try:
            cell = JSON_DECODER.decode(cell)
        except ValueError as error:
            raise UsageError(f'{place}: several images are a JSON list, such as ["a.jpg", "b.jpg"].') from error
    return list(cell) if isinstance(cell, list) else [] if cell is None or not str(cell).strip() else [cell]


def interleaved(texts: list[str], images: list[Any]) -> list[dict[str, Any]]:
    """The parts of a message that has an image between each text and the next."""
    parts = [{"type": "text", "text": texts[0]}]
    for image, text in zip(images, texts[1:], strict=True):
        parts += [{"type": "image", "image": image}, {"type": "text", "text": text}]
    return [part for part in parts if part.get("text") != ""]


def _marked(content: Any) -> Any:
    texts = _MARK.split(content) if isinstance(content, str) else []
    return interleaved(texts, [None] * (len(texts) - 1)) if len(texts) > 1 else content


def _resolved(place: str, source: Any, folder: str) -> str:
    if isinstance(source, dict):  # As the `datasets` library stores one in Parquet.
        source = source.get("bytes") or source.get("path")
    if isinstance(source, bytes):
        return "data:;base64," + base64.b64encode(source).decode()
    if not isinstance(source, str):
        raise UsageError(f"{place}: an image is a path or a file's bytes, not {source!r:.60}.")
    source = source.strip()
    if source.startswith("data:") or "://" in source:
        return source
    path = os.path.abspath(os.path.join(folder, os.path.expanduser(source)))
    # A list that was made on Windows has backslashes.
    for candidate in (path, os.path.abspath(os.path.join(folder, source.replace("\\", "/")))):
        if os.path.isfile(candidate):
            return candidate
    raise UsageError(f"{place}: there is no image at {path:.300}. Paths count from the data file's folder.")
