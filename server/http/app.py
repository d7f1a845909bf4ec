"""The routes."""

import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from ... import __version__
from ..api import tokens
from ..api.chat import CHAT
from ..api.completions import COMPLETIONS
from ..api.dialect import Dialect
from ..api.field_table import pick
from ..api.intake import Prepared, Served, read_request, work_on
from ..api.messages import MESSAGES
from ..api.queued import openai as queued_openai
from ..api.queued import workers as queued_workers
from ..api.queued.store import BatchStore
from ..api.responses import RESPONSES
from ..api.stored import routes as stored
from ..api.stored.store import Keep, ResponseStore
from ..api.workers import WORKERS_CHAT
from ..chat.caller import Caller
from ..chat.conversation import Json
from ..chat.errors import ContextOverflow, GenerationError, InvalidRequest
from . import offer, operator_routes
from .access import observed
from .auth import AuthMiddleware, Keys
from .errors import WORKERS_PREFIX, ApiError, as_api_error, json_response, resolve_name
from .journal import Recorder, read_journal
from .page import page
from .respond import Responder, large_response
from .service import Service
from .session import session_key

WORKERS = WORKERS_PREFIX + "accounts/{account}/ai"
STARTED = int(time.time())


def create_app(
    service: Service, keys: Keys, store: BatchStore, responses: ResponseStore, profile_dir: Path = Path()
) -> ASGIApp:
    answer = partial(_answer, service, responses)
    routes = [
        Route("/", _page),
        Route("/stats", partial(_stats, service)),
        Route("/tokenize", partial(_convert, service, tokens.tokenize), methods=["POST"]),
        Route("/detokenize", partial(_convert, service, tokens.detokenize), methods=["POST"]),
        Route("/health", partial(_health, service)),
        Route("/ready", partial(_ready, service)),
        Route("/version", _version),
        Route("/metrics", partial(_metrics, service)),
        Route(WORKERS + "/run/{model:path}", partial(_run, store), methods=["POST"]),
        *operator_routes.routes(service, profile_dir),
    ]
    for v1, chat in ("/v1", CHAT), (WORKERS + "/v1", WORKERS_CHAT):
        routes += [
            Route(v1 + "/chat/completions", partial(answer, chat), methods=["POST"]),
            Route(v1 + "/completions", partial(answer, COMPLETIONS), methods=["POST"]),
            Route(v1 + "/responses", partial(answer, RESPONSES), methods=["POST"]),
            Route(v1 + "/messages", partial(answer, MESSAGES), methods=["POST"]),
            Route(v1 + "/messages/count_tokens", partial(_convert, service, tokens.count_tokens), methods=["POST"]),
            Route(v1 + "/models", partial(_models, service)),
            Route(v1 + "/models/{model:path}", partial(_model, service)),
            *queued_openai.routes(store, v1),
            *stored.routes(responses, v1),
        ]
    expected = (ApiError, InvalidRequest, GenerationError, HTTPException)
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys((*expected, Exception), _error))
    return observed(AuthMiddleware(app, keys, takes_tickets=True), service.observer)


async def _run(store: BatchStore, request: Request) -> Response | Responder:
    """The queue takes requests even while the engine does not."""
    service, scope, unready = store.service, request.scope, store.service.why_unready
    if (is_flagged := queued_workers.is_flagged_in_query(request)) or unready:
        read = await work_on(scope.pop("body"), pick, queued_workers.FIELDS)
        if not (is_flagged or queued_workers.is_for_queue(read)):
            raise ApiError(503, unready)
    else:
        job, model = queued_workers.prepare_unless_queued, request.path_params["model"]
        read = await read_request(service, scope.pop("body"), job, _caller(service, request), model)
    if isinstance(read, Prepared):
        return await _respond(service, read, request)
    return await queued_workers.answer(store, request, read)


async def _answer(
    service: Service, responses: ResponseStore, dialect: Dialect, request: Request
) -> Response | Responder:
    try:
        call, keep = await responses.prepare(service, request.scope.pop("body"), dialect, _caller(service, request))
    except ContextOverflow as error:
        if dialect is not RESPONSES or not error.is_streamed:
            raise
        # Codex compacts its history only if it finds this in the stream.
        return Response(as_api_error(error).event(request.scope["path"]), media_type="text/event-stream")
    return await _respond(service, call, request, keep)


async def _respond(service: Service, call: Prepared, request: Request, keep: Keep | None = None) -> Responder:
    delivery, ticket, journal = call.delivery, request.scope["ticket"], request.scope.pop("journal")
    if journal and not delivery.stream:
        raise InvalidRequest("Only a stream can be continued.", "stream")
    progress = await work_on(journal, read_journal) if journal else None
    may_wait = bool(progress) or not delivery.options.reject_if_busy
    stream = await service.open(call.prompts, call.sampling, call.caller, may_wait=may_wait, progress=progress)
    reply = call.reply(stream.generation, call.model, delivery.stream_options)
    if ticket:
        reply.identify(ticket.nonce, ticket.created)
    recorder = Recorder(stream.replayed) if ticket and delivery.stream else None
    keeping = keep and partial(keep, reply, len(journal))  # a later attempt has a longer journal
    return Responder(service, stream, reply, delivery.stream, call.skipped, recorder, keeping)


async def _convert(service: Service, convert: Callable[[bytes, Served], bytes], request: Request) -> Response:
    return large_response(await read_request(service, request.scope.pop("body"), convert))


def _caller(service: Service, request: Request) -> Caller:
    return Caller(request.scope["account"], session_key(request.headers, {}), _offered(service, request))


def _offered(service: Service, request: Request) -> str:
    return offer.read_offer(service.secret, request.headers.get(offer.HEADER, "")) if service.secret else ""


async def _page(request: Request) -> Response:
    return page()


async def _stats(service: Service, request: Request) -> Response:
    service.require_ready()
    return json_response({"model": service.names[0]} | service.metrics.summary())


async def _health(service: Service, request: Request) -> Response:
    if service.failure:
        service.require_ready()
    return json_response({"status": "ok"})


async def _ready(service: Service, request: Request) -> Response:
    capacity = service.require_ready().capacity
    if offer.HEADER in request.headers:  # a router's probe, which names no pool while none is ready
        service.standing_offer = _offered(service, request)
    return json_response({"status": "ready", "role": capacity.role, "transfer_port": capacity.transfer_port or None})


async def _version(request: Request) -> Response:
    return json_response({"version": __version__})


async def _metrics(service: Service, request: Request) -> Response:
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def _models(service: Service, request: Request) -> Response:
    page = {"has_more": False, "first_id": service.names[0], "last_id": service.names[-1]}
    return json_response({"object": "list", "data": [_describe(service, name) for name in service.names]} | page)


async def _model(service: Service, request: Request) -> Response:
    return json_response(_describe(service, resolve_name(service.names, request.path_params["model"])))


def _describe(service: Service, name: str) -> Json:
    """For OpenAI's clients, and for Anthropic's."""
    context, since = service.loaded and service.loaded.capacity.max_context, datetime.fromtimestamp(STARTED, UTC)
    openai = {"id": name, "object": "model", "created": STARTED, "owned_by": "ascua", "max_model_len": context}
    anthropic = {"type": "model", "display_name": name, "created_at": since, "lifecycle": "active"}
    return openai | anthropic | {"max_input_tokens": context, "max_tokens": context}


async def _error(request: Request, error: Exception) -> Response:
    return as_api_error(error).response(request.scope["path"])
