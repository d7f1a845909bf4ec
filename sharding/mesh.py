"""The mesh: each device's place along five axes. Imports no JAX.

Devices are numbered host by host, and counted out twice: as dp x tp for attention, and as ep x etp for experts. In both
the second axis runs fastest, so its traffic stays within a host where it can. Each cp neighbours along tp
share out a request's pages.
"""

import itertools
import math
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
    cp: int = 1

    def __str__(self) -> str:
        return format_axes({axis: size for axis, size in vars(self).items() if axis != "cp" or size > 1})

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
    sizes = itertools.product(divisors, repeat=3)
    return [Mesh(dp, devices // dp, ep, cp) for dp, ep, cp in sizes if devices // dp % cp == 0]


def parse_axes(text: str) -> dict[str, int]:
    """The axes that a text such as "dp=2,tp=4" gives."""
    axes: dict[str, int] = {}
    for item in text.split(","):
        match = re.fullmatch(r"\s*(dp|tp|ep|cp)\s*=\s*([1-9][0-9]{0,5})\s*", item)
        if not match:
            raise ValueError(f"--mesh must look like dp=2,tp=4,ep=8, with sizes of at least 1, not {text[:100]!r}")
        if match[1] in axes:
            raise ValueError(f"--mesh gives {match[1]} twice")
        axes[match[1]] = int(match[2])
    if fixes_devices(axes) and (tp := axes.get("tp", 1)) % axes.get("cp", 1):
        raise ValueError(f"--mesh gives cp={axes['cp']}, which must divide tp={tp}")
    if fewest_devices(axes) > MOST_DEVICES:
        raise ValueError(f"--mesh {format_axes(axes)} has more than the limit of {MOST_DEVICES} devices")
    return axes


def format_axes(axes: Mapping[str, int]) -> str:
    return ",".join(f"{axis}={size}" for axis, size in axes.items())


def fixes_devices(axes: Mapping[str, int]) -> bool:
    """Then whichever of dp, tp and cp is left out is 1."""
    return "dp" in axes or "tp" in axes


def fewest_devices(axes: Mapping[str, int]) -> int:
    return axes.get("dp", 1) * axes.get("tp", 1) if fixes_devices(axes) else math.lcm(*axes.values())
