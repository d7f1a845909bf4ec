"""Records what others' code computes for the models with recurrent layers. It needs what record.py does, with
transformers 5.27, and `pip install --no-deps nemo-automodel==0.7.0`:

PYTHONPATH=..:tests python tests/oracle/record_hybrids.py [NAME ...]

Kimi-Linear and GLM-5.3-Flash are transformers'. Kimi K3 is NVIDIA NeMo's, which reads the files as they are on disk.
Nobody has published K3.1 in PyTorch, so it is NeMo's K3 with a mask from transformers' GLM-5 indexer.
"""

import json
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from nemo_automodel.components.models.common import BackendConfig
from nemo_automodel.components.models.kimi_k3 import model as nemo
from nemo_automodel.components.models.kimi_k3.config import KimiK3TextConfig
from record import continue_greedily
from safetensors.numpy import save_file
from safetensors.torch import load_file
from transformers.models.glm5_next import modeling_glm5_next as flash
from transformers.models.glm_moe_dsa.modeling_glm_moe_dsa import GlmMoeDsaIndexer

from support import hybrids, releases, tiny

SMALL_TOWER = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 8, "projection_intermediate_size": 8}


def load_in_transformers(folder, name, changes, other_weights=()):
    config = hybrids.published_config(name, releases.RELEASES[name][0] | changes | {"dtype": "float32"})
    config.pop("quantization_config", None)
    (folder / "config.json").write_text(json.dumps(config | {"vision_config": SMALL_TOWER | {"out_hidden_size": 8}}))
    weights = releases.make_release(name, **changes)[1] | dict(other_weights)
    save_file({hybrids.published_name(name, key): weights[key] for key in weights}, folder / "model.safetensors")
    kind = flash.Glm5NextForConditionalGeneration if name.startswith("glm") else transformers.KimiLinearForCausalLM
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, loading = kind.from_pretrained(folder, **options)
    assert all("visual" in key for keys in loading.values() for key in keys), loading
    return model


class ShortConvolution(torch.nn.Conv1d):
    def __init__(self, hidden_size, kernel_size, activation, dtype):
        super().__init__(hidden_size, hidden_size, kernel_size, groups=hidden_size, padding=kernel_size - 1, bias=False)

    def forward(self, x, **unused):
        return torch.nn.functional.silu(super().forward(x.mT)[..., : x.shape[1]].mT), None


def replace_fla():
    """NeMo calls flash-linear-attention, which needs a GPU. transformers has the same operations in PyTorch."""
    nemo._require_fla = lambda: None
    nemo.ShortConvolution = ShortConvolution
    nemo.FusedRMSNormGated = flash.Glm5NextTextRMSNormGated
    nemo.chunk_kda = lambda q, k, v, **more: flash.recurrent_kimi_delta_attention(q, k, v, **more)


def add_indexer(attention, config, weights):
    own = config["dsa_config"]
    sizes = {"index_n_heads": own["index_num_heads"], "qk_rope_head_dim": 0}
    indexer = GlmMoeDsaIndexer(SimpleNamespace(**config | own | sizes), 0)
    indexer.load_state_dict(weights)
    indexer.k_norm.eps = config["rms_norm_eps"]  # as in vLLM and SGLang

    def mask(module, arguments, named):
        x = named["hidden_states"]
        counts, no_angles = torch.arange(x.shape[1] + 1)[None], x[..., :0]  # its mask is a running count of tokens
        chosen = indexer(x, module.q_a_layernorm(module.q_a_proj(x)), (no_angles, no_angles), counts)
        hidden = torch.full((*x.shape[:2], x.shape[1] + 1), -torch.inf).scatter(2, chosen.long() % (x.shape[1] + 1), 0)
        return arguments, named | {"attention_mask": named["attention_mask"] + hidden[:, None, :, :-1]}

    attention.register_forward_pre_hook(mask, with_kwargs=True)


def load_in_nemo(folder, name, changes):
    releases.write_release(folder, name, **changes)
    config = json.loads((folder / "config.json").read_text())["text_config"]
    del config["quantization_config"]
    backend = BackendConfig(attn="eager", linear="torch", rms_norm="torch", experts="torch", dispatcher="torch")
    model = nemo.KimiK3ForCausalLM(
        KimiK3TextConfig(**config, torch_dtype="float32", kda_use_fused_gate=False), None, backend
    )
    tensors = {key: tensor for path in folder.glob("*.safetensors") for key, tensor in load_file(path).items()}
    weights = model.state_dict_adapter.from_hf(tensors)
    missing, unexpected = model.load_state_dict(weights, strict=False)
    assert not missing and all(".indexer." in key or "mm_projector" in key for key in unexpected), (missing, unexpected)
    for number in config.get("dsa_config", {}).get("dsa_layers", ()):
        prefix = f"model.layers.{number - 1}.self_attn.indexer."
        own = {key.removeprefix(prefix): weights[key] for key in weights if key.startswith(prefix)}
        add_indexer(model.model.layers[str(number - 1)].self_attn, config, own)
    return model.eval()


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    replace_fla()
    cases = {name: (name, {}) for name in hybrids.NAMES} | {
        f"{name}-odd": (name, hybrids.ODD[name]) for name in hybrids.ODD
    }
    for case in sys.argv[1:] or cases:
        name, changes = cases[case]
        with tempfile.TemporaryDirectory() as folder:
            model = (load_in_nemo if name.startswith("kimi-k3") else load_in_transformers)(Path(folder), name, changes)
            runs = [continue_greedily(model, tiny.random_prompt(length, seed=length)) for length in (50, 130)]
        recorded = {"transformers": transformers.__version__, "runs": runs}
        Path(__file__).with_name(f"{case}.json").write_text(json.dumps(recorded, separators=(",", ":")) + "\n")
