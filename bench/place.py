"""`ascua place`: from the measured load on experts, a file for `--expert-placement`."""

import asyncio
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import aiohttp
import msgspec
import numpy as np

from ..sharding.balance import balance
from ..sharding.placement import format_placement
from .load.client import Server, base_url, require_success
from .load.reply import Failure
from .support.files import read_text

SECONDS = 30  # that a server may stay silent

Counts = list[list[Annotated[float, msgspec.Meta(ge=0, le=2**53)]]]


class _Measured(msgspec.Struct):
    """An answer of /expert_load, or a sweep's report, or one of its rows."""

    load: Counts | None = None
    prefill_load: Counts | None = None
    rows: list["_Measured"] = []

    def counts(self) -> list[Counts]:
        return [*filter(None, [self.load, self.prefill_load]), *(each for row in self.rows for each in row.counts())]


def place(sources: Sequence[str], devices: int, redundant: int, out: Path, key: str | None) -> None:
    load = read_load(sources, key)
    layers = place_layers(load, devices, redundant)
    out.write_text(format_placement(layers))
    found = f"the busiest device has {imbalance(load, layers):.3f} times the mean"
    if load.shape[1] % devices == 0:
        found += f", against {imbalance(load, in_order(load, devices)):.3f} in order"
    print(f"On these {load.sum():,.0f} rows, {found}.")
    print(f"Serve with: --expert-placement {out}, on a mesh with ep={devices}")


def read_load(sources: Sequence[str], key: str | None = None) -> np.ndarray:
    """[layers, experts], summed over servers and files."""
    total = None
    for source in sources:
        name, text = asyncio.run(_fetch(source, key)) if "://" in source else (source, read_text(Path(source)))
        try:
            found = msgspec.json.decode(text, type=_Measured).counts()
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(f"{name} is no answer of /expert_load and no report of a sweep: {error}") from None
        if not found:
            raise ValueError(f'{name} has no "load" of experts')
        for counts in found:
            total = np.zeros((len(counts), len(counts[0]))) if total is None else total
            if list(map(len, counts)) != list(map(len, total)):
                raise ValueError(f"{name} has a load that is not of {len(total)} layers of {total.shape[1]} experts")
            total += counts
    if total is None or not total.any():
        raise ValueError("no expert has had a row yet; send typical requests first")
    return total


def place_layers(load: np.ndarray, devices: int, redundant: int = 0) -> dict[int, list[list[int]]]:
    """Without the layers that had no rows, as those are dense."""
    return {layer: balance(own, devices, redundant) for layer, own in enumerate(load) if own.any()}


def in_order(load: np.ndarray, devices: int) -> dict[int, list[list[int]]]:
    """As experts lie without a placement."""
    return {layer: np.arange(len(own)).reshape(devices, -1).tolist() for layer, own in enumerate(load)}


def imbalance(load: np.ndarray, layers: Mapping[int, list[list[int]]]) -> float:
    """The busiest device's rows over the mean, each summed over layers. An expert's copies share its rows equally."""
    rows = np.array([(load[layer] / np.bincount(np.ravel(held)))[held].sum(axis=1) for layer, held in layers.items()])
    return float(rows.max(axis=1).sum() / rows.mean(axis=1).sum())


async def _fetch(url: str, key: str | None) -> tuple[str, bytes]:
    server = Server(base_url(url.rstrip("/").removesuffix("/expert_load")).parent, key, SECONDS)
    try:
        async with server.connect() as http, http.get(server.url("expert_load"), allow_redirects=False) as response:
            await require_success(response)
            return server.name, await response.read()
    except (aiohttp.ClientError, OSError, Failure) as error:
        raise ValueError(f"{server.name} gave no /expert_load: {server.failure(error)}") from None
