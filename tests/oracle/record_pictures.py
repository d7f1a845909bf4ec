"""Records what others' image processors make of `support.pictures`. It needs transformers 5.27, torchvision, this
project's Pillow, and `pip install --no-deps mlx-vlm==0.8.6`:

PYTHONPATH=..:tests python tests/oracle/record_pictures.py

Moonshot's processors are remote code, so mlx-vlm's port of K3's stands for both. The others are transformers'.
"""

import importlib.util
import io
import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps

from support import pictures

RAW = {"do_rescale": False, "do_normalize": False, "return_tensors": "pt"}
SMOLVLM, SIZES = "HuggingFaceTB/SmolVLM-256M-Instruct", [(640, 480), (30, 900)]


def moonshots(settings):
    """Its package imports MLX, which the resizing does not use."""
    (folder,) = importlib.util.find_spec("mlx_vlm").submodule_search_locations
    spec = importlib.util.spec_from_file_location("m.k3.processing", f"{folder}/models/kimi_k3/processing_kimi_k3.py")
    sys.modules.update(dict.fromkeys(["mlx", "mlx.core", "m.k3.encoding_k3", "m.base"], mock.MagicMock()))
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return lambda image: [np.asarray(module.KimiK3ImageProcessor(**settings["media_proc_cfg"]).rescale(image))]


class KimiWithPillow(transformers.Kimi_K25ImageProcessor):
    """It has only a torchvision form, which rounds otherwise than the Pillow that Moonshot resizes with."""

    def resize(self, images, size, resample):
        theirs = super().resize(images, size=size, resample=resample)
        image = Image.fromarray(images[0].permute(1, 2, 0).numpy()).resize((size.width, size.height), resample)
        ours = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None]
        if most := (ours.int() - theirs.int()).abs().max().item():
            print(f"torchvision is off by up to {most} at {size.width}x{size.height}")
        return ours


def saved_kimi(settings):
    def tiles(image):
        found = KimiWithPillow(**settings)(image, **RAW)
        _, rows, columns = found["image_grid_thw"][0].tolist()
        patches = found["pixel_values"].numpy().reshape(rows, columns, 3, 14, 14)
        return [patches.transpose(0, 3, 1, 4, 2).reshape(rows * 14, columns * 14, 3)]

    return tiles


def glm(settings):
    def tiles(image):
        found = transformers.Glm5NextImageProcessorPil(**settings)(image, **RAW)
        _, rows, columns = found["image_grid_thw"][0].tolist()
        patches = found["pixel_values"].numpy().reshape(rows // 2, columns // 2, 2, 2, 3, 2, 14, 14)[:, :, :, :, :, 0]
        return [patches.transpose(0, 2, 5, 1, 3, 6, 4).reshape(rows * 14, columns * 14, 3)]

    return tiles


def idefics(settings):
    processor = transformers.Idefics3ImageProcessorPil(**settings)
    return lambda image: processor([image], **RAW)["pixel_values"][0].permute(0, 2, 3, 1).numpy()


def smolvlm(size):
    """The published one's tokens and pixels, for a question between two pictures."""
    processor, image = transformers.AutoProcessor.from_pretrained(SMOLVLM, backend="pil"), pictures.drawn(*size)
    content = [{"type": "image"}, {"type": "text", "text": "Are they alike?"}, {"type": "image"}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    found = processor(text=text, images=[[image, image]], **RAW)
    tiles = found["pixel_values"][0].permute(0, 2, 3, 1).numpy().astype(np.uint8)
    return [size, pictures.summary([found["input_ids"].numpy().astype(np.int32)]), pictures.summary(tiles)]


if __name__ == "__main__":
    oracles = dict(zip(pictures.PROCESSORS, [moonshots, saved_kimi, moonshots, glm, idefics, idefics], strict=True))
    images = {name: ImageOps.exif_transpose(Image.open(io.BytesIO(file))) for name, file in pictures.files().items()}
    record = {"published": {"model": SMOLVLM, "cases": [*map(smolvlm, SIZES)]}}
    sizes = [(4000, 3000), (8000, 100), (5000, 5000), (30, 30)]
    defaults = {"kimi_k25": saved_kimi({}), "kimi_k3": moonshots({"media_proc_cfg": {}}), "glm5_next": glm({})}
    record["defaults"] = {
        kind: [[size, tiles(Image.new("RGB", size))[0].shape[1::-1]] for size in sizes]
        for kind, tiles in defaults.items()
    }
    for name, (_, settings) in pictures.PROCESSORS.items():
        tiles = oracles[name](settings)
        record[name] = [pictures.summary(np.uint8(tiles(image))) for image in images.values()]
    Path(__file__).with_name("pictures.json").write_text(json.dumps(record, separators=(",", ":")))
