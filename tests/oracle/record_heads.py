"""Records what the draft heads of support/heads.py propose, according to transformers. It needs what
record_hybrids.py does:

PYTHONPATH=..:tests python tests/oracle/record_heads.py [NAME ...]

Row t of a head takes the embedding of token t+1 and the target's state at t. No cache is kept: each draft step adds
a row and computes all of them again.
"""

import itertools
import json
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from record import correct_latent_norms
from record_hybrids import load_in_transformers
from safetensors.numpy import save_file
from transformers.modeling_layers import MtpModel
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek
from transformers.models.llama import modeling_llama as llama

from support import heads, hybrids, releases, tiny

STEPS, STRIDE, MARGIN = 3, 4, 0.01
# The layers whose inputs are read. SGLang takes the nested ids for outputs, and vLLM the top-level ones for inputs.
TAPS = {"eagle3-mla": [2, 3, 5], "eagle3.1-mla": [1, 3, 5], "eagle3-llama": [2, 4, 5]}


def load(folder, config, weights, unused=()):
    folder.mkdir()
    model_type = config["model_type"].replace("kimi_k2", "deepseek_v3")
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "float32", "model_type": model_type}))
    save_file(weights | dict(unused), folder / "model.safetensors")
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    assert not loading["missing_keys"] and (unused or not any(loading.values())), loading
    correct_latent_norms(model)
    return model


def normalise(states, weight, config):
    return torch.nn.functional.rms_norm(states, weight.shape, weight, config["rms_norm_eps"])


class Mtp:
    """GLM's MTP layer: a model of one layer, whose final norm is `shared_head.norm`, behind `eh_proj`."""

    def __init__(self, folder, name):
        self.config = releases.RELEASES[name][0] | heads.MTP[name]
        weights, layer = releases.make_release(name)[1], heads.make_mtp(name)[1]
        self.target = load(folder / "target", self.config, weights, unused=layer)
        self.vocabulary = range(self.config["vocab_size"])

        layer = {key.split(".", 3)[3]: weight for key, weight in layer.items()}
        self.own = {key: torch.tensor(layer.pop(f"{key}.weight")) for key in ("enorm", "hnorm", "eh_proj")}
        shared = {key: weights[key] for key in ("model.embed_tokens.weight", "lm_head.weight")}
        shared["model.norm.weight"] = layer.pop("shared_head.norm.weight")
        single = self.config | {"num_hidden_layers": 1, "first_k_dense_replace": 0, "indexer_types": ["full"]}
        single["mlp_layer_types"] = ["sparse"]
        self.head = load(folder / "head", single, shared | {f"model.layers.0.{key}": layer[key] for key in layer})
        if self.config.get("index_share_for_mtp_iteration"):
            self.head.model.layers[0].self_attn.indexer.register_forward_hook(self.share_selection)

    def share_selection(self, module, inputs, selected):
        selected[:, self.prompt_length :] = selected[:, self.prompt_length - 1, None]

    def read(self, prompt):
        """The target's next logits, and the head's input states."""
        self.prompt_length = prompt.shape[1]
        states = self.target.model(prompt).last_hidden_state
        return self.target.lm_head(states[0, -1]), states

    def step(self, tokens, states):
        """The last row's logits, and the states to feed back."""
        embedded = normalise(self.target.model.embed_tokens(tokens), self.own["enorm"], self.config)
        joined = torch.cat([embedded, normalise(states, self.own["hnorm"], self.config)], -1)
        states = self.head.model(inputs_embeds=joined @ self.own["eh_proj"].T).last_hidden_state
        return self.target.lm_head(states[0, -1]), states


class NativeMtp(Mtp):
    """transformers' own MtpModel, which also vouches for the wrapping that GLM-5 needs."""

    def __init__(self, folder, name):
        super().__init__(folder, name)
        # This is how it finds the layer, and it knows only the depths of the real models.
        self.target._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{self.config['num_hidden_layers']}.*"]
        self.target.config.update({"num_mtp_layers": 1, "mtp_mlp_layer_types": ["sparse"]})
        self.native = MtpModel.from_pretrained(self.target).eval()
        correct_latent_norms(self.native)

    def step(self, tokens, states):
        output = self.native.forward_layer(0, states, torch.arange(tokens.shape[1])[None], None, input_ids=tokens)
        torch.testing.assert_close(output, super().step(tokens, states)[1], atol=1e-4, rtol=0)
        return self.native.shared_head(output[0, -1]), output


class FlashMtp(Mtp):
    """transformers' layer after the last, with its connections to the four streams made plain."""

    def __init__(self, folder, name):
        self.config = releases.RELEASES[name][0] | heads.MTP[name]
        self.vocabulary, prefix = range(self.config["vocab_size"]), f"model.layers.{self.config['num_hidden_layers']}."
        whole = load_in_transformers(folder, name, {})
        self.target = SimpleNamespace(model=whole.model.language_model, lm_head=whole.lm_head)

        layer = {key.removeprefix(prefix): weight for key, weight in heads.make_mtp(name)[1].items()}
        self.own = {key: torch.tensor(layer.pop(f"{key}.weight")) for key in ("enorm", "hnorm", "eh_proj")}
        single = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "mlp_layer_types": ["sparse"], "hc_mult": 1}
        single |= {"layer_types": ["deepseek_sparse_attention"], "linear_attn_config": {}}
        weights = {"model.norm.weight": layer.pop("shared_head.norm.weight")}
        weights |= {f"model.layers.0.{key}": weight for key, weight in layer.items()}
        (folder / "head").mkdir()
        self.head = SimpleNamespace(
            model=load_in_transformers(folder / "head", name, single, weights).model.language_model
        )
        (block,) = self.head.model.layers
        block.attn_hc.forward = block.ffn_hc.forward = lambda x: (torch.ones(1), torch.ones(1, 1), x[:, :, 0])
        block.self_attn.indexer.register_forward_hook(self.share_selection)


class EagleLayer(torch.nn.Module):
    """transformers' attention and MLP, with the attention's inputs twice as wide."""

    def __init__(self, config):
        super().__init__()
        hidden, epsilon = config["hidden_size"], config["rms_norm_eps"]
        settings = {key: value for key, value in config.items() if key != "model_type"}
        settings = json.loads(json.dumps(settings)) | {"attn_implementation": "eager"}  # transformers edits its input
        if "kv_lora_rank" in config:
            settings = transformers.DeepseekV3Config(**{"max_position_embeddings": 8192} | settings)
            self.self_attn = deepseek.DeepseekV3Attention(settings, 0)
            self.rotary = deepseek.DeepseekV3RotaryEmbedding(settings)
            self.self_attn.q_a_layernorm.variance_epsilon = self.self_attn.kv_a_layernorm.variance_epsilon = epsilon
            widened = ["q_a_proj", "kv_a_proj_with_mqa"]
        else:
            settings = transformers.LlamaConfig(**settings)
            self.self_attn, self.rotary = llama.LlamaAttention(settings, 0), llama.LlamaRotaryEmbedding(settings)
            widened = ["q_proj", "k_proj", "v_proj"]
        for name in widened:
            setattr(
                self.self_attn, name, torch.nn.Linear(2 * hidden, getattr(self.self_attn, name).out_features, False)
            )
        self.mlp = deepseek.DeepseekV3MLP(settings)  # the same as Llama's
        self.input_layernorm, self.hidden_norm, self.post_attention_layernorm = (
            llama.LlamaRMSNorm(hidden, epsilon) for _ in range(3)
        )

    def forward(self, embedded, states, positions, mask, cache=None):
        joined = torch.cat([self.input_layernorm(embedded), self.hidden_norm(states)], -1)
        states = states + self.self_attn(joined, self.rotary(states, positions), mask, cache)[0]
        return states + self.mlp(self.post_attention_layernorm(states))


class Eagle:
    def __init__(self, folder, name):
        self.config, layer, depth = heads.EAGLE[name]
        self.taps = TAPS[name]
        weights = releases.make_release(heads.EAGLE_TARGET, num_hidden_layers=depth)[1]
        config = releases.RELEASES[heads.EAGLE_TARGET][0] | {"num_hidden_layers": depth}
        self.target = load(folder / "target", config, weights)

        tensors = heads.make_eagle(name)
        self.vocabulary = np.arange(self.config["draft_vocab_size"]) + tensors.get("d2t", 0)
        self.own = {key: torch.tensor(tensor.astype(np.float32)) for key, tensor in tensors.items()}
        self.layer = EagleLayer(self.config).eval()
        self.layer.load_state_dict({key[len(layer) + 1 :]: self.own[key] for key in self.own if key.startswith(layer)})

    def read(self, prompt):
        output = self.target(prompt, output_hidden_states=True)
        streams = [output.hidden_states[layer] for layer in self.taps]
        if self.config.get("fc_norm"):
            streams = [normalise(x, self.own[f"fc_norm.{i}.weight"], self.config) for i, x in enumerate(streams)]
        return output.logits[0, -1], torch.cat(streams, -1) @ self.own["fc.weight"].T

    def step(self, tokens, states):
        length = tokens.shape[1]
        mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
        states = self.layer(self.target.model.embed_tokens(tokens), states, torch.arange(length)[None], mask)
        normed = normalise(states, self.own["norm.weight"], self.config)
        return self.own["lm_head.weight"] @ normed[0, -1], normed if self.config.get("norm_output") else states


def draft(oracle, prompt):
    """The run, or None if some choice in it is nearly a tie."""
    first, states = oracle.read(torch.tensor([prompt]))
    tokens, steps = [int(first.argmax())], []
    for _ in range(STEPS):
        logits, output = oracle.step(torch.tensor([prompt[1:] + tokens]), states)
        states = torch.cat([states, output[:, -1:]], 1)
        tokens.append(int(oracle.vocabulary[int(logits.argmax())]))
        steps.append(logits)
    if any(-logits.topk(2).values.diff() <= MARGIN for logits in [first, *steps]):
        return None
    logits = [[round(logit, 4) for logit in logits[::STRIDE].tolist()] for logits in steps]
    return {"prompt": prompt, "token": tokens[0], "drafts": tokens[1:], "logits": logits}


def record(oracle):
    """The later prompts leave the first at a page's end, and one token after it."""
    for seed in itertools.count(0, 3):
        prompts = [tiny.random_prompt(130, seed)]
        for shared, length in [(128, 150), (129, 140)]:
            other = (prompts[0][shared] + 1) % 256
            prompts.append([*prompts[0][:shared], other, *tiny.random_prompt(length - shared - 1, seed + len(prompts))])
        runs = [draft(oracle, prompt) for prompt in prompts]
        if all(runs):
            return runs


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    path = Path(__file__).with_name("heads.json")
    cases = json.loads(path.read_text())["cases"] if sys.argv[1:] else {}
    for name in sys.argv[1:] or heads.CASES:
        native = name in heads.MTP and releases.RELEASES[name][0]["model_type"].startswith("glm4")
        kind = NativeMtp if native else FlashMtp if name in hybrids.NAMES else Mtp if name in heads.MTP else Eagle
        with tempfile.TemporaryDirectory() as folder:
            cases[name] = record(kind(Path(folder), name))
    recorded = {"transformers": transformers.__version__, "cases": cases}
    path.write_text(json.dumps(recorded, separators=(",", ":")) + "\n")
