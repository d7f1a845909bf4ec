"""Which other sites' pages a browser may let call this server. By default, none."""

import re
from collections.abc import Callable
from functools import partial

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from .options import HttpOptions

ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+")
EXPOSED = ("x-request-id", "request-id", "cf-ai-req-id", "retry-after", "x-should-retry", "x-ascua-replica")


def cors(options: HttpOptions) -> Callable[[ASGIApp], ASGIApp]:
    """It goes around the key check, since a browser's preflight has no key."""
    origins = [origin.lower().removesuffix("/") for origin in options.allowed_origins or ()]
    if not origins:
        return lambda app: app
    for origin in origins:
        if not ORIGIN.fullmatch(origin):
            raise ValueError(f"--allowed-origins takes * or origins such as https://chat.example.com, not {origin!r}")
    if options.allow_credentials and "*" in origins:
        raise ValueError("--allow-credentials would let every site act as its visitor: name the --allowed-origins")
    return partial(
        CORSMiddleware,
        allow_origins=origins,
        allow_methods=[method.upper() for method in options.allowed_methods or "*"],
        allow_headers=options.allowed_headers or ["*"],
        allow_credentials=options.allow_credentials,
        expose_headers=EXPOSED,
    )
