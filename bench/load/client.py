"""Streams replies from an OpenAI-compatible server."""

import re
import time
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec
from yarl import URL

from .reply import Failure, Reply, error_message

CHAT, COMPLETIONS = "chat/completions", "completions"
LONGEST_ERROR = 300


@dataclass(frozen=True)
class Server:
    base: URL
    key: str | None = field(repr=False)
    timeout: float
    model: str = ""
    route: str = CHAT
    limit_field: str = "max_tokens"
    extras: dict[str, Any] = field(default_factory=dict)  # the optional fields that it takes

    @property
    def name(self) -> str:
        """Without the parts of a URL that can hold a secret."""
        return str(self.base.with_user(None).with_query(None))

    def url(self, route: str) -> URL:
        return (self.base / route).with_query(self.base.query)

    def connect(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            # A server that compresses its events holds them back.
            headers={"accept-encoding": "identity"} | ({"authorization": f"Bearer {self.key}"} if self.key else {}),
            timeout=aiohttp.ClientTimeout(sock_connect=self.timeout, sock_read=self.timeout),
        )

    def failure(self, error: Exception) -> Failure:
        """In words that can be shown and kept: servers repeat a wrong key, and aiohttp the URL."""
        text = f"nothing came for {self.timeout:g} s" if isinstance(error, TimeoutError) else str(error) or repr(error)
        for secret in filter(None, [self.key, self.base.password, self.base.raw_query_string]):
            text = text.replace(secret, "***")
        return Failure(text[:LONGEST_ERROR], error.status if isinstance(error, Failure) else None)


def base_url(text: str) -> URL:
    """Adds /v1, unless the path has a version already."""
    url = URL(text if "://" in text else f"http://{text}")
    if url.scheme not in ("http", "https") or not url.host:
        raise ValueError("the URL must be like http://HOST:PORT or https://HOST/v1")
    path = re.sub("(/chat)?/completions$", "", url.path.rstrip("/"))
    return url.with_path(path if re.search(r"/v\d", path) else f"{path}/v1", keep_query=True)


async def ask(
    http: aiohttp.ClientSession, server: Server, turns: list[str], tokens: int, session: str | None = None
) -> Reply:
    """`turns` are the user's and the model's, alternately. A request that fails gives a reply that says why."""
    fields = {"model": server.model, "stream": True, server.limit_field: tokens} | server.extras
    if server.route == CHAT:
        fields["messages"] = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]
    else:
        fields["prompt"] = "".join(turns)
    headers = {"content-type": "application/json"} | ({"x-session-affinity": session} if session else {})
    body, reply = msgspec.json.encode(fields), Reply(time.perf_counter(), asked_tokens=tokens)
    try:
        async with http.post(server.url(server.route), data=body, headers=headers, allow_redirects=False) as response:
            await require_success(response)
            await _read_events(response, reply)
        reply.check()
    except (Failure, aiohttp.ClientError, OSError) as error:
        reply.failure = server.failure(error)
    reply.ended = time.perf_counter()
    return reply


async def require_success(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise Failure(f"HTTP {response.status}: {error_message(await response.read())}", response.status)


async def _read_events(response: aiohttp.ClientResponse, reply: Reply) -> None:
    if response.content_type != "text/event-stream":
        raise Failure(f"the reply is {response.content_type}, not a stream of events")
    rest = b""
    async for chunk in response.content.iter_any():
        now = time.perf_counter()
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()):
                reply.add(data, now)
