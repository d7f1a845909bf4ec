"""Typed access to a published config, with errors that name the field."""

import math
from collections.abc import Mapping
from typing import Any


class Fields:
    def __init__(self, raw: Any, name: str) -> None:
        if not isinstance(raw, Mapping):
            raise ValueError(f"{name} must be an object")
        self.given = raw  # with its nulls
        self.raw = {key: value for key, value in raw.items() if value is not None}
        self._names: dict[str, str] = {}

    def section(self, key: str) -> "Fields":
        return Fields(self.raw.get(key, {}), key)

    def number(self, key: str, default: float | None = None) -> float:
        """Positive, or 0 if that is the default."""
        value = self.raw.get(key, default)
        if value is None:
            raise ValueError(f"{self.name(key)} is missing")
        if type(value) not in (int, float) or not (0 < value < math.inf or value == default):
            raise ValueError(f"{self.name(key)} must be a positive number, not {value!r}")
        return value

    def count(self, key: str, default: int | None = None, *, unit: int = 1) -> int:
        if (value := self.number(key, default)) % unit:
            wanted = "whole number" if unit == 1 else f"multiple of {unit}"
            raise ValueError(f"{self.name(key)} must be a {wanted}, not {value!r}")
        return int(value)

    def switch(self, key: str, default: bool = False) -> bool:
        if not isinstance(value := self.raw.get(key, default), bool):
            raise ValueError(f"{key} must be true or false, not {value!r}")
        return value

    def numbers(self, key: str) -> list[int]:
        values = self.raw.get(key)
        if not isinstance(values, list) or any(type(each) is not int for each in values):
            raise ValueError(f"{self.name(key)} must be a list of whole numbers, not {values!r}")
        return values

    def each_layer(self, key: str, layers: int, no: str, yes: str, *, may_end_early: bool = False) -> list[bool] | None:
        """The layers after an early end are `yes`."""
        if (values := self.raw.get(key)) is None:
            return None
        is_known = isinstance(values, list | str) and all(item in (no, yes) for item in values)
        if not is_known or (len(values) < layers and not may_end_early):
            raise ValueError(f"{key} must hold {no!r} or {yes!r} for each of the {layers} layers")
        return [layer >= len(values) or values[layer] == yes for layer in range(layers)]

    def with_aliases(self, aliases: Mapping[str, str]) -> "Fields":
        """Each key of `aliases` is read from the field that it maps to, if that is there. Errors name the latter."""
        found = {key: self.given[alias] for key, alias in aliases.items() if alias in self.given}
        fields = Fields({**self.given, **found}, "the config")
        fields._names = {key: alias for key, alias in aliases.items() if key in found or key not in self.raw}
        return fields

    def name(self, key: str) -> str:
        return self._names.get(key, key)

    def require(self, **supported: Any) -> None:
        for key, value in supported.items():
            if self.raw.get(key, value) != value:
                raise ValueError(f"{self.name(key)} = {self.raw[key]!r} is not supported")
