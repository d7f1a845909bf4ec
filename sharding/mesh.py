"""The mesh: each device's place along four axes. Imports no JAX.

Devices are numbered host by host, and counted out twice: as dp x tp for attention, and as ep x etp for experts. In both
the second axis runs fastest, so its traffic stays within a host where it can.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

MOST_DEVICES = 4096


@dataclass(frozen=True)
class Mesh:
    dp: int = 1
    tp: int = 1
    ep: int = 1

    def __str__(self) -> str:
        return format_axes(vars(self))

    @property
    def devices(self) -> int:
        return self.dp * self.tp

    @property
    def etp(self) -> int:
        """What ep leaves of the devices."""
        return self.devices // self.ep

    def coordinate(self, axis: str, device: Any) -> Any:
        """`device` is a number, known or traced."""
        return {"dp": device // self.tp, "tp": device % self.tp, "ep": device // self.etp, "etp": device % self.etp}[
            axis
        ]


def all_meshes(devices: int) -> list[Mesh]:
    divisors = [number for number in range(1, devices + 1) if devices % number == 0]
    return [Mesh(dp, devices // dp, ep) for dp in divisors for ep in divisors]


def parse_axes(text: str) -> dict[str, int]:
    """The axes that a text such as "dp=2,tp=4" gives."""
    axes: dict[str, int] = {}
    for item in text.split(","):
        match = re.fullmatch(r"\s*(dp|tp|ep)\s*=\s*([1-9][0-9]{0,5})\s*", item)
        if not match:
            raise ValueError(f"--mesh must look like dp=2,tp=4,ep=8, with sizes of at least 1, not {text[:100]!r}")
        if match[1] in axes:
            raise ValueError(f"--mesh gives {match[1]} twice")
        axes[match[1]] = int(match[2])
    if fewest_devices(axes) > MOST_DEVICES:
        raise ValueError(f"--mesh {format_axes(axes)} has more than the limit of {MOST_DEVICES} devices")
    return axes


def format_axes(axes: Mapping[str, int]) -> str:
    return ",".join(f"{axis}={size}" for axis, size in axes.items())


def fewest_devices(axes: Mapping[str, int]) -> int:
    """dp x tp, where one of them that is left out is 1. With neither, ep."""
    return axes.get("dp", 1) * axes.get("tp", 1) if axes.keys() - {"ep"} else axes.get("ep", 1)
