"""Which headers cross the router."""

from collections.abc import Iterable
from urllib.parse import quote

from ..http import journal

Headers = list[tuple[bytes, bytes]]

REPLICA = b"x-ascua-replica"
HOP_BY_HOP = {
    b"connection",
    b"keep-alive",
    b"proxy-authenticate",
    b"proxy-authorization",
    b"proxy-connection",
    b"te",
    b"trailer",
    b"transfer-encoding",
    b"upgrade",
    journal.HEADER.encode(),
}


def for_replica(headers: Headers) -> list[tuple[str, str]]:
    """Host stays, so that a replica's redirects lead back to the router. Origin is for the router to judge."""
    passed = _end_to_end(headers, but=(b"content-length", b"expect", b"origin"))  # the body is all here, framed anew
    return [(name.decode("latin-1"), _text(value)) for name, value in passed]


def for_client(headers: Iterable[tuple[bytes, bytes]], address: str) -> Headers:
    return [*_end_to_end(headers, but=(b"date", REPLICA)), (REPLICA, address.encode())]  # Hypercorn adds a date


def _end_to_end(headers: Iterable[tuple[bytes, bytes]], but: tuple[bytes, ...]) -> Headers:
    headers = [(name.lower(), value) for name, value in headers]
    named = {item.strip() for name, value in headers if name == b"connection" for item in value.lower().split(b",")}
    dropped = HOP_BY_HOP.union(named, but)
    return [(name, value) for name, value in headers if name not in dropped]


def _text(value: bytes) -> str:
    """aiohttp writes only printable UTF-8. Anything else is percent-encoded, so distinct sessions stay distinct."""
    text = value.decode(errors="surrogateescape")
    return text if text.replace("\t", "").isprintable() else quote(value)
