"""Takes a request apart into what it names and what it brings, and puts it together again with all its items."""

from dataclasses import dataclass
from typing import Any

import msgspec

from ...chat.conversation import Json
from ...chat.errors import InvalidRequest
from ...chat.fields import parse_fields
from ...http.auth import MAX_BODY_BYTES
from .. import field_table
from ..dialect import Call, Dialect
from ..responses import is_reference, read_whole

MAX_ITEMS = 100_000


class _Fields(msgspec.Struct):
    input: str | list[Json] = []
    previous_response_id: str | None = None
    store: bool = True


@dataclass(frozen=True)
class Given:
    previous: str | None
    items: list[bytes | str]  # each one's JSON, or the id that it refers to
    is_stored: bool
    others: bytes  # the other fields, as an object

    def body(self, history: list[bytes], items: list[bytes]) -> bytes:
        """For the dialect STORED."""
        if len(history) + len(items) > MAX_ITEMS or sum(map(len, history + items)) > MAX_BODY_BYTES:
            raise too_long()
        return b'{"history":[%b],"input":[%b],%b' % (b",".join(history), b",".join(items), self.others[1:])


def take_apart(body: bytes) -> Given:
    fields = field_table.RESPONSES.read(body)
    own = parse_fields(fields, _Fields)
    if fields.pop("input", None) is None and own.previous_response_id is None:
        raise InvalidRequest("Invalid input: it is required.", "input")
    items = [{"role": "user", "content": own.input}] if isinstance(own.input, str) else own.input
    if len(items) > MAX_ITEMS:
        raise too_long()
    try:
        parts = [str(item.get("id")) if is_reference(item) else msgspec.json.encode(item) for item in items]
        return Given(own.previous_response_id, parts, own.store, msgspec.json.encode(fields | {"store": own.store}))
    except RecursionError:
        raise InvalidRequest("The request is nested too deeply.") from None


def too_long() -> InvalidRequest:
    limits = f"{MAX_ITEMS} items or {MAX_BODY_BYTES // 2**20} MiB"
    return InvalidRequest(f"The conversation, with its stored items, is over the limit of {limits}.", "input")


def _read(fields: Json) -> Call:
    echoed: dict[str, Any] = {name: fields.get(name) for name in ("store", "previous_response_id", "metadata")}
    return read_whole(fields, fields["history"], echoed)


STORED = Dialect(field_table.RESPONSES | field_table.Fields(frozenset(["history"])), _read)
