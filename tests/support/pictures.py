"""Picture files as people send them, and processors' settings. The oracle's script imports this too."""

import base64
import hashlib
import io
import json

import numpy as np
from PIL import Image

from ascua.tests.support import hybrids, releases, tiny

BOARD = {"pattern": "chessboard", "chessboard_square_size": 8, "chessboard_gray_value": 180}
MOONSHOT = {"in_patch_limit": 64, "patch_limit_on_one_side": 24}
K3 = MOONSHOT | {"transparent_bg_config": BOARD, "transparent_bg_fill_stage": "after_resize"}
SMOL = {"size": {"longest_edge": 192}, "max_image_size": {"longest_edge": 64}, "resample": 1}
SMOL_TOWER = {"scale_factor": 4, "vision_config": {"image_size": 64, "patch_size": 4}}
# A model's type, and its preprocessor_config.json. The limits are small, so that small pictures pass them.
PROCESSORS = {
    "kimi-k2.5": ("kimi_k25", {"media_proc_cfg": MOONSHOT}),
    "kimi-k2.5-saved": ("kimi_k25", {"max_patches": 64, "size": {"max_height": 24, "max_width": 24}}),
    "kimi-k3": ("kimi_k3", {"media_proc_cfg": K3}),
    "glm-5.3-flash": ("glm5_next", {"min_image_tokens": 4, "max_image_tokens": 20}),
    "smolvlm": ("idefics3", SMOL),
    "smolvlm-whole": ("idefics3", SMOL | {"do_image_splitting": False}),
}
PLACEHOLDER, PAD = tiny.START + 1, "<|media_pad|>"
ADDED = [PAD, "<|media_begin|>", "<|media_content|>", "<|media_end|>", "<fake_token_around_image>", "<global-img>"]
ADDED += [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
TEMPLATE = "{% for m in messages %}<|start|>{% if m.content is string %}{{ m.content }}{% else %}"
TEMPLATE += (
    f"{{% for part in m.content %}}{{{{ part.text or '{PAD}' }}}}{{% endfor %}}{{% endif %}}<|end|>{{% endfor %}}"
)


def drawn(width=100, height=70, mode="RGB", seed=0):
    """Blocks of colour, with every degree of transparency."""
    blocks = np.random.RandomState(seed).randint(0, 256, (height // 3 + 1, width // 3 + 1, 4)).astype(np.uint8)
    image = Image.fromarray(blocks.repeat(3, 0).repeat(3, 1)[:height, :width])
    return image.convert(mode) if mode.endswith("A") else image.convert("RGB").convert(mode)


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def turned(orientation):
    (exif := Image.Exif())[0x112] = orientation
    return {"exif": exif}


def data_url(file, kind="image/png"):
    return f"data:{kind};base64,{base64.b64encode(file).decode()}"


def part(source):
    return {"type": "image_url", "image_url": {"url": data_url(source) if isinstance(source, bytes) else source}}


def files():
    """Each kind at a size that is only padded, and at one that is resized. Then RGB in many shapes."""
    found = {}
    for name, size in ("padded", (100, 70)), ("resized", (301, 197)):
        kinds = {mode: saved(drawn(*size, mode)) for mode in ("RGB", "RGBA", "L", "LA", "1", "P")}
        kinds |= {f"jpeg-{mode}": saved(drawn(*size, mode), "JPEG") for mode in ("RGB", "L", "CMYK")}
        kinds |= {f"turned-{how}": saved(drawn(*size), "JPEG", **turned(how)) for how in range(1, 9)}
        kinds |= {f"turned-{kind}": saved(drawn(*size), kind, **turned(6)) for kind in ("PNG", "WEBP")}
        kinds |= {"webp": saved(drawn(*size, "RGBA"), "WEBP"), "gif": saved(drawn(*size, "P"), "GIF", transparency=17)}
        kinds["animated"] = saved(drawn(*size, "P"), "GIF", save_all=True, append_images=[drawn(*size, "P", seed=1)])
        kinds["keyed"] = saved(drawn(*size), transparency=drawn(*size).getpixel((0, 0)))
        kinds["palette-alpha"] = saved(drawn(*size, "P"), transparency=bytes(range(200)))
        found |= {f"{kind} {name}": file for kind, file in kinds.items()}
    shapes = [(1, 1), (3, 500), (900, 2), (28, 28), (56, 56), (57, 55), (64, 64), (191, 193), (400, 400)]
    shapes += np.random.RandomState(0).randint(1, 400, (16, 2)).tolist()
    return found | {f"{width}x{height}": saved(drawn(width, height)) for width, height in shapes}


def summary(tiles):
    """Of arrays of uint8, [height, width, 3]: how many, their size and a hash."""
    digest = hashlib.sha256(b"".join(tile.tobytes() for tile in tiles)).hexdigest()[:8]
    return f"{len(tiles)} {tiles[0].shape[1]}x{tiles[0].shape[0]} {digest}"


def write_processor(folder, name, template=TEMPLATE, more_tokens=()):
    """Adds a tokenizer that has the tokens of images, and the processor's settings."""
    folder.mkdir(exist_ok=True)
    tiny.write_tokenizer(folder, [*ADDED, *more_tokens], template)
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSORS[name][1]))
    return folder


def write_front(folder, name, **tokenizer):
    """All of a model that sees but its weights."""
    text = releases.RELEASES[name][0]
    config = hybrids.published_config(name, dict(text)) if name in hybrids.WRAPPERS else {"text_config": text}
    config |= {"model_type": PROCESSORS[name][0], "image_token_id": PLACEHOLDER}
    (write_processor(folder, name, **tokenizer) / "config.json").write_text(json.dumps(config))
    return folder
