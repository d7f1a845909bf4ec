"""The port that a server or a router listens at."""

import contextlib
import ipaddress
import logging
import resource
import socket
import sys

from .connections import HttpConfig
from .options import HttpOptions
from .respond import SEND_SECONDS
from .tls import server_context

BACKLOG = 2048


def http_config(listener: socket.socket, options: HttpOptions = HttpOptions()) -> HttpConfig:  # noqa: B008
    """Takes over the listener."""
    config = HttpConfig(server_context(options), options.shutdown_timeout)
    config.bind, config.backlog = [f"fd://{listener.detach()}"], BACKLOG
    config.keep_alive_timeout = 620  # longer than load balancers keep an idle connection
    config.keep_alive_max_requests = sys.maxsize  # at the limit, Hypercorn cuts HTTP/2 streams in flight
    config.errorlog, config.include_server_header = logging.getLogger("hypercorn.error"), False
    return config


def listen(host: str, port: int, *, beyond_loopback: bool) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not beyond_loopback and not ipaddress.ip_address(address[0]).is_loopback:
            raise ValueError(f"--host {host} lets other machines in: give an --api-key, or --allow-no-key")
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
    except OSError as error:
        raise ValueError(f"cannot listen at {host}, port {port}: {error.strerror}") from error
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux then drops a connection whose client has stopped reading
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(SEND_SECONDS * 1000))
    return listener


def allow_many_sockets() -> None:
    """Each stream takes one or two, and the usual soft limit is 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS reports a hard limit that it does not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def url_of(listener: socket.socket, options: HttpOptions = HttpOptions()) -> str:  # noqa: B008
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host) or host
    scheme = "https" if options.ssl_certfile else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
