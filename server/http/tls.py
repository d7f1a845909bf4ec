"""TLS, for the port that a server or a router listens at, and from a router to its replicas."""

import contextlib
import logging
import ssl
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from .options import HttpOptions

log = logging.getLogger(__name__)


def server_context(options: HttpOptions) -> ssl.SSLContext | None:
    """None is plain HTTP."""
    if not options.ssl_certfile:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["h2", "http/1.1"])
    _load_identity(context, options)
    if options.ssl_ciphers:
        with _reading(f"--ssl-ciphers {options.ssl_ciphers}"):
            context.set_ciphers(options.ssl_ciphers)
    if options.ssl_ca_certs:
        with _reading(f"--ssl-ca-certs {options.ssl_ca_certs}"):
            context.load_verify_locations(options.ssl_ca_certs)
        if not options.ssl_cert_reqs:
            log.warning("Ignoring --ssl-ca-certs: no client is asked for a certificate without --ssl-cert-reqs 2")
    context.verify_mode = ssl.VerifyMode(options.ssl_cert_reqs)
    return context


def replica_context(options: HttpOptions, authorities: Path | None) -> ssl.SSLContext:
    """A replica that asks for a client's certificate is shown the router's own."""
    with _reading(f"--replica-ca-certs {authorities}"):
        context = ssl.create_default_context(cafile=authorities)
    if options.ssl_certfile:
        _load_identity(context, options)
    return context


def _load_identity(context: ssl.SSLContext, options: HttpOptions) -> None:
    certificate, key = options.ssl_certfile, options.ssl_keyfile
    assert certificate

    def refuse() -> NoReturn:  # or OpenSSL would wait for a password at the terminal
        raise ValueError(f"{key or certificate} is encrypted; decrypt it with `openssl pkey`")

    for path in filter(None, [certificate, key]):
        with _reading(str(path)):  # OpenSSL does not say which is missing
            path.read_bytes()
    with _reading(f"--ssl-certfile {certificate} " + (f"with --ssl-keyfile {key}" if key else "without --ssl-keyfile")):
        context.load_cert_chain(certificate, key, password=refuse)


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except ssl.SSLError as error:
        reason = (getattr(error, "reason", None) or "").replace("_", " ").lower()
        reason = reason or ("they are not a certificate and its key, in PEM" if error.errno else str(error.args[0]))
        raise ValueError(f"cannot use {what}: {reason}") from error
    except OSError as error:
        raise ValueError(f"cannot use {what}: {error.strerror}") from error
