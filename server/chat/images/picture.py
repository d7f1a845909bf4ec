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
        """Of one that has no `url`. The type that a data URL declares is not read: clients often get it wrong."""
        if isinstance(self.source, bytes | bytearray):
            return bytes(self.source)
        if isinstance(self.source, Image.Image):
            image, file = self.source, io.BytesIO()
            image = image.convert("RGB") if image.mode in ("CMYK", "YCbCr") else image  # which PNG cannot hold
            image.save(file, "PNG", compress_level=1, exif=self.source.getexif())
            return file.getvalue()
        if isinstance(self.source, str):
            head = re.match(r"(?i)\s*data:([^,]{0,256}),", self.source)
            data = unquote_to_bytes(self.source[head.end() if head else 0 :].encode(errors="replace"))
            if head and "base64" not in head[1].lower():
                return data
            data = data.translate(_URL_SAFE, b" \t\r\n=")
            try:
                return base64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
            except ValueError:
                if head:
                    raise self.refusal("is not valid base64") from None
        raise self.refusal("must be a data URL, base64 or an HTTP URL. No path or file id is read")
