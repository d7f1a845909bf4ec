"""Small random models that see, as their publishers write them, and pictures for them. It needs only NumPy."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from ascua.tests.support import releases, tiny

PLACEHOLDER = 258
MOON = {"patch_size": 14, "merge_kernel_size": [2, 2], "init_pos_emb_height": 6, "init_pos_emb_width": 6}
MOON |= {"vt_hidden_size": 24, "vt_intermediate_size": 40, "vt_num_attention_heads": 2, "vt_num_hidden_layers": 2}
GLM = {"depth": 2, "hidden_size": 24, "num_heads": 2, "intermediate_size": 40, "projection_intermediate_size": 48}
SIGLIP = {"hidden_size": 24, "num_attention_heads": 2, "intermediate_size": 40, "num_hidden_layers": 2}
CONFIGS = {  # what is beside text_config
    "kimi-k2.5": {"media_placeholder_token_id": PLACEHOLDER, "vision_config": MOON},
    "kimi-k3": {
        "media_placeholder_token_id": PLACEHOLDER,
        "vision_config": MOON | {"qkv_hidden_size": 32, "init_pos_emb_width": 5, "projector_ln_eps": 0.1},
    },
    "glm-5.3-flash": {
        "image_token_id": PLACEHOLDER,
        "vision_config": GLM | {"out_hidden_size": 160, "swiglu_limit": 1.5, "rms_norm_eps": 0.01},
    },
    "smolvlm": {
        "model_type": "idefics3",
        "image_token_id": PLACEHOLDER,
        "scale_factor": 4,
        "vision_config": SIGLIP | {"image_size": 64, "patch_size": 4},
    },
}
# The heights and widths of each prompt's pictures. They need padding, or resizing too, as noted.
SIZES = {
    "kimi-k2.5": [[(250, 300), (28, 56)], [(20, 7400)]],  # shrunk to 7168
    "kimi-k3": [[(250, 300), (84, 70)], [(7400, 20)]],
    "glm-5.3-flash": [[(250, 300), (112, 140)], [(30, 45)]],  # grown to 16 tokens
    "smolvlm": [[(64, 64), (90, 50)]],  # each is squeezed into one tile
}


def picture(height, width):
    """Stripes and noise, [height, width, 3]."""
    rng, (rows, columns) = np.random.RandomState(height + width), np.indices((height, width, 1))[:2]
    stripes = np.sin(rows / rng.uniform(3, 30, 3) + columns / rng.uniform(3, 30, 3))
    return (128 + 90 * stripes + rng.uniform(-30, 30, (height, width, 3))).astype(np.uint8)


def flag():
    """Japan's, for a trained model."""
    rows, columns = np.indices((200, 300, 1))[:2]
    return np.where(np.hypot(rows - 100, columns - 150) < 60, (190, 0, 45), 255).astype(np.uint8)


def prompt_around(counts):
    """For images of so many tokens. The first crosses the end of a page."""
    prompt = tiny.random_prompt(50, seed=0)
    for count in counts:
        prompt += [PLACEHOLDER] * count + tiny.random_prompt(7, seed=count)
    return prompt


def _with_biases(shapes):
    return {f"{name}.weight": shape for name, shape in shapes.items()} | {
        f"{name}.bias": shape[:1] for name, shape in shapes.items()
    }


def _moon(own, hidden):
    width, inner, is_k3 = own["vt_hidden_size"], own["vt_intermediate_size"], "qkv_hidden_size" in own
    attended = own.get("qkv_hidden_size", width)
    block = {"norm0": (width,), "norm1": (width,), "wqkv": (3 * attended, width), "wo": (width, attended)}
    block |= {"mlp.fc0": (inner, width), "mlp.fc1": (width, inner)}
    shapes = {f"vision_tower.encoder.blocks.{n}.{name}": shape for n in range(2) for name, shape in block.items()}
    shapes |= {"vision_tower.patch_embed.proj": (width, 3, 14, 14), "vision_tower.encoder.final_layernorm": (width,)}
    shapes |= {"mm_projector.proj.0": (4 * width, 4 * width), "mm_projector.proj.2": (hidden, 4 * width)}
    shapes |= {"mm_projector.post_norm": (hidden,)} if is_k3 else {"mm_projector.pre_norm": (width,)}
    shapes = {name: shape for name, shape in _with_biases(shapes).items() if not (is_k3 and name.endswith("bias"))}
    table = own["init_pos_emb_height"], own["init_pos_emb_width"], width
    return shapes | {"vision_tower.patch_embed.pos_emb.weight": table}


def _glm(own, hidden):
    width, inner, wide = own["hidden_size"], own["intermediate_size"], own["projection_intermediate_size"]
    block = {"attn.qkv": (3 * width, width), "attn.proj": (width, width), "mlp.down_proj": (width, inner)}
    block = _with_biases(block | {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width)})
    block |= {f"norm{n}.weight": (width,) for n in (1, 2)} | {f"attn.{n}_norm.weight": (width // 2,) for n in "qk"}
    shapes = {f"blocks.{n}.{name}": shape for n in range(2) for name, shape in block.items()}
    shapes |= _with_biases({"patch_embed.proj": (width, 3, 2, 14, 14), "downsample": (hidden, width, 2, 2)})
    shapes |= _with_biases({"merger.post_projection_norm": (hidden,)}) | {"post_layernorm.weight": (width,)}
    merger = {"proj": (hidden, hidden), "gate_proj": (wide, hidden), "up_proj": (wide, hidden)}
    shapes |= {f"merger.{name}.weight": shape for name, shape in (merger | {"down_proj": (hidden, wide)}).items()}
    return {f"model.visual.{name}": shape for name, shape in shapes.items()}


def _siglip(own, hidden):
    width, inner = own["hidden_size"], own["intermediate_size"]
    block = {f"self_attn.{name}_proj": (width, width) for name in ("q", "k", "v", "out")}
    block |= {"layer_norm1": (width,), "layer_norm2": (width,), "mlp.fc1": (inner, width), "mlp.fc2": (width, inner)}
    shapes = {f"encoder.layers.{n}.{name}": shape for n in range(2) for name, shape in block.items()}
    shapes = _with_biases(shapes | {"embeddings.patch_embedding": (width, 3, 4, 4), "post_layernorm": (width,)})
    shapes["embeddings.position_embedding.weight"] = (256, width)
    shapes = {f"model.vision_model.{name}": shape for name, shape in shapes.items()}
    return shapes | {"model.connector.modality_projection.proj.weight": (hidden, 16 * width)}


def tower_tensors(name, seed=0):
    shapes = {"kimi": _moon, "glm": _glm, "smolvlm": _siglip}[name.partition("-")[0]]
    rng, tensors = np.random.RandomState(seed), {}
    for key, shape in shapes(CONFIGS[name]["vision_config"], 128 if name == "smolvlm" else 160).items():
        size = 0.3 if len(shape) == 1 else 1 if "pos" in key else np.prod(shape[1:]) ** -0.5
        tensors[key] = (("norm" in key and "bias" not in key) + size * rng.normal(size=shape)).astype(
            ml_dtypes.bfloat16
        )
    return tensors


def write_seeing(folder, name, seed=0):
    """A release with its tower, which has a file of its own."""
    if name == "smolvlm":
        tiny.write_model(folder, "llama")
        text = tiny.random_tensors(tiny.CONFIGS["llama"])
        text = {key.replace("model.", "model.text_model.", 1): tensor for key, tensor in text.items()}
        save_file(text | tower_tensors(name, seed), folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(CONFIGS[name] | {"text_config": tiny.CONFIGS["llama"]}))
        return folder
    return add_tower(releases.write_release(folder, name), name, seed)


def add_tower(folder, name, seed=0):
    save_file(tensors := tower_tensors(name, seed), folder / "vision.safetensors")
    index, config = (
        json.loads((folder / file).read_text()) for file in ("model.safetensors.index.json", "config.json")
    )
    index["weight_map"] |= dict.fromkeys(tensors, "vision.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config | CONFIGS[name]))
    return folder
