"""OpenAI's routes for a stored response."""

from functools import partial

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ...chat.conversation import Json
from ...chat.errors import InvalidRequest
from ...http.errors import json_response
from ...http.respond import large_response
from ...queue import responses
from ..intake import work_on
from .store import ResponseStore


def routes(store: ResponseStore, v1: str) -> list[Route]:
    one = v1 + "/responses/resp_{id}"
    return [
        Route(one, partial(_get, store)),
        Route(one, partial(_delete, store), methods=["DELETE"]),
        Route(one + "/input_items", partial(_input_items, store)),
    ]


async def _get(store: ResponseStore, request: Request) -> Response:
    if request.query_params.get("stream", "false").lower() != "false":
        raise InvalidRequest("A stored response cannot be streamed again. Get it without stream.", "stream")
    return large_response(await store.read(responses.find, request.scope["account"], _id(request)))


async def _delete(store: ResponseStore, request: Request) -> Response:
    await store.read(responses.delete, request.scope["account"], _id(request))
    return json_response({"id": _id(request), "object": "response", "deleted": True})


async def _input_items(store: ResponseStore, request: Request) -> Response:
    limit, order = request.query_params.get("limit", "20"), request.query_params.get("order", "desc")
    if limit not in map(str, range(1, 101)):
        raise InvalidRequest("limit must be a whole number from 1 to 100.", "limit")
    if order not in ("asc", "desc"):
        raise InvalidRequest("order must be asc or desc.", "order")
    rows = await store.read(responses.conversation, request.scope["account"], _id(request), False)
    rows = rows[::-1] if order == "desc" else rows
    ids, after = [row.id for row in rows], request.query_params.get("after")
    if after and after not in ids:
        raise InvalidRequest("after must be the id of one of this response's input items.", "after")
    start = ids.index(after) + 1 if after else 0
    page = slice(start, start + int(limit))
    items = b"[%b]" % b",".join(row.body for row in rows[page])
    return large_response(await work_on(items, _listed, ids[page], page.stop < len(ids)))


def _listed(items: bytes, ids: list[str], has_more: bool) -> bytes:
    data = [_in_full(item) | {"id": id} for item, id in zip(msgspec.json.decode(items), ids, strict=True)]
    ends = {"first_id": ids[0] if ids else None, "last_id": ids[-1] if ids else None}
    return msgspec.json.encode({"object": "list", "data": data, "has_more": has_more} | ends)


def _in_full(item: Json) -> Json:
    """A request may give a message with no type, and its text with no part."""
    match item:
        case {"role": "assistant", "content": str(text)}:
            item = item | {"content": [{"type": "output_text", "text": text, "annotations": []}]}
        case {"role": _, "content": str(text)}:
            item = item | {"content": [{"type": "input_text", "text": text}]}
    return {"type": "message", "status": "completed"} | item


def _id(request: Request) -> str:
    return f"resp_{request.path_params['id']}"
