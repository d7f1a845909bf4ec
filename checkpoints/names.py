"""Tools save one model under several names. Here its tensors get those that the publishers of Kimi and GLM use."""

import math
import re
from dataclasses import replace

from ..kernels.weights import FP8_BLOCK
from .shards import Raw

RENAMES = {
    r"^(model\.)?(language|text)_model\.": "",
    r"^(?=visual\.)": "model.",
    r"^model\.(?=vision_tower\.|mm_projector\.)": "",
    r"^(?=(layers|blocks|embed_tokens|norm)\.)": "model.",
    r"^model\.blocks\.": "model.layers.",  # transformers gives K2.5's layers the name of its vision tower's
    r"block_sparse_moe\.router\.(layer\.)?": "mlp.gate.",
    r"block_sparse_moe\.input_linear\.weight": "mlp.experts.gate_up_proj",
    r"block_sparse_moe\.output_linear\.weight": "mlp.experts.down_proj",
    r"block_sparse_moe\.": "mlp.",
    r"(?<=\d)\.w1\.": ".gate_proj.",
    r"(?<=\d)\.w2\.": ".down_proj.",
    r"(?<=\d)\.w3\.": ".up_proj.",
    r"\.forget_gate\.": ".",  # this and the next are transformers' names in memory
    r"\.(attn|ffn)_hc\.": r".hc_\1_",
}
VISION = re.compile(r"(model\.)?(visual|vision_tower|vision_model|connector|mm_projector|multi_modal_projector)\..*")
STACKED = re.compile(r"(.*\.mlp\.experts\.)(gate_up|down)_proj(|_scale_inv)")


def standard_name(name: str) -> str:
    for pattern, replacement in RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def standard_tensors(raws: dict[str, Raw]) -> dict[str, Raw]:
    renamed: dict[str, Raw] = {}
    for given, raw in raws.items():
        for name, part in _standard_shapes(standard_name(given), raw).items():
            if renamed.setdefault(name, part) is not part:
                raise ValueError(f"{raw.path}: tensor {given} is also in {renamed[name].path.name}, by another name")
    return renamed


def _standard_shapes(name: str, raw: Raw) -> dict[str, Raw]:
    """The decay's rates and the convolutions' taps are stored with axes of one, which are dropped."""
    if name.endswith(".A_log"):
        return {name: replace(raw, shape=(math.prod(raw.shape),))}
    if len(raw.shape) > 2 and VISION.fullmatch(name):  # a table of positions, or a convolution: a matrix either way
        cut = -1 if ".pos_emb." in name else 1
        return {name: replace(raw, shape=(math.prod(raw.shape[:cut]), math.prod(raw.shape[cut:])))}
    if not (name.endswith("conv1d.weight") and len(raw.shape) == 3 and raw.shape[1] == 1):
        return _unstack(name, raw)
    channels, _, taps = raw.shape
    is_joined = name.endswith(".self_attn.conv1d.weight") and channels % 3 == 0  # as transformers has them in memory
    names = [name.replace("conv1d", f"{part}_conv1d") for part in "qkv"] if is_joined else [name]
    return dict(zip(names, raw.split(len(names), (channels // len(names), taps)), strict=True))


def _unstack(name: str, raw: Raw) -> dict[str, Raw]:
    """Granite, and transformers in memory, keep a layer's experts in two tensors."""
    if len(raw.shape) != 3 or not (match := STACKED.fullmatch(name)):
        return {name: raw}
    (experts, rows, columns), parts = raw.shape, match[2].split("_")
    if rows % len(parts) or (raw.dtype == "F8_E4M3" and len(parts) > 1 and rows // 2 % FP8_BLOCK):
        raise ValueError(f"{raw.path}: tensor {name} cannot be halved between blocks of its {rows} rows")
    names = [f"{match[1]}{expert}.{part}_proj.weight{match[3]}" for expert in range(experts) for part in parts]
    return dict(zip(names, raw.split(len(names), (rows // len(parts), columns)), strict=True))
