"""Names for full pages. Each depends on its scope and on every token and image up to its end, and on nothing else.

With a draft head, whose row for a token is made from the next one, a page's end is a token further on.
"""

import hashlib
import struct
from array import array
from collections.abc import Sequence

import numpy as np

from ..messages import Image

DIGEST_BYTES = 16


def next_digest(
    digests: list[bytes], scope: bytes, page: Sequence[int], start: int = 0, images: Sequence[Image] = ()
) -> bytes:
    """`page` begins at position `start`. Placeholders are alike for all images, so those that begin in it are named."""
    before = digests[-1] if digests else _digest(scope, b"scope")
    digest = _digest(before + array("i", page).tobytes(), b"page")
    for image in images:
        if start <= image.start < start + len(page):
            digest = _digest(digest + struct.pack("<i", image.start) + image.digest, b"image")
    return digest


def joined_digests(
    scope: bytes, tokens: Sequence[int], page_size: int, lookahead: int = 0, images: Sequence[Image] = ()
) -> bytes:
    digests: list[bytes] = []
    for start in range(0, len(tokens) - page_size - lookahead + 1, page_size):
        digests.append(next_digest(digests, scope, tokens[start : start + page_size + lookahead], start, images))
    return b"".join(digests)


def split_digests(joined: bytes) -> list[bytes]:
    return np.frombuffer(joined, f"V{DIGEST_BYTES}").tolist()


def stamp_of(digest: bytes) -> int:
    """What a full page's writer adds to its tag."""
    return int.from_bytes(digest[:4], "little")


def stamps_of(digests: list[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(digests), "<u4")[:: DIGEST_BYTES // 4]


def _digest(data: bytes, kind: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=DIGEST_BYTES, person=kind).digest()
