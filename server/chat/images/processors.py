"""How each publisher resizes, pads and cuts a picture, and what stands around it in a prompt."""

import bisect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from PIL import Image

from .backgrounds import over_white
from .files import Size


@dataclass(frozen=True, kw_only=True)
class Processor(ABC):
    placeholder: int  # the token
    patch: int  # pixels on a side
    merge: int  # patches on the side of a token
    resample: Image.Resampling = Image.Resampling.BICUBIC
    max_patches: int = 2**31  # that the engine takes in a tile

    @property
    def unit(self) -> int:
        """Pixels on the side of a token."""
        return self.patch * self.merge

    def tokens(self, tile: Size) -> int:
        return tile.width * tile.height // self.unit**2

    @abstractmethod
    def tile_sizes(self, size: Size) -> list[Size]: ...

    @abstractmethod
    def tiles(self, image: Image.Image) -> list[Image.Image]:
        """In RGB."""

    def markup(self, size: Size) -> list[str]:
        """What comes before each tile's placeholders, and after the last, besides what a template writes."""
        return ["", ""]


@dataclass(frozen=True, kw_only=True)
class Padding(Processor):
    """One tile, with the picture at its top left and black around it."""

    @abstractmethod
    def fit(self, size: Size) -> tuple[Size, Size]:
        """The picture's new size, and the tile's."""

    def tile_sizes(self, size: Size) -> list[Size]:
        return [self.fit(size)[1]]

    def tiles(self, image: Image.Image) -> list[Image.Image]:
        content, tile = self.fit(Size(*image.size))
        return [self._resized(image, content).crop((0, 0, tile.width, tile.height))]

    def _resized(self, image: Image.Image, size: Size) -> Image.Image:
        return over_white(image).resize(size, self.resample)

    @property
    def _engine_tokens(self) -> int:
        return self.max_patches // self.merge**2

    def _largest_tile(self, size: Size, tokens: int) -> Size:
        """In the picture's proportions, and of at most so many tokens."""

        def tile(height: int) -> Size:
            return _rounded_up(Size(max(1, size.width * height // size.height), height), self.unit)

        height = bisect.bisect(range(1, size.height + 1), tokens, key=lambda height: self.tokens(tile(height)))
        return tile(height) if height else Size(self.unit, self.unit)


@dataclass(frozen=True, kw_only=True)
class Kimi(Padding):
    patch_limit: int  # before padding
    side_limit: int  # in patches
    background: Callable[[Image.Image], Image.Image]
    fills_last: bool  # after resizing
    names_size: bool  # as K3 does, which has no template

    def fit(self, size: Size) -> tuple[Size, Size]:
        patches = math.prod(max(1, side // self.patch) for side in size)
        content = _scaled(size, min(1, math.sqrt(self.patch_limit / patches), self.side_limit * self.patch / max(size)))
        if self.tokens(_rounded_up(content, self.unit)) > self._engine_tokens:
            content = _scaled(size, _scale_into(size, self._largest_tile(content, self._engine_tokens)))
        return content, _rounded_up(content, self.unit)

    def markup(self, size: Size) -> list[str]:
        named = [f"<|media_begin|>image {size.width}x{size.height}<|media_content|>", "<|media_end|>"]
        return named if self.names_size else super().markup(size)

    def _resized(self, image: Image.Image, size: Size) -> Image.Image:
        if self.fills_last:
            return self.background(image.resize(size, self.resample))
        return self.background(image).resize(size, self.resample)


@dataclass(frozen=True, kw_only=True)
class Glm(Padding):
    min_tokens: int
    max_tokens: int

    def fit(self, size: Size) -> tuple[Size, Size]:
        tile, most = _rounded_up(size, self.unit), min(self.max_tokens, self._engine_tokens)
        least, area = min(self.min_tokens, most) * self.unit**2, math.prod(size)
        if math.prod(tile) < least:
            tile = _rounded_up(Size(*(math.ceil(side * math.sqrt(least / area)) for side in size)), self.unit)
        if self.tokens(tile) > most:
            tile = self._largest_tile(size, most)
        scale = _scale_into(size, tile)
        return _scaled(size, scale if area < least else min(1, scale)), tile


@dataclass(frozen=True, kw_only=True)
class Idefics(Processor):
    """SmolVLM's: square tiles row by row, and then the whole picture in one more."""

    side: int  # of a tile
    longest: int  # the edge to which every picture is first scaled
    splits: bool

    def tile_sizes(self, size: Size) -> list[Size]:
        return [Size(self.side, self.side)] * (math.prod(self._grid(size)) + 1)

    def tiles(self, image: Image.Image) -> list[Image.Image]:
        size, side, image = Size(*image.size), self.side, over_white(image)
        for step in self._steps(size):
            image = image.resize(step, self.resample)
        columns, rows = self._grid(size)
        corners = [(column * side, row * side) for row in range(rows) for column in range(columns)]
        return [
            *(image.crop((x, y, x + side, y + side)) for x, y in corners),
            image.resize((side, side), self.resample),
        ]

    def markup(self, size: Size) -> list[str]:
        (columns, rows), fence = self._grid(size), "<fake_token_around_image>"
        tiles = [
            "\n" * (row > 0 and column == 0) + f"{fence}<row_{row + 1}_col_{column + 1}>"
            for row in range(rows)
            for column in range(columns)
        ]
        return [*tiles, "\n\n" * bool(tiles) + f"{fence}<global-img>", fence]

    def _grid(self, size: Size) -> tuple[int, int]:
        """Columns and rows, or none if one tile holds the picture."""
        columns, rows = (side // self.side for side in self._steps(size)[-1])
        return (columns, rows) if columns * rows > 1 else (0, 0)

    def _steps(self, size: Size) -> list[Size]:
        """The sizes that the picture passes through. The last is a whole number of tiles."""
        size = Size(*(max(1, side + side % 2 * (side < self.longest)) for side in _with_edge(size, self.longest)))
        whole = _rounded_up(_with_edge(size, max(_rounded_up(size, self.side))), self.side)
        return [size, whole if self.splits else Size(self.side, self.side)]


def _rounded_up(size: Size, unit: int) -> Size:
    return Size(*(max(1, -(-side // unit)) * unit for side in size))


def _scaled(size: Size, scale: float) -> Size:
    return Size(*(max(1, int(side * scale)) for side in size))


def _scale_into(size: Size, room: Size) -> float:
    return min(room.width / size.width, room.height / size.height)


def _with_edge(size: Size, longest: int) -> Size:
    """Through the ratio as a float, whose rounding shows in the result."""
    ratio = size.width / size.height
    return Size(longest, int(longest / ratio)) if ratio >= 1 else Size(int(longest * ratio), longest)
