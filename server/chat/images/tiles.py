"""A picture that has its place in a prompt, and the pixels that it becomes. A helper process imports only this."""

import hashlib
import math
import struct
from dataclasses import dataclass, field

from ...engine.messages import Image
from .files import Size, decode
from .picture import Picture
from .processors import Processor


@dataclass(frozen=True)
class Placed:
    picture: Picture  # whose source is its file
    checksum: bytes  # of the file
    size: Size
    processor: Processor = field(repr=False)
    span: range  # its positions in the prompt
    offsets: tuple[int, ...]  # of each tile's first placeholder, in the span

    @property
    def pixels(self) -> int:
        return sum(map(math.prod, self.processor.tile_sizes(self.size)))


def unpack(placed: Placed) -> list[Image]:
    """Each `start` is counted from the beginning of the span, so the same file gives the same wherever it stands."""
    images = []
    for offset, tile in zip(placed.offsets, placed.processor.tiles(decode(placed.picture.source)), strict=True):
        size, pixels = Size(*tile.size), tile.tobytes()
        digest = hashlib.sha256(struct.pack("<2i", *size))
        digest.update(pixels)
        images.append(Image(digest.digest(), offset, placed.processor.tokens(size), size.height, size.width, pixels))
    return images
