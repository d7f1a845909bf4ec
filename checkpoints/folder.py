"""Finds a model's folder, downloading it if need be, and reads its small files. Imports no JAX."""

import json
import logging
from pathlib import Path
from typing import Any, Literal

from ..model.config import Config, Head
from ..model.drafts.configs import parse_head
from ..model.families import parse_config
from ..model.fields import Fields
from ..model.vision.config import Vision
from ..model.vision.families import parse_vision

log = logging.getLogger(__name__)

SMALL_FILES = ["*.json", "*.jinja", "tiktoken.model"]
SHARD_INDEX, ONLY_SHARD = "model.safetensors.index.json", "model.safetensors"
MANIFEST, UNFINISHED = "ascua.json", "UNFINISHED"  # of a converted checkpoint

Quantisation = Literal["fp8", "int4", "mxfp4", "nvfp4"]


def find_model(model: str, revision: str | None = None, *, may_be_config: bool = False, is_head: bool = False) -> Path:
    """A local folder or config file as it is, or the Hugging Face cache's copy of a repository's small files."""
    path = Path(model).expanduser()
    if (path / UNFINISHED).exists():
        raise ValueError(f"{model} is a conversion that has not finished; run `ascua convert` again")
    if path.is_file() and not may_be_config:
        raise ValueError(f"{model} is a config alone; give its folder, or --random-weights")
    if path.exists():
        if revision:
            log.warning("Ignoring --revision, since %s is on this machine", model)
        return path
    if model.startswith(("/", ".", "~")):
        raise ValueError(f"{model} is not a folder")

    from .hub import download  # its library is not installed on every machine that has its models in folders

    folder = download(model, SMALL_FILES, revision)
    if not is_head:
        read_config(folder)  # an unsupported model is refused before its weights are fetched
    read_quantisation(folder)
    return folder


def fetch_weights(model: str, folder: Path) -> None:
    """Completes the folder that `find_model` gave."""
    if folder != Path(model).expanduser():
        from .hub import download

        for files in (sorted(set(read_index(folder).values())), [ONLY_SHARD], ["*.safetensors"]):
            if files:
                download(model, files, folder.name, are_weights=True)
                if any((folder / name).exists() for name in shard_names(folder)):
                    return


def read_index(folder: Path) -> dict[str, str]:
    """Each tensor's file. Empty if there is no index, or only one that was left behind when its files were merged."""
    index = read_json(folder / SHARD_INDEX, optional=True).get("weight_map", {})
    if not isinstance(index, dict) or not all(isinstance(name, str) for name in index.values()):
        raise ValueError(f"{folder / SHARD_INDEX}: weight_map must give each tensor's file")
    is_stale = (folder / ONLY_SHARD).exists() and not any((folder / name).exists() for name in set(index.values()))
    return {} if is_stale else index


def shard_names(folder: Path) -> list[str]:
    """With no index, and no file of the usual name, they are all that there are, as in vLLM."""
    if index := read_index(folder):
        return sorted(set(index.values()))
    found = sorted(path.name for path in folder.glob("[!.]*.safetensors"))
    return found if found and ONLY_SHARD not in found else [ONLY_SHARD]


def config_path(model: Path) -> Path:
    return model if model.is_file() else model / "config.json"


def read_config(model: Path, layers: int | None = None) -> Config:
    raw = read_json(config_path(model))
    try:
        return parse_config(raw, layers)
    except ValueError as error:
        raise ValueError(f"{config_path(model)}: {error}") from error


def read_vision(model: Path) -> Vision | None:
    return parse_vision(read_json(config_path(model)))


def read_head(folder: Path, target: Config) -> Head:
    raw = read_json(config_path(folder))
    try:
        return parse_head(raw, target)
    except ValueError as error:
        raise ValueError(f"{config_path(folder)}: {error}") from error


def read_quantisation(model: Path) -> Quantisation | None:
    """What the config says of its experts. The tensors decide; this refuses schemes that they would hide."""
    raw = read_json(config_path(model))
    try:
        config = Fields(raw, "the config")
        section = config if "quantization_config" in config.raw else config.section("text_config")
        return _quantisation(section.section("quantization_config"))
    except ValueError as error:
        raise ValueError(f"{config_path(model)}: in quantization_config, {error}") from error


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        parsed = json.loads(path.read_bytes())  # from bytes, json detects a BOM and UTF-16
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from error
    except ValueError as error:
        raise ValueError(f"{path} is {why_unreadable(path, f'not valid JSON: {error}')}") from error
    if not isinstance(parsed, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return parsed


def why_unreadable(path: Path, otherwise: str) -> str:
    with path.open("rb") as file:
        is_pointer = file.read(64).startswith(b"version https://git-lfs")
    return "a Git LFS pointer; run `git lfs pull`" if is_pointer else otherwise


def _quantisation(fields: Fields) -> Quantisation | None:
    method, algorithm = fields.raw.get("quant_method"), fields.raw.get("quant_algo", "NVFP4")
    if not fields.raw:
        return None
    if method in ("fp8", "fbgemm_fp8"):
        fields.require(fmt="e4m3", weight_block_size=[128, 128])
        return "fp8"
    is_modelopt = method in ("modelopt", "modelopt_fp4") or (not method and "quant_algo" in fields.raw)
    if is_modelopt and algorithm in ("NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        return "nvfp4" if "NVFP4" in algorithm else "fp8"
    if method == "compressed-tensors":
        fields.require(transform_config={})
        groups = fields.section("config_groups")
        schemes = [groups.section(name).section("weights") for name in groups.raw]
        formats: set[Quantisation] = {_compressed(weights) for weights in schemes if weights.raw}
        return max(formats, default=None)  # of four bits and eight, the experts have four
    raise ValueError(f"quant_method {method!r} {fields.raw.get('quant_algo', '')}".strip() + " is not supported")


def _compressed(weights: Fields) -> Quantisation:
    weights.require(symmetric=True)
    match weights.raw.get("type"), weights.raw.get("num_bits"):
        case "float", 8:
            return "fp8"
        case "int", 4:
            return "int4"
        case "float", 4:
            return "mxfp4" if weights.raw.get("group_size") == 32 else "nvfp4"
        case kind, bits:
            raise ValueError(f"{bits}-bit {kind} weights are not supported")
