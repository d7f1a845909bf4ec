"""Small random draft heads and their targets, on disk as their publishers write them. It needs only NumPy."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from ascua.tests.support import releases, tiny

HIDDEN, VOCABULARY = releases.COMMON["hidden_size"], releases.COMMON["vocab_size"]
EAGLE_COMMON = {  # its epsilon and its rotary settings are not the target's
    "hidden_size": HIDDEN,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "hidden_act": "silu",
    "rms_norm_eps": 3e-2,
    "vocab_size": VOCABULARY,
    "torch_dtype": "bfloat16",
    "eos_token_id": tiny.END,
}
EAGLE_LATENT = EAGLE_COMMON | {
    "architectures": ["Eagle3DeepseekV2ForCausalLM"],
    "model_type": "kimi_k2",
    "num_key_value_heads": 4,
    **{key: value for key, value in releases.LATENT.items() if key.endswith(("_rank", "_head_dim"))},
    "rope_theta": 50_000.0,
    "rope_scaling": releases.YARN | {"beta_fast": 1.0, "beta_slow": 1.0},
}
EAGLE_3 = EAGLE_LATENT | {
    "draft_vocab_size": VOCABULARY,
    "eagle_config": {
        "eagle_aux_hidden_state_layer_ids": [1, 2, 4],
        "use_aux_hidden_state": True,
        "use_input_layernorm_in_first_layer": True,
        "use_last_layernorm": True,
        "use_mtp_layernorm": False,
    },
}
EAGLE_3_1 = EAGLE_LATENT | {
    "draft_vocab_size": 100,
    "eagle_aux_hidden_state_layer_ids": [1, 3, 5],
    "fc_norm": True,
    "norm_output": True,
}
EAGLE_LLAMA = EAGLE_COMMON | {
    "architectures": ["LlamaForCausalLMEagle3"],
    "model_type": "llama",
    "num_key_value_heads": 2,
    "head_dim": 64,
    "draft_vocab_size": 120,
    "max_position_embeddings": 8192,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": False,
}
MTP = {  # a release, and the changes to its config
    "glm-4.5-air": {},
    "glm-4.7": {},
    "glm-4.7-flash": {},
    "glm-5": {},
    "glm-5.2": {"index_share_for_mtp_iteration": True},
    "glm-5.3-flash": {"index_share_for_mtp_iteration": True},
}
EAGLE_TARGET = "kimi-k2.5"
EAGLE = {  # the head's config, its layer's name, and the target's depth
    "eagle3-mla": (EAGLE_3, "midlayer", 6),
    "eagle3.1-mla": (EAGLE_3_1, "layers.0", 6),
    "eagle3-llama": (EAGLE_LLAMA, "midlayer", 8),
}
CASES = [*MTP, *EAGLE]


def random_tensors(shapes, rng):
    kinds = {key: "norm.weight" if "norm." in key else key for key in shapes}  # `fc_norm.0.weight` is a norm's too
    return {key: tiny.random_tensor(rng, kinds[key], shape).astype(ml_dtypes.bfloat16) for key, shape in shapes.items()}


def make_mtp(name):
    """The MTP layer's tensors on disk, and the float32 weights that they stand for."""
    config = releases.RELEASES[name][0]
    depth = config["num_hidden_layers"]
    prefix = f"model.layers.{depth}."
    indexers = [*config.get("indexer_types", ["full"] * depth), "full"]
    deeper = releases.make_release(name, num_hidden_layers=depth + 1, indexer_types=indexers)
    on_disk, weights = ({key: part[key] for key in part if key.startswith(prefix)} for part in deeper)
    shapes = {f"{prefix}{norm}.weight": (HIDDEN,) for norm in ("enorm", "hnorm", "shared_head.norm")}
    own = random_tensors(shapes | {f"{prefix}eh_proj.weight": (HIDDEN, 2 * HIDDEN)}, np.random.RandomState(1))
    return on_disk | own, weights | {key: tensor.astype(np.float32) for key, tensor in own.items()}


def make_eagle(name):
    """The head's tensors on disk. It has no embedding of its own."""
    config, layer, _ = EAGLE[name]
    width, vocabulary = config["intermediate_size"], config["draft_vocab_size"]
    attention = releases.attention_shapes(config | {"hidden_size": 2 * HIDDEN, "use_qk_norm": False}, False)
    attention["o_proj.weight"] = (HIDDEN, attention["o_proj.weight"][1])
    shapes = {f"{layer}.self_attn.{key}": shape for key, shape in attention.items() if not key.endswith("bias")}
    shapes |= {f"{layer}.mlp.{part}_proj.weight": (width, HIDDEN) for part in ("gate", "up")}
    shapes |= {f"{layer}.mlp.down_proj.weight": (HIDDEN, width)}
    shapes |= {"fc.weight": (HIDDEN, 3 * HIDDEN), "lm_head.weight": (vocabulary, HIDDEN)}
    norms = ["norm", f"{layer}.input_layernorm", f"{layer}.hidden_norm", f"{layer}.post_attention_layernorm"]
    norms += [f"fc_norm.{stream}" for stream in range(3) if config.get("fc_norm")]
    rng = np.random.RandomState(1)
    tensors = random_tensors(shapes | {f"{norm}.weight": (HIDDEN,) for norm in norms}, rng)
    return tensors | token_maps(vocabulary, rng) if vocabulary < VOCABULARY else tensors


def token_maps(vocabulary, rng):
    kept = np.sort(rng.permutation(VOCABULARY)[:vocabulary])
    return {"d2t": (kept - np.arange(vocabulary)).astype(np.int64), "t2d": np.isin(np.arange(VOCABULARY), kept)}


def write_case(folder, name):
    """The target's folder, and what to speculate with: "mtp" or the head's folder."""
    target, head = folder / "target", folder / "head"
    if name in MTP:
        return releases.write_release(target, name, make_mtp(name)[0], **MTP[name]), "mtp"
    config, _, depth = EAGLE[name]
    head.mkdir(parents=True, exist_ok=True)
    (head / "config.json").write_text(json.dumps(config))
    save_file(make_eagle(name), head / "model.safetensors")
    return releases.write_release(target, EAGLE_TARGET, num_hidden_layers=depth), head
