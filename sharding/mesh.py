"""The mesh: each device's place along six axes. Imports no JAX.

Devices are numbered host by host, and counted out twice: as dp x tp for attention, and as ep x etp for experts. In both
the second axis runs fastest, so its traffic stays within a host where it can. Each cp neighbours along tp
share out a request's pages. A pipeline has pp such sets of devices, each for a run of the layers.
"""

import itertools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

MOST_DEVICES = 4096
RARE_AXES = ("cp", "pp")


@dataclass(frozen=True)
class Mesh:
    dp: int = 1
    tp: int = 1
    ep: int = 1
    cp: int = 1
    pp: int = 1

    def __str__(self) -> str:
        return format_axes({axis: size for axis, size in vars(self).items() if axis not in RARE_AXES or size > 1})

    @property
    def devices(self) -> int:
        return self.pp * self.stage_devices

    @property
    def stage_devices(self) -> int:
        """Those that run a layer together."""
        return self.dp * self.tp

    @property
    def etp(self) -> int:
        """What ep leaves of them."""
        return self.stage_devices // self.ep

    def coordinate(self, axis: str, device: Any) -> Any:
        """`device` is a number within its stage, known or traced."""
        return {"dp": device // self.tp, "tp": device % self.tp, "ep": device // self.etp, "etp": device % self.etp}[
            axis
        ]


def all_meshes(devices: int, pp: int = 1) -> list[Mesh]:
    own, rest = divmod(devices, pp)
    divisors = [number for number in range(1, own + 1) if not rest and own % number == 0]
    sizes = itertools.product(divisors, repeat=3)
    return [Mesh(dp, own // dp, ep, cp, pp) for dp, ep, cp in sizes if own // dp % cp == 0]


def parse_axes(text: str) -> dict[str, int]:
    """The axes that a text such as "dp=2,tp=4" gives."""
    axes: dict[str, int] = {}
    for item in text.split(","):
        match = re.fullmatch(r"\s*(dp|tp|ep|cp|pp)\s*=\s*([1-9][0-9]{0,5})\s*", item)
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
    """Then whichever of dp, tp, cp and pp is left out is 1."""
    return "dp" in axes or "tp" in axes


def fewest_devices(axes: Mapping[str, int]) -> int:
    mesh = Mesh(**axes)
    return mesh.devices if fixes_devices(axes) else mesh.pp * math.lcm(mesh.ep, mesh.cp)
