"""Reads the small files that configure a server, however an editor saved them."""

import codecs
from pathlib import Path


def read_bytes(path: Path, most_bytes: int) -> bytes:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise ValueError(error.strerror) from error
    if len(data) > most_bytes:
        raise ValueError(f"the file is over the limit of {most_bytes // 1024} KiB")
    return data


def read_text(path: Path, most_bytes: int) -> str:
    data = read_bytes(path, most_bytes)
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Only comments can hold anything but ASCII, so no legacy encoding is misread.
    return "\n".join(data.decode("utf-16" if is_wide else "utf-8-sig", "replace").splitlines())
