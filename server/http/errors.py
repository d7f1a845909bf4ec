"""One error, in the shape that each dialect's clients read."""

import logging
from dataclasses import dataclass
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response

from ..api.encoding import encode_events
from ..chat.errors import GenerationError, InvalidRequest
from .record import this_record

log = logging.getLogger(__name__)

TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
ANTHROPIC_TYPES = {404: "not_found_error", 413: "request_too_large"}
WORKERS_CODES = {400: 5006, 401: 10000, 403: 10000, 404: 7000, 405: 7001, 408: 3007, 413: 3006, 429: 3040, 503: 3040}
WORKERS_PREFIX = "/client/v4/"


@dataclass(eq=False)
class ApiError(Exception):
    status: int
    message: str
    param: str | None = None
    code: str | None = None

    def body(self) -> dict[str, Any]:
        kind = TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def note(self) -> None:
        """As how the current request ended."""
        this_record().note_error(self.status, self.message, self.code)

    def event(self, path: str) -> bytes:
        """The last of a stream that has failed. No [DONE] follows it, which is all that some clients notice."""
        self.note()
        if "/v1/messages" in path:
            return b"".join(encode_events([self._for_anthropic()], named=True))
        if path.endswith("/v1/responses"):  # Codex reads `response`, and OpenAI's SDK raises on `error`
            failed = {"status": "failed", "error": {"code": self.code or "server_error", "message": self.message}}
            return b"".join(encode_events([{"type": "response.failed", "response": failed} | self.body()], named=True))
        return b"".join(encode_events([self.body()]))

    def response(self, path: str) -> Response:
        self.note()
        status, body = self.status, self.body()
        if "/v1/messages" in path:
            body = self._for_anthropic()
        elif path.startswith(WORKERS_PREFIX):
            # Cloudflare's envelope, with OpenAI's error beside it: clients of both kinds use these routes.
            code, message = WORKERS_CODES.get(status, 3043), self.message
            if self.code == "model_not_found":
                code = 5007
            elif self.code == "context_length_exceeded" and "/ai/v1/" not in path:
                status, code, message = 413, 5021, f"The input exceeded this model context window limit. {message}"
            body |= {"result": None, "success": False, "errors": [{"code": code, "message": message}], "messages": []}
        headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "5"}}
        return json_response(body, status, headers.get(status))

    def _for_anthropic(self) -> dict[str, Any]:
        kind = (TYPES | ANTHROPIC_TYPES).get(self.status, "invalid_request_error" if self.status < 500 else "api_error")
        lead = "prompt is too long: " * (
            self.code == "context_length_exceeded"
        )  # by which Claude Code knows to compact
        return {"type": "error", "error": {"type": kind, "message": lead + self.message}}


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case InvalidRequest():
            return ApiError(400, str(error), error.param, error.code)
        case GenerationError():
            return ApiError(503 if error.retryable else 500, str(error))
        case HTTPException():
            return ApiError(error.status_code, f"{error.detail}.")
        case _:
            log.error("A request failed", exc_info=error)
            return ApiError(500, "The server failed; its log has the cause.")


def resolve_name(served: list[str], name: str | None) -> str:
    if name and name not in served:
        message = f"The model {name[:200]!r} is not served here. Served: {', '.join(served)}."
        raise ApiError(404, message, "model", "model_not_found")
    return name or served[0]


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")
