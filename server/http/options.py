"""What a server and a router are both told about their port and their traces. The names are vLLM's."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

DRAIN_SECONDS = 120
NEEDS = {
    "ssl_keyfile": "ssl_certfile",
    "ssl_ca_certs": "ssl_certfile",
    "ssl_ciphers": "ssl_certfile",
    "ssl_cert_reqs": "ssl_ca_certs",
    "allowed_methods": "allowed_origins",
    "allowed_headers": "allowed_origins",
    "allow_credentials": "allowed_origins",
}


@dataclass(frozen=True, kw_only=True)
class HttpOptions:
    shutdown_timeout: float = DRAIN_SECONDS
    ssl_certfile: Path | None = None
    ssl_keyfile: Path | None = None
    ssl_ca_certs: Path | None = None
    ssl_cert_reqs: int = 0
    ssl_ciphers: str | None = None
    allowed_origins: Sequence[str] | None = None
    allowed_methods: Sequence[str] | None = None
    allowed_headers: Sequence[str] | None = None
    allow_credentials: bool = False
    otlp_traces_endpoint: str | None = None

    def __post_init__(self) -> None:
        for name, needed in NEEDS.items():
            if getattr(self, name) and not getattr(self, needed):
                raise ValueError(f"--{name} does nothing without --{needed}".replace("_", "-"))
