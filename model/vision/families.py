"""Reads each family's vision_config. Imports no JAX."""

from typing import Any

from ..fields import Fields
from .config import Gate, Gelu, Join, Matrix, Positions, Scaling, Vision

CLIP_MEAN, CLIP_DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
GLM_TOKENS = 8000
KIMI_SIDE = 512  # the most patches along one
# torch's defaults. RMSNorm's is that of float32, whatever its input is.
LAYER_NORM_EPS, RMS_NORM_EPS = 1e-5, 2.0**-23
SAVED_NAMES = {  # transformers' for Moonshot's
    "vt_hidden_size": "hidden_size",
    "vt_intermediate_size": "intermediate_size",
    "vt_num_attention_heads": "num_attention_heads",
    "vt_num_hidden_layers": "num_hidden_layers",
    "init_pos_emb_height": "pos_emb_height",
    "init_pos_emb_width": "pos_emb_width",
}


def parse_vision(raw: Any) -> Vision | None:
    """None if the model has no tower."""
    fields = Fields(raw, "the config")
    read = READERS.get(fields.raw.get("model_type", ""))
    return read(fields, fields.section("vision_config")) if read and "vision_config" in fields.raw else None


def _kimi(whole: Fields, own: Fields) -> Vision:
    is_k3 = whole.raw["model_type"] != "kimi_k25"
    own = own.with_aliases({name: saved for name, saved in SAVED_NAMES.items() if name not in own.raw})
    own.require(merge_kernel_size=[2, 2], merge_type="sd2_tpool", pos_emb_type="divided_fixed", mlp_type="mlp2")
    own.require(activation_func="gelu_pytorch_tanh", projector_hidden_act="gelu")
    own.require(
        norm_type="rmsnorm" if is_k3 else "layernorm",
        mm_projector_type="patchmergerv2" if is_k3 else "patchmerger",
        pos_emb_interpolation_mode="bilinear" if is_k3 else "bicubic",
    )
    width, inner, heads, patch = map(
        own.count, ("vt_hidden_size", "vt_intermediate_size", "vt_num_attention_heads", "patch_size")
    )
    attended, hidden = own.count("qkv_hidden_size", width, unit=4 * heads), _hidden(whole)
    patch_bias, bias, mlp_bias = (
        own.switch(name, not is_k3) for name in ("patch_embed_proj_bias", "attn_bias", "linear_bias")
    )

    def norm(name: str) -> Scaling:
        return Scaling(name, width, RMS_NORM_EPS if is_k3 else LAYER_NORM_EPS, not is_k3)

    eps = own.number("projector_ln_eps", whole.number("projection_layer_norm_eps", 1e-5))
    projector = (
        Join(4),
        Matrix(("mm_projector.proj.0",), 4 * width, 4 * width, not is_k3),
        Gelu(),
        Matrix(("mm_projector.proj.2",), 4 * width, hidden, not is_k3),
    )
    if is_k3:
        projector = *projector, Scaling("mm_projector.post_norm", hidden, eps, False)
    else:
        projector = Scaling("mm_projector.pre_norm", width, eps, True), *projector
    limit, table = 2**16 if is_k3 else 2**14, (own.count("init_pos_emb_height"), own.count("init_pos_emb_width"))
    return Vision(
        placeholder=whole.count("media_placeholder_token_id", whole.count("image_token_id", 163605)),
        patch=patch,
        merge=2,
        max_patches=limit + 4 * (KIMI_SIDE + limit // KIMI_SIDE),  # the limit counts whole patches, before padding
        embedding=Matrix(("vision_tower.patch_embed.proj",), 3 * patch**2, width, patch_bias),
        positions=Positions("vision_tower.patch_embed.pos_emb.weight", *table, is_bicubic=not is_k3),
        layers=own.count("vt_num_hidden_layers"),
        prefix="vision_tower.encoder.blocks.",
        heads=heads,
        rope="interleaved",
        norm=norm("norm0"),
        qkv=Matrix(("wqkv",), width, 3 * attended, bias),
        out=Matrix(("wo",), attended, width, bias),
        mlp=(
            norm("norm1"),
            Matrix(("mlp.fc0",), width, inner, mlp_bias),
            Gelu(by_tanh=True),
            Matrix(("mlp.fc1",), inner, width, mlp_bias),
        ),
        projector=(norm("vision_tower.encoder.final_layernorm"), *projector),
    )


def _glm(whole: Fields, own: Fields) -> Vision:
    hidden, heads, merger = _hidden(whole), own.count("num_heads"), "model.visual.merger"
    own.require(hidden_act="silu", in_channels=3, out_hidden_size=hidden)
    width, inner = own.count("hidden_size", unit=4 * heads), own.count("intermediate_size")
    patch, merge = own.count("patch_size", 14), own.count("spatial_merge_size", 2)
    frames, wide = own.count("temporal_patch_size", 2), own.count("projection_intermediate_size")
    bias, gate = own.switch("attention_bias", True), Gate(own.number("swiglu_limit", 10))

    def norm(name: str, width: int = width) -> Scaling:
        return Scaling(name, width, own.number("rms_norm_eps", 1e-5), False)

    return Vision(
        placeholder=whole.count("image_token_id", 154854),
        patch=patch,
        merge=merge,
        max_patches=GLM_TOKENS * merge**2,
        mean=CLIP_MEAN,
        deviation=CLIP_DEVIATION,
        frames=frames,
        embedding=Matrix(("model.visual.patch_embed.proj",), 3 * frames * patch**2, width, True),
        positions=None,
        layers=own.count("depth"),
        prefix="model.visual.blocks.",
        heads=heads,
        rope="halves",
        norm=norm("norm1"),
        qkv=Matrix(("attn.qkv",), width, 3 * width, bias),
        qk_norms=(norm("attn.q_norm", width // heads), norm("attn.k_norm", width // heads)),
        out=Matrix(("attn.proj",), width, width, bias),
        mlp=(
            norm("norm2"),
            Matrix(("mlp.gate_proj", "mlp.up_proj"), width, inner, bias),
            gate,
            Matrix(("mlp.down_proj",), inner, width, bias),
        ),
        projector=(
            norm("model.visual.post_layernorm"),
            Join(merge**2, by_channel=True),
            Matrix(("model.visual.downsample",), merge**2 * width, hidden, True),
            Matrix((f"{merger}.proj",), hidden, hidden, False),
            Scaling(f"{merger}.post_projection_norm", hidden, LAYER_NORM_EPS, True),
            Gelu(),
            Matrix((f"{merger}.gate_proj", f"{merger}.up_proj"), hidden, wide, False),
            gate,
            Matrix((f"{merger}.down_proj",), wide, hidden, False),
        ),
    )


def _smolvlm(whole: Fields, own: Fields) -> Vision:
    """SigLIP, which sees one square tile at a time."""
    own.require(hidden_act="gelu_pytorch_tanh", num_channels=3)
    patch, merge, heads = own.count("patch_size"), whole.count("scale_factor", 2), own.count("num_attention_heads")
    width, inner = own.count("hidden_size", unit=heads), own.count("intermediate_size", 3072)
    side, tower = own.count("image_size", unit=patch * merge) // patch, "model.vision_model"

    def norm(name: str) -> Scaling:
        return Scaling(name, width, own.number("layer_norm_eps", 1e-6), True)

    return Vision(
        placeholder=whole.count("image_token_id"),
        patch=patch,
        merge=merge,
        max_patches=side**2,
        embedding=Matrix((f"{tower}.embeddings.patch_embedding",), 3 * patch**2, width, True),
        positions=Positions(f"{tower}.embeddings.position_embedding.weight", side, side, is_bicubic=False),
        layers=own.count("num_hidden_layers", 12),
        prefix=f"{tower}.encoder.layers.",
        heads=heads,
        rope=None,
        norm=norm("layer_norm1"),
        qkv=Matrix(tuple(f"self_attn.{part}_proj" for part in "qkv"), width, width, True),
        out=Matrix(("self_attn.out_proj",), width, width, True),
        mlp=(
            norm("layer_norm2"),
            Matrix(("mlp.fc1",), width, inner, True),
            Gelu(by_tanh=True),
            Matrix(("mlp.fc2",), inner, width, True),
        ),
        projector=(
            norm(f"{tower}.post_layernorm"),
            Join(merge**2),
            Matrix(("model.connector.modality_projection.proj",), merge**2 * width, _hidden(whole), False),
        ),
    )


def _hidden(whole: Fields) -> int:
    return whole.section("text_config").count("hidden_size")


READERS = {"glm5_next": _glm, "idefics3": _smolvlm, **dict.fromkeys(("kimi_k25", "kimi_k3", "kimi_k31"), _kimi)}
