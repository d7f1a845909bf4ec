"""Runs prompts with images in an engine, with no chat format between."""

import json
import sys
from hashlib import sha256
from pathlib import Path

import numpy as np
import PIL.Image

import ascua
from ascua.model.fields import Fields
from ascua.server.chat.images.config import READERS
from ascua.server.engine.messages import Image, Request
from ascua.tests.support import towers
from ascua.tests.support.oracle import recorded

SIZES = {"dtype": "float32", "kv_tokens": 1024, "max_running": 2, "max_step_tokens": 16, "speculate": "off"}


def images_in(prompt, pictures, folder):
    """Each is one tile."""
    config, images, end = json.loads((Path(folder) / "config.json").read_text()), [], 0
    longest = 64 if config["vision_config"].get("image_size") == 64 else 2048  # as SmolVLM was recorded
    settings = {"do_image_splitting": False, "size": {"longest_edge": longest}}
    processor = READERS[config["model_type"]](Fields(config, "config"), Fields(settings, "settings"))
    for picture in pictures:
        (tile,) = processor.tiles(PIL.Image.fromarray(picture))
        start, tokens, pixels = prompt.index(processor.placeholder, end), processor.tokens(tile), tile.tobytes()
        images.append(Image(sha256(pixels).digest(), start, tokens, tile.height, tile.width, pixels))
        end = start + tokens
    return tuple(images)


def recorded_runs(name, folder):
    """Each with its images."""
    pictures = [[towers.picture(*size) for size in sizes] for sizes in towers.SIZES.get(name, ())] or [[towers.flag()]]
    runs = zip(recorded(f"vision-{name}")["runs"], pictures, strict=True)
    return [run | {"images": images_in(run["prompt"], own, folder)} for run, own in runs]


def generate(engine, runs, **settings):
    """Each one's outputs."""
    core, outputs = engine._core, [[] for _ in runs]
    for id, run in enumerate(runs):
        own = {"max_tokens": len(run["continuation"]), "temperature": 0, "logprobs": 1} | settings
        core.scheduler.submit(Request(id=id, prompt=run["prompt"], images=run["images"], **own))
    while core.is_busy:
        for output in core.step():
            outputs[output.id] += output.one_by_one()
    return outputs


def error_of(outputs, run):
    """The worst, in the next token's log-probability and the best one's, as far back as the prompt was scored."""
    assert [output.token for output in outputs] == run["continuation"]
    items = [*(outputs[0].prompt_logprobs or ()), *(output.logprob for output in outputs)]
    want = run["logprobs"][-len(items) :], run["best"][-len(items) :]
    return float(np.abs(np.subtract(want, np.transpose([(item.logprob, item.top[0][1]) for item in items]))).max())


def worst_error(engine, runs, **settings):
    return float(np.max(list(map(error_of, generate(engine, runs, **settings), runs))))


if __name__ == "__main__":  # a process of its own, as JAX fixes its devices when it starts
    folder, name, options = sys.argv[1:]
    engine = ascua.Engine(folder, **SIZES | json.loads(options))
    print(worst_error(engine, recorded_runs(name, folder), score_prompt=True))
