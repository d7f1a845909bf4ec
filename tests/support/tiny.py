"""Small random checkpoints in the publishers' form. The oracle's script imports this too, so it needs only NumPy."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

END, START = 256, 257
SPECIAL_TOKENS = {"<|end|>": END, "<|start|>": START}
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
COMMON = {
    "vocab_size": 259,  # one more than the tokenizer has, and a multiple of nothing
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "intermediate_size": 64,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "eos_token_id": END,
}
CONFIGS = {
    "granitemoe": COMMON
    | {
        "model_type": "granitemoe",
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "attention_multiplier": 0.2,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.7,
        "logits_scaling": 0.5,
        "tie_word_embeddings": True,
        "rope_theta": 50_000.0,
        "dtype": "bfloat16",
    },
    # What the trained models lack: biases, a head of its own, scaled rope, float32 on disk.
    "llama": COMMON
    | {
        "model_type": "llama",
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "attention_bias": True,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 10_000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
        "dtype": "float32",
    },
}


def random_tensor(rng, name, shape):
    """Norms and biases too: their usual ones and zeros would hide a loader's mistakes."""
    return name.endswith("norm.weight") + rng.normal(size=shape) * (shape[-1] ** -0.5 if shape[1:] else 0.3)


def random_tensors(config):
    hidden, width, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    dim = config.get("head_dim", hidden // heads)
    kv = config["num_key_value_heads"] * dim
    attention = {"q": (heads * dim, hidden), "k": (kv, hidden), "v": (kv, hidden), "o": (hidden, heads * dim)}
    layer = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    layer |= {f"self_attn.{name}_proj.weight": shape for name, shape in attention.items()}
    if config.get("attention_bias"):
        layer |= {f"self_attn.{name}_proj.bias": shape[:1] for name, shape in attention.items()}
    if experts := config.get("num_local_experts"):
        layer["block_sparse_moe.router.layer.weight"] = (experts, hidden)
        layer["block_sparse_moe.input_linear.weight"] = (experts, 2 * width, hidden)
        layer["block_sparse_moe.output_linear.weight"] = (experts, hidden, width)
    else:
        layer |= {f"mlp.{name}_proj.weight": (width, hidden) for name in ("gate", "up")}
        layer["mlp.down_proj.weight"] = (hidden, width)
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}

    rng = np.random.RandomState(0)  # unlike default_rng, its stream never changes
    dtype = ml_dtypes.bfloat16 if config["dtype"] == "bfloat16" else np.float32
    tensors = {name: random_tensor(rng, name, shape) for name, shape in shapes.items()}
    tensors["model.norm.weight"] *= rng.choice([-1, 1], hidden)  # or a tied head only ever repeats its input
    return {name: tensor.astype(dtype) for name, tensor in tensors.items()}


def write_tokenizer(folder, added=(), template=TEMPLATE):
    """A token for each byte, numbered by its value, the special tokens, and others, of which <|these|> are special."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    vocab = {chr(byte): byte for byte in printable} | {chr(256 + index): byte for index, byte in enumerate(others)}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": id, "content": text} | flags for text, id in SPECIAL_TOKENS.items()]
        + [flags | {"id": id, "content": text, "special": "|" in text} for id, text in enumerate(added, START + 1)],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template, "eos_token": "<|end|>"}))


def write_model(folder, family="granitemoe", **changes):
    config = CONFIGS[family] | changes
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(random_tensors(config), folder / "model.safetensors")
    write_tokenizer(folder)
    return folder


def random_prompt(length, seed):
    return np.random.RandomState(seed).randint(0, 256, length).tolist()
