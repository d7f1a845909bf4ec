"""What a request gets for the sampling settings that it leaves out, if not OpenAI's defaults."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ...checkpoints.folder import read_json
from .errors import InvalidRequest
from .fields import parse_fields
from .sampling import Sampling

log = logging.getLogger(__name__)

FILE, LIMIT = "generation_config.json", "max_new_tokens"
SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")  # with LIMIT, those that vLLM reads


@dataclass(frozen=True)
class Defaults:
    settings: tuple[tuple[str, float], ...] = ()
    max_tokens: int | None = None  # also the most that a request gets, as in vLLM

    def fill(self, fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {name: value for name, value in self.settings if fields.get(name) is None}

    def limit(self, sampling: Sampling) -> Sampling:
        if not self.max_tokens or (sampling.max_tokens is not None and sampling.max_tokens <= self.max_tokens):
            return sampling
        least = min(sampling.min_tokens, self.max_tokens)
        return msgspec.structs.replace(sampling, max_tokens=self.max_tokens, min_tokens=least)


NO_DEFAULTS = Defaults()


def read_defaults(model: Path, choice: str, overrides: str | None) -> Defaults:
    """From the values of --generation-config and --override-generation-config."""
    if choice == "off" and not overrides:
        return NO_DEFAULTS
    found = {}
    if choice != "off":
        path = (model if choice == "auto" else Path(choice).expanduser()) / FILE
        found = _checked(read_json(path, optional=choice == "auto"), str(path))
    given = json.loads(overrides or "{}")
    if unknown := given.keys() - {*SETTINGS, LIMIT}:
        raise ValueError(f"--override-generation-config takes {', '.join(SETTINGS)} and {LIMIT}, not {min(unknown)}")
    found |= _checked(given, "--override-generation-config")
    if found:
        log.info("Sampling by default with %s", ", ".join(f"{name} {value}" for name, value in found.items()))
    else:
        log.warning("Keeping the usual sampling defaults: the model has no %s that recommends others", FILE)
    most = found.pop(LIMIT, None)
    return Defaults(tuple(found.items()), most)


def _checked(config: dict[str, Any], source: str) -> dict[str, Any]:
    found = {name: config[name] for name in (*SETTINGS, LIMIT) if config.get(name) is not None}
    try:
        parse_fields(found, Sampling)
    except InvalidRequest as error:
        raise ValueError(f"{source}: {error}") from error
    if type(most := found.get(LIMIT, 1)) is not int or most < 1:
        raise ValueError(f"{source}: {LIMIT} must be a whole number of at least 1, not {most!r}")
    return found
