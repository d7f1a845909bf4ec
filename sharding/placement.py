"""Which experts each device holds, layer by layer: the file of `--expert-placement`. Imports no JAX."""

import json
from collections.abc import Container, Mapping, Set
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, NoReturn

from .balance import balance_evenly
from .files import read_text

MOST_FILE_BYTES = 2**22


@dataclass(frozen=True)
class Placement:
    """Slots are counted device by device. A layer that it does not list, such as a draft head's, is placed evenly."""

    layers: Mapping[int, tuple[int, ...]] = field(default_factory=dict)  # by the model's number: each slot's expert
    redundant: int = 0  # slots beyond one for each expert
    devices: int = 0  # that a file was made for
    origin: str = ""  # the option that asked for it

    def __bool__(self) -> bool:
        return bool(self.origin)

    @staticmethod
    def of(given: Mapping[str, Any] | None, redundant: int | None) -> "Placement":
        """Takes what `read_placement` gave."""
        if not given:
            return (
                Placement(redundant=redundant, origin=f"--redundant-experts {redundant}") if redundant else Placement()
            )
        layers = {int(layer): tuple(each for own in lists for each in own) for layer, lists in given["layers"].items()}
        first, devices = next(iter(layers.values())), len(next(iter(given["layers"].values())))
        return Placement(layers, len(first) - len(set(first)), devices, f"--expert-placement {given['file']}")

    def held(self, layer: int, experts: int, devices: int) -> tuple[int, ...]:
        """Each slot's expert."""
        if layer in self.layers:
            return self.layers[layer]
        return balance_evenly(experts, devices, self.redundant) if self.redundant else tuple(range(experts))

    def check_redundant(self, asked: int | None) -> None:
        if asked not in (None, self.redundant):
            self._refuse(f"it has {self.redundant} redundant experts, but --redundant-experts is {asked}")

    def check_model(self, experts: int, routed: Set[int], unused: Container[int]) -> None:
        """The model has so many experts in each of its `routed` layers. Those that are `unused` do not count."""
        if self and not routed:
            self._refuse("the model has no experts")
        if not self.layers:
            return
        if (own := len(set(next(iter(self.layers.values()))))) != experts:
            self._refuse(f"it places {own} experts in a layer, but the model has {experts}")
        if missing := routed - self.layers.keys():
            self._refuse(f"it lacks layer {min(missing)}, which has experts")
        if others := [layer for layer in self.layers if layer not in routed and layer not in unused]:
            self._refuse(f"it places layer {others[0]}, but the model has no such layer with experts")

    def check_devices(self, devices: int) -> None:
        """The mesh splits experts over so many."""
        if self.devices not in (0, devices):
            self._refuse(f"it was made for experts on {self.devices} devices (ep={self.devices}), not on {devices}")
        if self and devices == 1:
            self._refuse("it needs experts on several devices, as with ep above 1")

    def _refuse(self, reason: str) -> NoReturn:
        raise ValueError(f"{self.origin}: {reason}")


def read_placement(given: str | PathLike[str] | Mapping[str, Any]) -> dict[str, Any]:
    """A file's JSON, or the same as a mapping. It is checked, and kept with the file's name."""
    name = str(given.get("file", "(a mapping)") if isinstance(given, Mapping) else given)
    try:
        found = given if isinstance(given, Mapping) else json.loads(read_text(Path(given), MOST_FILE_BYTES))
        return {"file": name, "layers": _read_layers(found.get("layers") if isinstance(found, Mapping) else None)}
    except (ValueError, RecursionError) as error:
        raise ValueError(f"--expert-placement {name}: {error}") from error


def format_placement(layers: Mapping[int, list[list[int]]]) -> str:
    """With a line for each layer."""
    lines = ",\n".join(f'  "{layer}": {json.dumps(lists)}' for layer, lists in layers.items())
    return f'{{"layers": {{\n{lines}\n}}}}\n'


def _read_layers(given: Any) -> dict[str, list[list[int]]]:
    if not isinstance(given, Mapping) or not given:
        raise ValueError('it must have "layers", with each device\'s experts by layer; `ascua place` makes such a file')
    layers, shapes = {}, set()
    for layer, lists in given.items():
        is_lists = _is_list(lists) and all(_is_list(own) and all(type(each) is int for each in own) for own in lists)
        if not str(layer).isdecimal() or not is_lists:
            raise ValueError(f"layer {str(layer)[:20]!r} must be a number, with a list of experts for each device")
        experts = {each for own in lists for each in own}
        if lacking := set(range(len(experts))) - experts:
            raise ValueError(f"layer {layer} has expert {min(lacking)} on no device")
        shapes |= {(len(lists), len(own), len(experts)) for own in lists}
        if len(shapes) > 1:
            raise ValueError(f"all layers and devices must have equally many experts, but layer {layer} differs")
        layers[str(layer)] = [list(own) for own in lists]
    return layers


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0
