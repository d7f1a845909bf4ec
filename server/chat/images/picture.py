"""A picture as a request gives it, and the limits on a request's pictures."""

import base64
import io
import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote_to_bytes

from PIL import Image

from ..errors import InvalidRequest

MAX_PICTURES = 500
MAX_FILE_BYTES = 20 * 2**20
MAX_PIXELS, MAX_SIDE = 2**26, 2**16 - 1  # of a file
MAX_PROMPT_PIXELS = 2**27  # of all of a prompt's pictures, as the model takes them

_URL_SAFE = bytes.maketrans(b"-_", b"+/")


@dataclass(frozen=True)
class Picture:
    source: Any = field(repr=False)  # a URL, base64, a file's bytes or Pillow's image. Unchecked until it is to be seen
    param: str  # its place in the request

    @property
    def url(self) -> str:
        """Where it must be fetched from, if anywhere."""
        return self.source if isinstance(self.source, str) and re.match("(?i)https?://", self.source) else ""

    def refusal(self, reason: str) -> InvalidRequest:
        return InvalidRequest(f"The image at {self.param} {reason}.", self.param)

    def file(self) -> bytes:
        """Of one that has no `url`."""
        if isinstance(self.source, Image.Image):
            return self._as_png(self.source)
        file = self._from_text(self.source) if isinstance(self.source, str) else self.source
        if not isinstance(file, bytes | bytearray):
            raise self.refusal("must be a data URL, base64 or an HTTP URL. No path or file id is read")
        self.check_length(len(file))
        return bytes(file)

    def check_length(self, length: int) -> None:
        if length > MAX_FILE_BYTES:
            raise self.refusal(f"is over the limit of {MAX_FILE_BYTES // 2**20} MiB")

    def _from_text(self, text: str) -> bytes | None:
        """The type that a data URL declares is not read: clients often get it wrong."""
        head = re.match(r"(?i)\s*data:([^,]{0,256}),", text)
        data = unquote_to_bytes(text[head.end() if head else 0 :].encode(errors="replace"))
        if head and "base64" not in head[1].lower():
            return data
        data = data.translate(_URL_SAFE, b" \t\r\n=")
        try:
            return base64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
        except ValueError:
            if head:
                raise self.refusal("is not valid base64") from None
            return None

    def _as_png(self, image: Image.Image) -> bytes:
        try:
            storable = image.convert("RGB") if image.mode in ("CMYK", "YCbCr") else image
            storable.save(file := io.BytesIO(), "PNG", compress_level=1, exif=image.getexif())
        except (OSError, ValueError) as error:
            raise self.refusal(f"cannot be read: {error}") from error
        return file.getvalue()
