"""What shows through a transparent picture. Each processor has its own, down to the rounding."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

BAND = 256  # rows that are held as floats at once


def without_alpha(image: Image.Image) -> Image.Image:
    """Moonshot's for K2.5: the colours that were hidden show."""
    return (image.convert("RGBA") if image.has_transparency_data else image).convert("RGB")


def over_white(image: Image.Image) -> Image.Image:
    """transformers'."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@dataclass(frozen=True)
class Chessboard:
    """Moonshot's for K3."""

    first: int  # the shade at the top left
    second: int
    square: int = 1

    def __call__(self, image: Image.Image) -> Image.Image:
        if image.mode == "RGB" or not image.has_transparency_data:
            return image.convert("RGB")
        pixels, shades = np.array(image.convert("RGBA")), np.array([self.first, self.second], np.uint8)
        rows, columns = (np.arange(length) // self.square for length in pixels.shape[:2])
        for top in range(0, len(rows), BAND):
            band, board = pixels[top : top + BAND], shades[(rows[top : top + BAND, None] + columns) % 2]
            alpha = band[..., 3:].astype(np.float32) / 255
            band[..., :3] = alpha * band[..., :3] + (1 - alpha) * board[..., None]
        return Image.fromarray(pixels).convert("RGB")
