"""Reads picture files with Pillow."""

import contextlib
import io
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from .picture import MAX_PIXELS, MAX_SIDE

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # of Pillow's other readers, some run programs
_T = Image.Transpose
TURNS = {2: _T.FLIP_LEFT_RIGHT, 3: _T.ROTATE_180, 4: _T.FLIP_TOP_BOTTOM}  # by EXIF orientation
TURNS |= {5: _T.TRANSPOSE, 6: _T.ROTATE_270, 7: _T.TRANSVERSE, 8: _T.ROTATE_90}  # these swap the sides


class Size(NamedTuple):
    width: int
    height: int


class Unreadable(Exception):
    """Its text ends a sentence that begins with the picture's name."""


def size_of(file: bytes) -> Size:
    """Once it is upright. Nothing is unpacked."""
    with _opened(file) as image:
        return Size(*image.size[:: -1 if _orientation(image) > 4 else 1])


def decode(file: bytes) -> Image.Image:
    """Upright, with at most 8 bits a channel. Of an animation, the first frame."""
    with _opened(file) as image:
        turn = TURNS.get(_orientation(image))
        image.load()
    image = _narrowed(image) if image.mode == "I;16" else image
    return image if turn is None else image.transpose(turn)


@contextlib.contextmanager
def _opened(file: bytes) -> Iterator[Image.Image]:
    too_large = f"over the limit of {MAX_PIXELS} pixels, or {MAX_SIDE} on a side"
    try:
        image = Image.open(io.BytesIO(file), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
            raise Unreadable(f"is {image.width}x{image.height}, which is {too_large}")
        yield image
    except (Unreadable, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise Unreadable(f"is {too_large}") from None
    except UnidentifiedImageError:
        raise Unreadable("is not a PNG, JPEG, WebP or GIF file, or its header is damaged") from None
    except Exception as error:  # Pillow's readers raise many kinds
        raise Unreadable(f"is damaged: {error}") from None


def _orientation(image: Image.Image) -> int:
    """From the header. PNG's own `getexif` would unpack the picture, to look behind it."""
    try:
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:  # damaged metadata, which viewers pass over too
        return 1
    return orientation if orientation in TURNS else 1


def _narrowed(image: Image.Image) -> Image.Image:
    """Pillow keeps the high byte of 16-bit colour, but clips 16-bit grey, which would leave it nearly all white."""
    values = np.asarray(image)
    grey = Image.fromarray((values >> 8).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey
