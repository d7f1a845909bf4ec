"""Estimates of what crosses NVLink and the network. Each GPU has a network card of its own."""

import math
from collections.abc import Iterable

from ....sharding.mesh import Mesh
from ....sharding.traffic import Collective
from .costs import Number, Times
from .machine import Machine


class Links:
    """Its methods add to `times`."""

    def __init__(self, mesh: Mesh, machine: Machine) -> None:
        self._mesh, self._per_host, self._costs = mesh, machine.per_host, machine.costs
        self._link = machine.costs.link_share * machine.gpu.link_bytes_per_second
        self._card = machine.costs.network_share * machine.gpu.network_bytes_per_second

    def run(self, times: Times, work: str, collectives: Iterable[Collective], count: int = 1) -> None:
        """Each of them `count` times."""
        for kind, axes, sent in collectives:
            devices, near = self._group(axes)
            if devices == near:
                latency = "all_reduce_seconds" if kind == "all-reduce" else "nccl_seconds"
                times.add(work, "link_share", count * sent / self._link)
            else:
                # Rings cross between hosts over all of a host's cards. An all-to-all's rows each go by their sender's.
                leaving = (devices - near) / (devices - 1) if "all-to-all" in kind else 1 / near
                staying, latency = 1 - leaving if "all-to-all" in kind else 1, "network_seconds"
                inside, outside = staying * sent / self._link, leaving * sent / self._card
                times.add_longer(work, count, link_share=inside, network_share=outside)
            times.add(work, latency, count * getattr(self._costs, latency))

    def hop(self, times: Times, size: Number) -> None:
        """At each cut of a pipeline, every tp device sends a slice of its rank's rows, which the next stage joins."""
        mesh, work = self._mesh, "hops between stages"
        far = min(mesh.pp, -(-mesh.devices // self._per_host)) - 1
        for cuts, latency, share, rate in [
            (far, "network_seconds", "network_share", self._card),
            (mesh.pp - 1 - far, "nccl_seconds", "link_share", self._link),
        ]:
            times.add(work, latency, cuts * getattr(self._costs, latency))
            times.add(work, share, cuts * size / mesh.tp / rate)
        if mesh.tp > 1:
            self.run(times, work, [Collective("all-gather", ("tp",), (1 - 1 / mesh.tp) * size)], mesh.pp - 1)

    def _group(self, axes: tuple[str, ...]) -> tuple[int, int]:
        """How many devices take part, and how many of them share a host."""
        mesh = self._mesh
        devices = math.prod(getattr(mesh, axis) for axis in axes)
        return devices, min(devices, max(self._per_host // (mesh.tp if axes == ("dp",) else 1), 1))
