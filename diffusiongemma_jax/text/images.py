"""From an image as a user has it to the patches that the vision encoder reads."""

import base64
import contextlib
import io
import math
import os
import struct
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from diffusiongemma_jax.core.errors import UsageError, brief
from diffusiongemma_jax.core.files import user_path
from diffusiongemma_jax.model.images import Patches, VisionConfig

MAX_PIXELS = 178_000_000  # just under what Pillow refuses
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # Some others run an outside program.
# By EXIF orientation. Pillow's own `exif_transpose` also rewrites the other tags, and fails on a damaged one.
_TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM"}
_SIDEWAYS = {5: "TRANSPOSE", 6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}


class PromptImage(NamedTuple):
    """An image in a prompt. Its pixels are read only when they are needed."""

    source: Any  # a path, a `data:` URL, a file's bytes, a PIL image, or an array of bytes
    start: int  # the position of its first token
    rows: int  # in tokens
    columns: int


def token_grid(source: Any, vision: VisionConfig) -> tuple[int, int]:
    """The most rows and columns of tokens that keep the image's proportions, as `transformers` chooses them."""
    with _opened(source) as image:
        image.load()  # A file that is cut short is refused now, and not an hour into a run.
        width, height = image.size[:: -1 if _orientation(image) in _SIDEWAYS else 1]
    side = vision.pool * vision.patch_size
    most = vision.max_tokens
    factor = math.sqrt(most * side**2 / (height * width))
    rows, columns = (math.floor(factor * length / side) for length in (height, width))
    if not rows or not columns:  # A strip: one token thick, and as long as may be.
        rows, columns = (min(max(length // min(height, width), 1), most) for length in (height, width))
    if max(rows, columns) * vision.pool > vision.max_side:
        raise UsageError(
            f"{_name(source)}, at {width} × {height}, takes {max(rows, columns) * vision.pool} patches along a side, "
            f"and the model's vision.max_side is {vision.max_side}. Crop it nearer to a square."
        )
    return rows, columns


def pixels_in(source: Any) -> int:
    """From the file's header alone."""
    with _opened(source) as image:
        return image.width * image.height


def to_patches(rows: Sequence[Sequence[PromptImage]], images: int, vision: VisionConfig) -> Patches:
    """Pads each row to `images`."""
    pool = vision.pool
    size = vision.patch_size
    pixels = np.zeros((len(rows), images, vision.max_tokens, pool**2, 3 * size**2), np.uint8)
    columns, counts, starts = np.zeros((3, len(rows), images), np.int32)
    for row, placed in enumerate(rows):
        for number, one in enumerate(placed):
            with _opened(one.source) as image:
                shape = (one.columns * pool * size, one.rows * pool * size)
                resized = np.asarray(_as_seen(image).resize(shape, Image.Resampling.BICUBIC))
            tiles = resized.reshape(one.rows, pool, size, one.columns, pool, size, 3).transpose(0, 3, 1, 4, 2, 5, 6)
            count = one.rows * one.columns
            pixels[row, number, :count] = tiles.reshape(count, pool**2, -1)
            columns[row, number] = one.columns
            counts[row, number] = count
            starts[row, number] = one.start
    return Patches(pixels, columns, counts, starts)


def content_of(source: str | os.PathLike[str] | bytes) -> bytes:
    if isinstance(source, bytes):
        return source
    text = os.fspath(source)
    if text.startswith("data:"):
        return base64.b64decode(text.partition(",")[2])
    if "://" in text:
        raise UsageError(f"{text:.100} is a URL, and images are never fetched. Download it, and give its path.")
    return user_path(text).read_bytes()


def _orientation(image: Image.Image) -> Any:
    """Viewers ignore damaged EXIF data, and show the pixels as they are."""
    with contextlib.suppress(struct.error, OSError, SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        return image.getexif().get(ExifTags.Base.Orientation)
    return None


def _as_seen(image: Image.Image) -> Image.Image:
    """Upright, in 8-bit colour, and on white where it is transparent."""
    image.load()  # A TIFF turns itself, and then drops its orientation.
    turn = (_TURNS | _SIDEWAYS).get(_orientation(image))
    if turn:
        image = image.transpose(Image.Transpose[turn])
    if image.mode.startswith("I"):  # Converting would clip 16-bit greys to white.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) // 257).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@contextlib.contextmanager
def _opened(source: Any) -> Iterator[Image.Image]:
    too_large = UsageError(f"{_name(source)} has more than {MAX_PIXELS:,} pixels. Scale it down.")
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            if isinstance(source, np.ndarray) and source.dtype == np.uint8:
                image = Image.fromarray(source)
            elif isinstance(source, Image.Image):
                image = source
            elif isinstance(source, str | os.PathLike | bytes):
                image = Image.open(io.BytesIO(content_of(source)), formats=_FORMATS)
            else:
                raise UsageError(f"An image is a path, bytes, a PIL image or a uint8 array, not {source!r:.60}.")
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            if image.mode == "F" or not image.width * image.height:
                raise UsageError(f"{_name(source)} is empty, or has floating-point pixels. Save it as a PNG.")
            yield image
    except UsageError:
        raise
    except Image.DecompressionBombError as error:
        raise too_large from error
    except Image.UnidentifiedImageError as error:
        raise UsageError(f"{_name(source)} is not {', '.join(_FORMATS)}. Convert it to one of them.") from error
    except (OSError, ValueError, TypeError, SyntaxError, EOFError) as error:
        raise UsageError(f"Cannot read {_name(source)}: {getattr(error, 'strerror', '') or brief(error)}.") from error


def _name(source: Any) -> str:
    is_path = isinstance(source, str | os.PathLike) and not os.fspath(source).startswith("data:")
    return f"the image {os.fspath(source):.200}" if is_path else "an image"
