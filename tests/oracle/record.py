"""Records what transformers computes, for the tests to compare with. It needs torch, transformers 5.13
or later, compressed-tensors and ml_dtypes:

PYTHONPATH=..:tests python tests/oracle/record.py [NAME ...]
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from compressed_tensors.compressors.mxfp4.base import MXFP4PackedCompressor
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import preset_name_to_scheme
from safetensors.numpy import save_file

from support import hybrids, packing, releases, tiny

TRAINED = {"granite": "ibm-granite/granite-3.1-1b-a400m-instruct", "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct"}
CONTINUATION = 24
CONVERSATION = [
    {"role": "system", "content": "Answer in one sentence."},
    {"role": "user", "content": "¿Qué es un ascua? 🔥"},
    {"role": "assistant", "content": "Un trozo de carbón que arde sin llama."},
    {"role": "user", "content": "  And in English?\n"},
]
TEXTS = [
    "The capital of France is",
    "def binary_search(items, target):\n    low, high = 0, len(items) - 1\n    while low <= high:\n"
    "        middle = (low + high) // 2\n        if items[middle] == target:\n            return middle\n",
    "A fire that has burnt down is not yet out. Under the grey ash the embers keep their heat for hours, and anyone "
    "who has camped in cold weather knows to rake them together at night and cover them, so that in the morning a "
    "handful of dry needles and one long breath will bring the flame back. Before matches were cheap, a household "
    "that let its hearth go cold had to send a child to the neighbours with a clay pot to borrow some. The chemistry "
    "is simple enough. Wood first gives off water, then tars and gases, which burn above it as flame. What remains "
    "is mostly carbon, which burns only where air touches it, slowly and without smoke. That is why",
]


def continue_greedily(model, prompt, steps=CONTINUATION):
    """The prompt and its greedy continuation, with each later token's log-probability and the best one's."""
    tokens = list(prompt)
    for _ in range(steps):
        logprobs = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
        tokens.append(int(logprobs[-1].argmax()))
    return {
        "prompt": prompt,
        "continuation": tokens[len(prompt) :],
        "logprobs": [round(float(row[token]), 5) for row, token in zip(logprobs, tokens[1:], strict=True)],
        "best": [round(float(row.max()), 5) for row in logprobs],
    }


def correct_latent_norms(model):
    """transformers fixes their epsilon at 1e-6. Z.ai trains GLM with the config's, and vLLM and SGLang serve it so."""
    for name, module in model.named_modules():
        if model.config.model_type.startswith("glm") and name.endswith(("q_a_layernorm", "kv_a_layernorm")):
            module.variance_epsilon = model.config.rms_norm_eps


@torch.no_grad()
def record(name, source, prompts, **more):
    if sys.argv[1:] and name not in sys.argv[1:]:
        return
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(source, **options)
    assert not any(loading.values()), loading
    correct_latent_norms(model)
    runs = [continue_greedily(model, prompt) for prompt in prompts]
    recorded = {"transformers": transformers.__version__, **more, "runs": runs}
    Path(__file__).with_name(f"{name}.json").write_text(json.dumps(recorded, separators=(",", ":")) + "\n")


def write_dequantised(folder, name):
    """Without remote code, transformers knows Kimi's decoder as DeepSeek's."""
    config = releases.RELEASES[name][0] | {"dtype": "float32"}
    config["model_type"] = config["model_type"].replace("kimi_k2", "deepseek_v3")
    (folder / "config.json").write_text(json.dumps(config))
    save_file(releases.make_release(name)[1], folder / "model.safetensors")
    return folder


def check_packing():
    """The tests' own packing is, bit for bit, that of compressed-tensors."""
    rng = np.random.RandomState(0)
    integers = rng.randint(-8, 8, (16, 64)).astype(np.int8)
    np.testing.assert_array_equal(packing.pack_int4(integers), pack_to_int32(torch.tensor(integers), 4))
    numbers = rng.choice([*packing.E2M1, *-packing.E2M1[1:]], (16, 64))
    np.testing.assert_array_equal(packing.pack_fp4(numbers), pack_fp4_to_uint8(torch.tensor(numbers)))
    tensors, matrix = packing.mxfp4(rng.randn(16, 64) * 2.0 ** rng.randint(-20, 5, (16, 1)))
    tensors = {name: torch.tensor(array) for name, array in tensors.items()}
    unpacked = MXFP4PackedCompressor.decompress(tensors, preset_name_to_scheme("MXFP4A16", ["Linear"]))
    np.testing.assert_array_equal(unpacked["weight"].float(), matrix)


if __name__ == "__main__":
    check_packing()
    for name in (name for name in releases.RELEASES if name not in hybrids.NAMES):  # see record_hybrids.py
        with tempfile.TemporaryDirectory() as folder:
            prompts = [tiny.random_prompt(length, seed=length) for length in (50, 130)]  # the indexer's top is 64
            record(name, write_dequantised(Path(folder), name), prompts)
    for family in tiny.CONFIGS:
        with tempfile.TemporaryDirectory() as folder:
            prompts = [tiny.random_prompt(length, seed=length) for length in (5, 60, 150)]
            record(f"tiny-{family}", tiny.write_model(Path(folder), family), prompts)
    for name, source in TRAINED.items():
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        chat = tokenizer.apply_chat_template(CONVERSATION, add_generation_prompt=True)["input_ids"]
        prompts = [*(tokenizer.encode(text) for text in TEXTS), chat]
        record(name, source, prompts, model=source, inputs=[*TEXTS, CONVERSATION])
