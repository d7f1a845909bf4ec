"""A checkpoint's processor, from its own files. What they leave out is as the model was published."""

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image

from ....checkpoints.folder import read_json
from ....model.fields import Fields
from ....model.vision.families import CLIP_DEVIATION, CLIP_MEAN
from ..tokenizer import Tokenizer
from .backgrounds import Chessboard, over_white, without_alpha
from .files import Size
from .processors import Glm, Idefics, Kimi, Processor

# The engine normalises as each model was published, so a checkpoint that asks for anything else is refused.
HALVES = {"do_normalize": True, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
CLIP = {"do_normalize": True, "image_mean": [*CLIP_MEAN], "image_std": [*CLIP_DEVIATION]}
SHADES = {"white": 255, "black": 0, "gray": 128}
K3_BOARD = {"pattern": "chessboard", "chessboard_square_size": 8, "chessboard_gray_value": 180}
K3 = {"media_proc_cfg": {"transparent_bg_config": K3_BOARD, "transparent_bg_fill_stage": "after_resize"}}


def read_processor(folder: Path, config: dict[str, Any], tokenizer: Tokenizer) -> Processor:
    """The ValueError says why there is none."""
    if not (reader := READERS.get(config.get("model_type", ""))):
        raise ValueError("this model does not read images")
    own = read_json(folder / "processor_config.json", optional=True).get("image_processor")
    settings = Fields(own or read_json(folder / "preprocessor_config.json", optional=True), "image_processor")
    try:
        processor = reader(Fields(config, "the config"), settings)
        resample = Image.Resampling(settings.raw.get("resample", processor.resample))
    except ValueError as error:
        raise ValueError(f"in the config of its image processor, {error}") from error
    added, tags = tokenizer.added_tokens, re.findall("<.*?>", "".join(processor.markup(Size(1, 1))))
    if processor.placeholder not in added.values() or not added.keys() >= set(tags):
        raise ValueError("its tokenizer lacks the tokens that stand for an image")
    return dataclasses.replace(processor, resample=resample)


def _kimi(config: Fields, settings: Fields) -> Kimi:
    """Moonshot's own settings are in `media_proc_cfg`. Those outside it are transformers'."""
    is_k3, patch = config.raw["model_type"] != "kimi_k25", config.section("vision_config").count("patch_size", 14)
    own = (Fields(K3, "K3") if is_k3 and not settings.raw else settings).section("media_proc_cfg")
    own.require(patch_size=patch, merge_kernel_size=2, fixed_output_tokens=None, **HALVES)
    settings.require(patch_size=patch, merge_size=2, do_resize=True, **HALVES)
    board = own.section("transparent_bg_config")
    return Kimi(
        placeholder=config.count("media_placeholder_token_id", config.raw.get("image_token_id", 163605)),
        patch=patch,
        merge=2,
        patch_limit=own.count("in_patch_limit", settings.count("max_patches", 65536 if is_k3 else 16384)),
        side_limit=own.count("patch_limit_on_one_side", settings.section("size").count("max_height", 512)),
        background=_board(board) if board.raw else without_alpha if own.raw else over_white,
        fills_last=own.raw.get("transparent_bg_fill_stage") == "after_resize",
        names_size=is_k3,
    )


def _board(fields: Fields) -> Chessboard:
    if (pattern := str(fields.raw.get("pattern", "black"))) in SHADES:
        return Chessboard(SHADES[pattern], SHADES[pattern])
    fields.require(pattern="chessboard")
    shades = [fields.raw.get("chessboard_white_value", 255), fields.raw.get("chessboard_gray_value", 200)]
    if any(shade not in range(256) for shade in shades):
        raise ValueError("the chessboard's values must be from 0 to 255")
    first, second = shades[:: 1 if fields.switch("chessboard_square_on_top_left", True) else -1]
    return Chessboard(first, second, fields.count("chessboard_square_size", 16))


def _glm(config: Fields, settings: Fields) -> Glm:
    tower = config.section("vision_config")
    patch, merge = tower.count("patch_size", 14), tower.count("spatial_merge_size", 2)
    settings.require(patch_size=patch, merge_size=merge, patch_expand_factor=1, do_resize=True, **CLIP)
    return Glm(
        placeholder=config.count("image_token_id", 154854),
        patch=patch,
        merge=merge,
        min_tokens=settings.count("min_image_tokens", 16),
        max_tokens=settings.count("max_image_tokens", 8000),
    )


def _idefics(config: Fields, settings: Fields) -> Idefics:
    tower = config.section("vision_config")
    side = tower.count("image_size", 512)
    settings.require(do_resize=True, **HALVES)
    settings.section("max_image_size").require(longest_edge=side)
    if (longest := settings.section("size").count("longest_edge", 4 * side)) > 6 * side:
        raise ValueError("longest_edge must be at most 6 tiles, which are all that have names")
    return Idefics(
        placeholder=config.count("image_token_id"),
        patch=tower.count("patch_size", 16),
        merge=config.count("scale_factor", 2),
        resample=Image.Resampling.LANCZOS,
        side=side,
        longest=longest,
        splits=settings.switch("do_image_splitting", True),
    )


READERS: dict[str, Callable[[Fields, Fields], Processor]] = {"glm5_next": _glm, "idefics3": _idefics}
READERS |= dict.fromkeys(("kimi_k25", "kimi_k3", "kimi_k31"), _kimi)
