"""Records what the heads of support/dspark.py propose. It needs what record_hybrids.py does, and speculators 0.9.0:

PYTHONPATH=..:tests python tests/oracle/record_dspark.py

The head is that library's DSparkDraftModel, run as in training, with one anchor and the drafts so far as the truth. It
has no latent attention, so for K3's kind each layer gets transformers', over the context's rows and then the block's.
"""

import copy
import json
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import record_heads
import record_hybrids
import torch
import transformers
from speculators.models.dspark import DSparkDraftModel, DSparkSpeculatorConfig, core
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

from support import dspark, releases

RENAMED = {
    "context_proj.weight": "fc.weight",
    "context_norm.weight": "hidden_norm.weight",
    "final_norm.weight": "norm.weight",
}


class LatentAttention(deepseek.DeepseekV3Attention):
    def forward(self, hidden_states, target_hidden, position_embeddings, attention_mask, **unused):
        rows, block = torch.cat([target_hidden, hidden_states], 1), hidden_states.shape[1]
        mask = torch.zeros(1, 1, rows.shape[1], rows.shape[1])
        mask[:, :, -block:] = attention_mask
        if self.config.dflash_config.get("causal"):
            mask += torch.full_like(mask, -torch.inf).triu(1)
        return super().forward(rows, position_embeddings, mask)[0][:, -block:], None


def use_latent_attention(model, layers):
    own = transformers.DeepseekV3Config(**{"dflash_config": {}} | layers)
    model.rotary_emb = deepseek.DeepseekV3RotaryEmbedding(own)
    model.rotary_emb.attention_scaling *= own.rope_parameters.get("attn_factor", 1)  # as in SGLang
    for number, layer in enumerate(model.layers):
        layer.self_attn = attention = LatentAttention(own, number)
        attention.q_a_layernorm.variance_epsilon = attention.kv_a_layernorm.variance_epsilon = own.rms_norm_eps


def load_target(folder, name):
    if name == "kimi-k2.5":
        return record_heads.load(folder / "target", releases.RELEASES[name][0], releases.make_release(name)[1])
    return (record_hybrids.load_in_nemo if name == "kimi-k3" else record_hybrids.load_in_transformers)(folder, name, {})


class DSpark:
    def __init__(self, folder, name):
        config, target, self.taps = copy.deepcopy(dspark.CASES[name])
        self.target, self.name, self.lag = load_target(folder, target), name, int(name == "speculators")
        layers = config.get("transformer_layer_config", config) | {"attn_implementation": "eager"}
        del layers["model_type"]
        settings = DSparkSpeculatorConfig(
            transformer_layer_config=transformers.Qwen3Config(**copy.deepcopy(layers)),
            draft_vocab_size=config.get("draft_vocab_size", dspark.VOCABULARY),
            block_size=record_heads.STEPS + self.lag,
            sample_from_anchor=not self.lag,
            aux_hidden_state_layer_ids=self.taps,
            **dspark.MARKOV,
        )
        self.head = DSparkDraftModel(settings).eval()
        if "kv_lora_rank" in layers:
            use_latent_attention(self.head, layers)
        shared, own = releases.make_release(target)[1], dspark.make_head(name)
        tensors = {"lm_head.weight": shared["lm_head.weight"]} | own
        tensors["embed_tokens.weight"] = shared["model.embed_tokens.weight"]
        tensors = {RENAMED.get(key, key): torch.tensor(each.astype(np.float32)) for key, each in tensors.items()}
        missing, unexpected = self.head.load_state_dict(tensors, strict=False)
        assert not unexpected and all(key.startswith("verifier") for key in missing), (missing, unexpected)
        self.vocabulary = np.arange(settings.draft_vocab_size) + own.get("d2t", 0)

    def read(self, prompt):
        """The target's next logits, and its tapped states."""
        model = getattr(self.target.model, "language_model", self.target.model)
        layers, inputs = list(model.layers.children()), {}

        def keep(module, arguments, output):
            inputs[layers.index(module) + 1] = output[0] if isinstance(output, tuple) else output

        def keep_mix(module, arguments):
            inputs[norms.index(module)] = arguments[0]

        norms = [*(layer.input_layernorm for layer in layers), model.norm]
        if self.name == "specforge":  # as in SGLang
            hooks = [norm.register_forward_pre_hook(keep_mix) for norm in norms]
        else:
            hooks = [layer.register_forward_hook(keep) for layer in layers]
        logits, self.prompt = self.target(prompt).logits, prompt
        for hook in hooks:
            hook.remove()
        streams = [inputs[tap].mean(2) if inputs[tap].ndim == 4 else inputs[tap] for tap in self.taps]  # as in vLLM
        return logits[0, -1], torch.cat(streams, -1)

    def step(self, tokens, states):
        """The logits of the draft after `tokens`, which lack the prompt's first."""
        anchor, length = self.prompt.shape[1], self.prompt.shape[1] + 8
        ids = torch.nn.functional.pad(torch.cat([self.prompt[:, :1], tokens], 1), (0, length - 1 - tokens.shape[1]))
        taps = torch.nn.functional.pad(states[:, :anchor], (0, 0, 0, length - anchor))
        is_anchor, last = torch.arange(length)[None] == anchor, torch.zeros(1, length, dspark.HIDDEN)
        with mock.patch.object(core, "compute_metrics", lambda logits, *rest, **more: (logits, None)):
            logits = self.head(taps, ids, is_anchor, last, torch.zeros_like(ids), max_anchors=1)[1]
        return logits[0, tokens.shape[1] - anchor + self.lag], states


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    record_hybrids.replace_fla()
    cases = {}
    for name in dspark.CASES:
        with tempfile.TemporaryDirectory() as folder:
            cases[name] = record_heads.record(DSpark(Path(folder), name))
    recorded = {"transformers": transformers.__version__, "cases": cases}
    Path(__file__).with_name("dspark.json").write_text(json.dumps(recorded, separators=(",", ":")) + "\n")
