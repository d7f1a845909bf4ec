"""Opens whatever a folder holds, and checks it against the config before any weight is read."""

import logging
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from ..model.config import Config
from ..model.decoder import Decoder
from ..model.drafts.configs import DRAFT
from ..model.layers.parameters import layer_of
from ..model.vision.config import Vision
from ..model.vision.tower import Tower
from .folder import MANIFEST
from .names import VISION
from .orbax import open_converted
from .published import open_published
from .stored import EMBEDDING, HEAD, Checkpoint, expected_tensors

log = logging.getLogger(__name__)

NOT_NEEDED = {
    "stored rotary frequencies": re.compile(r".*rotary_emb\.(inv_freq|cos_cached|sin_cached)"),
    "scales for activations or the cache": re.compile(
        r".*[._](input|input_global|output|activation|[qkv]|kv|prob)_(scale|zero_point)"
    ),
    "zero points of symmetric weights": re.compile(r".*\.weight_zero_point"),
    "indexers in layers that reuse a choice": re.compile(r".*\.self_attn\.indexer\..*"),
    "a draft head's embedding and maps of tokens": re.compile(r"draft\.(embed_tokens\.weight|t2d|d2t)"),
    "a draft head's estimate of its own acceptance": re.compile(r"draft\.confidence_head\..*"),
}


def open_checkpoint(folder: Path, config: Config) -> Checkpoint:
    """Exactly the tensors that the decoder needs, but for those of a draft head that has a folder of its own."""
    shapes = {name: shape for name, shape in _shapes(config).items() if not name.startswith(DRAFT)}
    found = open_converted(folder) if (folder / MANIFEST).exists() else open_published(folder, shapes)
    if config.tied_head and (either := found.get(EMBEDDING) or found.get(HEAD)):
        found = dict.fromkeys((EMBEDDING, HEAD), either) | found
    for name in (name for name in shapes if name.endswith(".A_log") and name in found):
        found[name] = replace(found[name], shape=min(found[name].shape, shapes[name]))  # K3 pads its heads to 128
    needed = _pick(folder, found, shapes)
    _report_unused(folder, sorted(name for name in found.keys() - needed.keys() if not VISION.fullmatch(name)), config)
    return needed


def open_with_mtp(folder: Path, config: Config) -> tuple[Checkpoint, Config, str]:
    """With the model's MTP layer as its head. If that cannot be had, it is left out, and the text says why."""
    if not config.mtp:
        return open_checkpoint(folder, config), config, ""
    try:
        return open_checkpoint(folder, with_mtp := replace(config, head=config.mtp)), with_mtp, ""
    except ValueError as error:  # if the fault is not the layer's, it comes again
        return open_checkpoint(folder, config), config, str(error)


def open_head(folder: Path, config: Config) -> tuple[Checkpoint, Config]:
    """The head's tensors. The config is corrected by what they show: whether it has logits of its own."""
    assert config.head
    published = open_published(folder, _Everything())
    found = {
        DRAFT + name.removeprefix("model.").replace("midlayer.", "layers.0."): own for name, own in published.items()
    }
    has_logits = f"{DRAFT}{HEAD}" in found or config.head.config.vocab != config.vocab
    config = replace(config, head=replace(config.head, has_logits=has_logits))
    shapes = {name: shape for name, shape in _shapes(config).items() if name.startswith(DRAFT)}
    needed = _pick(folder, found, shapes)
    _report_unused(folder, sorted(found.keys() - needed.keys()), config)
    return needed, config


def open_tower(folder: Path, vision: Vision) -> Checkpoint:
    """Apart from the rest, as a model serves text whatever is wrong with these."""
    shapes, is_converted = (
        {name: shape for name, shape, _ in expected_tensors(Tower(vision))},
        (folder / MANIFEST).exists(),
    )
    found = open_converted(folder) if is_converted else open_published(folder, shapes, only=VISION)
    if not found.keys() & shapes.keys():
        raise ValueError("the checkpoint has none of its tensors" + "; convert it again to keep them" * is_converted)
    return _pick(folder, found, shapes)


class _Everything:
    def __contains__(self, name: object) -> bool:
        return True


def _shapes(config: Config) -> dict[str, tuple[int, ...]]:
    return {name: shape for name, shape, _ in expected_tensors(Decoder(config))}


def _pick(folder: Path, found: Checkpoint, shapes: dict[str, tuple[int, ...]]) -> Checkpoint:
    for name, shape in shapes.items():
        if name not in found:
            raise ValueError(f"{folder}: tensor {name.removeprefix(DRAFT)} is missing")
        if found[name].shape != shape:
            sizes = f"{list(found[name].shape)}, where config.json implies {list(shape)}"
            raise ValueError(f"{found[name].origin}: tensor {name.removeprefix(DRAFT)} is {sizes}")
    return {name: found[name] for name in shapes}


def _report_unused(folder: Path, names: list[str], config: Config) -> None:
    """As in transformers, an unknown tensor stops nothing: training leaves value heads and the like behind."""
    reasons: Counter[str] = Counter()
    unknown = []
    for name in names:
        if layer_of(name) in config.unused_layers:
            reasons["layers that are not run"] += 1
        elif reason := next((reason for reason, pattern in NOT_NEEDED.items() if pattern.fullmatch(name)), None):
            reasons[reason] += 1
        else:
            unknown.append(name.removeprefix(DRAFT))
    if reasons:
        log.info("Tensors not loaded: %s", "; ".join(f"{count} of {reason}" for reason, count in reasons.items()))
    if unknown:
        listed = ", ".join(unknown[:3]) + f" and {len(unknown) - 3} more" * (len(unknown) > 3)
        log.warning("%s has tensors that its config.json has no use for, which are not loaded: %s", folder, listed)
