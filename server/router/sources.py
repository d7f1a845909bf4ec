"""What a URL on the command line names: one replica, or every address that a DNS name has."""

import asyncio
import logging
import re
import socket
from dataclasses import dataclass, field

from yarl import URL

log = logging.getLogger(__name__)

LOOK_UP_SECONDS = 5.0
SCHEMES = ("http", "https", "dns+http", "dns+https")
HOST = re.compile(r"[\w.:%-]+", re.ASCII)


@dataclass
class Source:
    host: str
    port: int
    is_dns: bool
    has_tls: bool = False
    addresses: set[str] = field(default_factory=set)  # each HOST:PORT
    _is_failing: bool = False

    @classmethod
    def parse(cls, text: str) -> "Source":
        try:
            url = URL(text)
            has_more = url.user or url.password or url.path != "/" or url.query or url.fragment
            host, port = url.raw_host or "", url.explicit_port
            if url.scheme in SCHEMES and HOST.fullmatch(host) and port and not has_more:
                host.encode("idna")  # as a look-up will
                return cls(host, port, url.scheme.startswith("dns+"), url.scheme.endswith("https"))
        except ValueError:
            pass
        shown = re.sub(r"[^/]*@", "***@", text)
        raise ValueError(
            f"a replica or a pool must be http://HOST:PORT or dns+http://NAME:PORT, or either with https, not {shown!r}"
        )

    async def refresh(self) -> None:
        """A failed look-up changes nothing: replicas outlive their DNS server, and probes find those that do not."""
        try:
            async with asyncio.timeout(LOOK_UP_SECONDS):
                hosts = await look_up(self.host) if self.is_dns else [self.host]
        except OSError as error:
            if not self._is_failing:
                log.warning("Cannot look up %s, and will keep trying: %s", self.host, error.strerror or "no answer")
            self._is_failing = True
        else:
            self.addresses = {f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}" for host in hosts}
            self._is_failing = False


async def look_up(name: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(name, None, type=socket.SOCK_STREAM)
    return [str(address[0]) for *_, address in found]
