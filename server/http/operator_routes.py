"""Routes that act on the whole replica. Each path is also in auth.py's OPERATOR_PATHS, which guards it."""

import asyncio
from functools import partial
from pathlib import Path
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ..chat.errors import InvalidRequest
from ..engine.messages import EngineDied
from ..flags.values import FALSE, TRUE
from ..heat_map import heat_map
from .errors import ApiError, json_response
from .service import Service

ANSWER_SECONDS = 300.0  # a large profile takes minutes to write


def routes(service: Service, profile_dir: Path) -> list[Route]:
    return [
        Route("/reset_prefix_cache", partial(_reset_prefix_cache, service), methods=["POST"]),
        Route("/start_profile", partial(_profile, service, ("start_profile", str(profile_dir))), methods=["POST"]),
        Route("/stop_profile", partial(_profile, service, ("stop_profile",)), methods=["POST"]),
        Route("/expert_load", partial(_expert_load, service)),
    ]


async def _reset_prefix_cache(service: Service, request: Request) -> Response:
    kept = await _ask(service, "reset_cache", _switch(request, "reset_external"))
    service.pictures.clear()
    return json_response({"success": True, "tiers_kept": kept})


async def _profile(service: Service, question: tuple[str, ...], request: Request) -> Response:
    return json_response({"folder": await _ask(service, *question)})


async def _expert_load(service: Service, request: Request) -> Response:
    if (form := request.query_params.get("format", "json")) not in ("json", "svg"):
        raise InvalidRequest("format must be json or svg.", "format")
    report = await _ask(service, "expert_load", _switch(request, "reset"))
    if form == "json":
        return json_response(report)
    return Response(await asyncio.to_thread(heat_map, report["load"]), media_type="image/svg+xml")


async def _ask(service: Service, name: str, *arguments: Any) -> Any:
    """One of engine/process/questions.py."""
    engine = service.require_ready().engine
    try:
        return await asyncio.wait_for(engine.ask(name, *arguments), ANSWER_SECONDS)
    except ValueError as error:
        raise ApiError(409, f"The engine refused, as {error}.") from None
    except (EngineDied, TimeoutError):
        raise ApiError(503, "The engine did not answer.") from None


def _switch(request: Request, name: str) -> bool:
    if (given := request.query_params.get(name, "false").lower()) not in TRUE + FALSE:
        raise InvalidRequest(f"{name} must be true or false.", name)
    return given in TRUE
