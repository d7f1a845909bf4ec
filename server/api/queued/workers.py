"""Workers AI's asynchronous batches, which share /ai/run with ordinary requests."""

from collections.abc import AsyncIterator
from functools import cache
from typing import Any

import msgspec
from msgspec import Raw
from sqlalchemy import Row
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from ...chat.caller import Caller
from ...chat.conversation import Json
from ...chat.errors import InvalidRequest
from ...http.errors import ApiError, json_response, resolve_name
from ...queue import batches
from ...queue.batches import NewItem
from ...queue.database import LARGE_BYTES, Database
from ..field_table import pick
from ..intake import Prepared, Served, prepare
from ..workers import ENVELOPE, RUN
from .items import MOST_ITEMS, NULL, check_count, field, new_item, refused, short_value, starts_with
from .store import BatchStore, each_in_pieces

ENDPOINT = "/ai/run"
FIELDS = ("messages", "prompt", "request_id", "requests", "queueRequest", "options")  # all that is read here
TRUE = (b"true", b"1", b'"true"', b'"True"', b'"1"')


def prepare_unless_queued(body: bytes, served: Served, caller: Caller, model: str) -> Prepared | dict[str, Raw]:
    """One job, so that a large body goes to a helper process once."""
    fields = pick(body, FIELDS)
    return fields if is_for_queue(fields) else prepare(body, served, RUN, caller, model)


def is_flagged_in_query(request: Request) -> bool:
    return request.query_params.get("queueRequest") in ("true", "True", "1")


def is_for_queue(fields: dict[str, Raw]) -> bool:
    """By its body."""
    has_input = fields.get("messages", NULL) != NULL or fields.get("prompt", NULL) != NULL
    return _is_flagged(fields) or (not has_input and ("request_id" in fields or "requests" in fields))


async def answer(store: BatchStore, request: Request, fields: dict[str, Raw]) -> Response:
    account, model = request.scope["account"], request.path_params["model"]
    requests, id = fields.get("requests", NULL), fields.get("request_id", NULL)
    if requests == NULL and starts_with(id, b'"'):
        batch = await store.find(batches.find, account, msgspec.json.decode(_unless_large(id)) or "", "request_id")
        if batch.endpoint != ENDPOINT:
            raise ApiError(404, "That id is one of /v1/batches.", code="not_found")
        if batch.finished:
            return StreamingResponse(each_in_pieces(_finished(store, batch)), media_type="application/json")
        return _pending(batch, "running" if batch.started else "queued", model)
    if not starts_with(requests, b"["):
        raise InvalidRequest("Send a list as `requests` to queue it, or a `request_id` to poll.", "requests")
    if not (is_flagged_in_query(request) or _is_flagged(fields)):
        raise InvalidRequest("`requests` needs queueRequest=true, in the query or in the body.", "queueRequest")
    if model not in await store.models():
        resolve_name(store.service.names, model)
    return _pending(await store.submit(len(requests), _submit, account, model, requests), "queued", model)


def _is_flagged(fields: dict[str, Raw]) -> bool:
    flags = fields.get("queueRequest", NULL), field(_unless_large(fields.get("options", NULL)), "queueRequest")
    return any(bytes(_unless_large(flag)) in TRUE for flag in flags)


def _unless_large(value: Raw) -> Raw:
    """For what is read on the event loop, and is never large in earnest."""
    return value if len(value) <= LARGE_BYTES else NULL


def _submit(database: Database, account: str, model: str, requests: Raw) -> Row:
    each = _split(requests)
    check_count(len(each), "requests", "requests")
    items = [_read_item(request, model, f"requests[{index}]") for index, request in enumerate(each)]
    return database.run(batches.submit, account, ENDPOINT, b"{}", items)


def _split(array: Raw) -> list[Raw]:
    """Up to one more than a batch may have. A list of all would cost 20 times the bytes of `[1,1,1,...]`."""
    if bytes(array).count(b",") <= 20 * MOST_ITEMS:
        return msgspec.json.decode(array, type=list[Raw])
    return [each for each in msgspec.structs.astuple(msgspec.json.decode(array, type=_first_entries())) if each]


@cache
def _first_entries() -> Any:
    """An array is read into these fields, and the rest of it is skipped."""
    return msgspec.defstruct("Entries", [(f"n{index}", Raw, None) for index in range(MOST_ITEMS + 1)], array_like=True)


def _read_item(request: Raw, model: str, place: str) -> NewItem:
    try:
        return new_item(short_value(field(request, "external_reference")), model, request, place)
    except ValueError as error:
        return refused(None, f"{place}: its reference {error}.")


def _pending(batch: Row, status: str, model: str) -> Response:
    return json_response({"result": {"status": status, "request_id": batch.id, "model": model}} | ENVELOPE, 202)


async def _finished(store: BatchStore, batch: Row) -> AsyncIterator[bytes]:
    """A page at a time, as the whole may be gigabytes."""
    usage = {"prompt_tokens": batch.prompt_tokens, "completion_tokens": batch.completion_tokens}
    usage |= {"total_tokens": sum(usage.values()), "prompt_tokens_details": {"cached_tokens": batch.cached_tokens}}
    # The documentation says `responses` and `id`, but some clients read `results` and `index`.
    result = {"responses": [], "results": [], "usage": usage}
    *openings, ending = msgspec.json.encode({"result": result} | ENVELOPE).split(b"[]", 2)
    for opening in openings:
        separator = opening + b"["
        async for rows in store.results(batch.id):
            yield separator + b",".join(msgspec.json.encode(_response(row)) for row in rows)
            separator = b","
        yield b"]"
    yield ending


def _response(row: Row) -> Json:
    position, reference, status, result = row
    head = {"id": position, "index": position, "external_reference": Raw(reference), "success": status == 200}
    return head | ({"result": Raw(result)} if status == 200 else {"result": None} | msgspec.json.decode(result))
