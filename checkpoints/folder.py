"""Finds a model's folder, downloading it if need be, and reads its small files. Imports no JAX."""

import json
from pathlib import Path
from typing import Any, Literal

from ..model.config import Config
from ..model.families import parse_config
from ..model.fields import Fields

SMALL_FILES = ["*.json", "*.jinja", "tiktoken.model"]
SHARD_INDEX = "model.safetensors.index.json"
MANIFEST, UNFINISHED = "ascua.json", "UNFINISHED"  # of a converted checkpoint


def find_model(model: str, *, may_be_config: bool = False) -> Path:
    """A local folder or config file as it is, or the Hugging Face cache's copy of a repository's small files."""
    path = Path(model).expanduser()
    if (path / UNFINISHED).exists():
        raise ValueError(f"{model} is a conversion that has not finished; run `ascua convert` again")
    if path.is_file() and not may_be_config:
        raise ValueError(f"{model} is a config alone; give its folder, or --random-weights")
    if path.exists():
        return path
    if model.startswith(("/", ".", "~")):
        raise ValueError(f"{model} is not a folder")

    from .hub import download  # its library is not installed on every machine that has its models in folders

    folder = download(model, SMALL_FILES)
    read_config(folder)  # an unsupported model is refused before its weights are fetched
    read_quantisation(folder)
    return folder


def fetch_weights(model: str, folder: Path) -> None:
    """Completes the folder that `find_model` gave."""
    if folder != Path(model).expanduser():
        from .hub import download

        download(model, shard_names(folder), revision=folder.name)


def shard_names(folder: Path) -> list[str]:
    index = read_json(folder / SHARD_INDEX, optional=True).get("weight_map", {})
    if not isinstance(index, dict) or not all(isinstance(name, str) for name in index.values()):
        raise ValueError(f"{folder / SHARD_INDEX}: weight_map must give each tensor's file")
    return sorted(set(index.values())) or ["model.safetensors"]


def config_path(model: Path) -> Path:
    return model if model.is_file() else model / "config.json"


def read_config(model: Path, layers: int | None = None) -> Config:
    raw = read_json(config_path(model))
    try:
        return parse_config(raw, layers)
    except ValueError as error:
        raise ValueError(f"{config_path(model)}: {error}") from error


def read_quantisation(model: Path) -> Literal["fp8", "int4", "nvfp4"] | None:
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


def _quantisation(fields: Fields) -> Literal["fp8", "int4", "nvfp4"] | None:
    method = fields.raw.get("quant_method")
    if not fields.raw:
        return None
    if method == "fp8":
        fields.require(fmt="e4m3", weight_block_size=[128, 128])
        return "fp8"
    if method == "modelopt" and (algorithm := fields.raw.get("quant_algo", "NVFP4")) in ("NVFP4", "FP8"):
        return "nvfp4" if algorithm == "NVFP4" else "fp8"
    if method == "compressed-tensors":
        fields.require(transform_config={})
        groups = fields.section("config_groups")
        for weights in (groups.section(name).section("weights") for name in groups.raw):
            weights.require(symmetric=True)
            match weights.raw.get("type"), weights.raw.get("num_bits"):
                case "float", 8:
                    return "fp8"
                case "int", 4:
                    return "int4"
                case "float", 4:
                    return "nvfp4"
                case kind, bits:
                    raise ValueError(f"{bits}-bit {kind} weights are not supported")
        return None
    raise ValueError(f"quant_method {method!r} {fields.raw.get('quant_algo', '')}".strip() + " is not supported")
