"""Fetches pictures, from the hosts in --allowed-media-domains alone."""

import asyncio
import re
from collections.abc import Iterable

import aiohttp
from yarl import URL

from .... import __version__
from .picture import Picture

DEADLINE_SECONDS = 20.0  # for all of a request's
MAX_FETCHED_BYTES = 64 * 2**20  # likewise
MAX_REDIRECTS, CONNECTIONS = 5, 8
REDIRECTS = (301, 302, 303, 307, 308)
HEADERS = {"user-agent": f"ascua/{__version__}", "accept": "image/png,image/jpeg,image/webp,image/gif,*/*;q=0.1"}
HEADERS |= {"accept-encoding": "identity"}


class Fetcher:
    def __init__(self, hosts: str | Iterable[str] = ()) -> None:
        listed = ",".join([hosts] if isinstance(hosts, str) else hosts).replace(",", " ").split()
        self._allowed = {_host_and_port(each) for each in listed}

    async def fetch(self, pictures: list[Picture]) -> dict[str, bytes]:
        """Their files, by URL. Nothing is asked of any host unless all are allowed."""
        named = {picture.url: picture for picture in reversed(pictures)}
        urls = {picture: self._checked(picture, URL(), picture.url, "is at") for picture in reversed(named.values())}
        files, deadline = {url: bytearray() for url in named}, asyncio.get_running_loop().time() + DEADLINE_SECONDS
        connector, jar = aiohttp.TCPConnector(limit=CONNECTIONS), aiohttp.DummyCookieJar()
        try:
            async with (
                aiohttp.ClientSession(
                    connector=connector, cookie_jar=jar, headers=HEADERS, auto_decompress=False
                ) as http,
                asyncio.TaskGroup() as group,
            ):
                for picture, url in urls.items():
                    group.create_task(self._fetch(http, picture, url, files, deadline))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return {url: bytes(file) for url, file in files.items()}

    async def _fetch(
        self, http: aiohttp.ClientSession, picture: Picture, url: URL, files: dict[str, bytearray], deadline: float
    ) -> None:
        try:
            async with asyncio.timeout_at(deadline):
                for _ in range(MAX_REDIRECTS + 1):
                    async with http.get(url, allow_redirects=False) as response:
                        if response.status not in REDIRECTS or "location" not in response.headers:
                            return await _read(response, picture, files)
                        url = self._checked(picture, url, response.headers["location"], "is redirected to")
        except TimeoutError:
            raise picture.refusal(f"did not arrive within {DEADLINE_SECONDS:g} seconds") from None
        except aiohttp.ClientError as error:  # its text may quote whatever answered
            raise picture.refusal(f"could not be fetched: {type(error).__name__}") from None
        raise picture.refusal(f"is redirected more than {MAX_REDIRECTS} times")

    def _checked(self, picture: Picture, base: URL, reference: str, how: str) -> URL:
        """The same object is checked and requested, so no two parsers can disagree about its host."""
        try:
            url = base.join(URL(reference))
        except ValueError:
            raise picture.refusal(f"{how} a URL that is not valid") from None
        if url.scheme not in ("http", "https"):
            raise picture.refusal(f"{how} a URL that is not HTTP")
        if self._allowed.isdisjoint({(url.raw_host, None), (url.raw_host, url.port)}):
            place = (url.host_port_subcomponent or "")[:256]
            raise picture.refusal(f"{how} {place!r}, which is not in --allowed-media-domains. Send it as data")
        return url


async def _read(response: aiohttp.ClientResponse, picture: Picture, files: dict[str, bytearray]) -> None:
    if response.status != 200:
        raise picture.refusal(f"could not be fetched: its host answered with status {response.status}")
    picture.check_length(response.content_length or 0)
    async for piece in response.content.iter_any():
        files[picture.url] += piece
        picture.check_length(len(files[picture.url]))
        if sum(map(len, files.values())) > MAX_FETCHED_BYTES:
            raise picture.refusal(f"takes the request's URLs over the limit of {MAX_FETCHED_BYTES // 2**20} MiB in all")


def _host_and_port(entry: str) -> tuple[str | None, int | None]:
    try:
        if re.fullmatch(r"([\w.-]+|\[[\da-fA-F:.]+\])(:\d+)?", entry):
            url = URL(f"//{entry}")
            return url.raw_host, url.explicit_port
    except ValueError:
        pass
    raise ValueError(f"--allowed-media-domains takes hosts, like example.com or [::1]:9000, not {entry!r}")
