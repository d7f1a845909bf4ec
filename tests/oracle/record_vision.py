"""Records what others' code makes of pictures. It needs what record_hybrids.py does, with torchvision and Pillow:

PYTHONPATH=..:tests python tests/oracle/record_vision.py [NAME ...]

All are transformers', with its image processors, but for K3's tower and decoder, which are NeMo's.
"""

import json
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from nemo_automodel.components.models.kimi_k3 import multimodal, vision
from nemo_automodel.components.models.kimi_k3.config import KimiK3VisionConfig
from PIL import Image
from record import CONTINUATION, continue_greedily
from record_hybrids import load_in_nemo, replace_fla
from safetensors.numpy import save_file

from support import hybrids, releases, towers

OPTIONS = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
TRAINED = "HuggingFaceTB/SmolVLM-256M-Instruct"


def load(kind, source):
    model, loading = kind.from_pretrained(source, **OPTIONS)
    assert not any(loading.values()), loading
    return model


def write_dequantised(folder, name, config, published_name):
    weights = {published_name(key): tensor for key, tensor in releases.make_release(name)[1].items()}
    weights |= {key: tensor.astype(np.float32) for key, tensor in towers.tower_tensors(name).items()}
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def by_grids(model, processor):
    """Gives how many tokens each picture has, and the model with those pictures."""

    def see(pictures):
        seen = processor(images=pictures, return_tensors="pt")
        return (seen["image_grid_thw"].prod(-1) // 4).tolist(), lambda tokens: model(tokens, **seen)

    return see


def kimi(folder):
    """transformers reads Moonshot's tensors, but has names of its own for the config's fields."""
    own = towers.CONFIGS["kimi-k2.5"]["vision_config"]
    own = {key.removeprefix("vt_").removeprefix("init_"): value for key, value in own.items()}
    config = {"model_type": "kimi_k25", "text_config": releases.RELEASES["kimi-k2.5"][0], "vision_config": own}
    config |= {"image_token_id": towers.PLACEHOLDER, "projection_hidden_size": 24, "tie_word_embeddings": False}
    write_dequantised(folder, "kimi-k2.5", config, lambda key: f"language_model.{key}")
    return by_grids(load(transformers.Kimi_K25ForConditionalGeneration, folder), transformers.Kimi_K25ImageProcessor())


def glm(folder, name="glm-5.3-flash"):
    config = hybrids.published_config(name, dict(releases.RELEASES[name][0])) | towers.CONFIGS[name]
    del config["quantization_config"]
    write_dequantised(folder, name, config, lambda key: hybrids.published_name(name, key))
    model, processor = (
        load(transformers.Glm5NextForConditionalGeneration, folder),
        transformers.Glm5NextImageProcessorPil(),
    )
    return by_grids(model, processor)


class ThroughPillow(transformers.Kimi_K25ImageProcessor):
    """Moonshot resizes with Pillow. torchvision rounds some bytes the other way, which changes K3's experts."""

    def resize(self, image, size, resample, **unused):
        pictures = (Image.fromarray(each.permute(1, 2, 0).numpy()) for each in image)
        resized = np.array([each.resize((size.width, size.height), resample) for each in pictures])
        return torch.tensor(resized).permute(0, 3, 1, 2)


def kimi_k3(folder):
    decoder, tensors = load_in_nemo(folder, "kimi-k3", {}), towers.tower_tensors("kimi-k3")
    own = KimiK3VisionConfig(**towers.CONFIGS["kimi-k3"]["vision_config"], attn_implementation="eager")
    config, model = SimpleNamespace(vision_config=own, text_config=decoder.config), torch.nn.Module()
    model.vision_tower = vision.MoonViT3dPretrainedModel(multimodal._vision_tower_config(config))
    model.mm_projector = vision.PatchMergerMLPV2(multimodal._projector_config(config))
    model.load_state_dict({key: torch.tensor(tensor.astype(np.float32)) for key, tensor in tensors.items()})

    def run(tokens, pixel_values, image_grid_thw):
        embeddings = decoder.get_input_embeddings()(tokens)
        seen = model.mm_projector(model.vision_tower(pixel_values, image_grid_thw))
        embeddings[tokens == towers.PLACEHOLDER] = torch.cat(seen)
        return decoder(inputs_embeds=embeddings)

    return by_grids(run, ThroughPillow(max_patches=65536))


def smolvlm(folder):
    model = load(transformers.Idefics3ForConditionalGeneration, towers.write_seeing(folder, "smolvlm"))
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 64}}
    processor = transformers.Idefics3ImageProcessorPil(do_image_splitting=False, **sizes)

    def see(pictures):
        seen = processor(images=[pictures], return_tensors="pt")
        return [16] * len(pictures), lambda tokens: model(tokens, **seen)

    return see


def record_trained():
    """One tile, as a whole picture takes 13 or more. Its processor writes the prompt."""
    model = load(transformers.Idefics3ForConditionalGeneration, TRAINED)
    processor = transformers.AutoProcessor.from_pretrained(TRAINED, backend="pil", do_image_splitting=False)
    content = [{"type": "image"}, {"type": "text", "text": "What is this?"}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    given = processor(text=text, images=[Image.fromarray(towers.flag())], return_tensors="pt")
    (prompt,) = given.pop("input_ids").tolist()
    tokens = model.generate(torch.tensor([prompt]), **given, do_sample=False, max_new_tokens=CONTINUATION // 2)
    logprobs = model(tokens[:, :-1], pixel_values=given["pixel_values"]).logits[0].log_softmax(-1)
    print(processor.decode(tokens[0, len(prompt) :]))
    run = {"prompt": prompt, "continuation": tokens[0, len(prompt) :].tolist()}
    run["logprobs"] = [round(float(row[token]), 5) for row, token in zip(logprobs, tokens[0, 1:], strict=True)]
    return [run | {"best": [round(float(row.max()), 5) for row in logprobs]}]


def record_tiny(name, folder):
    see, runs = {"kimi-k2.5": kimi, "kimi-k3": kimi_k3, "glm-5.3-flash": glm, "smolvlm": smolvlm}[name](folder), []
    for sizes in towers.SIZES[name]:
        counts, model = see([Image.fromarray(towers.picture(*size)) for size in sizes])
        runs.append(continue_greedily(model, towers.prompt_around(counts), steps=4))
    return runs


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    replace_fla()
    for name in sys.argv[1:] or [*towers.SIZES, "trained"]:
        with tempfile.TemporaryDirectory() as folder:
            runs = record_trained() if name == "trained" else record_tiny(name, Path(folder))
        recorded = json.dumps({"transformers": transformers.__version__, "runs": runs}, separators=(",", ":"))
        Path(__file__).with_name(f"vision-{name}.json").write_text(recorded + "\n")
