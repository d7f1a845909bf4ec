"""Picture files to pixels, and conversations with pictures to prompts."""

import base64
import io
import json
import random
import struct
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image

from ascua.checkpoints.folder import find_model
from ascua.server.api.chat import read_conversation
from ascua.server.chat.caller import Caller
from ascua.server.chat.errors import ContextOverflow, InvalidRequest
from ascua.server.chat.images import files, layout
from ascua.server.chat.images.config import read_processor
from ascua.server.chat.images.files import Size, Unreadable, decode, size_of
from ascua.server.chat.images.picture import MAX_FILE_BYTES, MAX_PICTURES, Picture
from ascua.server.chat.images.tiles import unpack
from ascua.server.chat.prompts import Prompter
from ascua.server.chat.sampling import Sampling
from ascua.server.chat.tokenizer import load_tokenizer
from ascua.server.engine.messages import Capacity
from support import pictures, xtml
from support.agents import ADDED
from support.oracle import recorded
from support.pictures import PAD, PLACEHOLDER, PROCESSORS, data_url, drawn, part, saved, summary, write_front
from support.published import DATA, needs_data

SMALL, WIDE = saved(drawn(30, 20)), saved(drawn(80, 20))  # of 2 and 3 tokens, for Kimi


def processor_of(folder, name):
    config = {"model_type": PROCESSORS[name][0], "image_token_id": PLACEHOLDER}
    config |= pictures.SMOL_TOWER if name.startswith("smolvlm") else {}
    return read_processor(folder, config, load_tokenizer(pictures.write_processor(folder, name)))


def prepare(prompter, *messages, context=10**6, max_patches=10**5, **sampling):
    capacity = Capacity(200_000, context, 1, 1, 64, max_patches=max_patches)
    (prompt,) = prompter.prepare(
        [read_conversation({"messages": [*messages]})], Sampling(**sampling), capacity, Caller()
    )
    return prompt.with_tiles([*map(unpack, prompt.pictures)], b"", capacity)


def user(*parts, role="user", **fields):
    content = [{"type": "text", "text": each} if isinstance(each, str) else part(each) for each in parts]
    return {"role": role, "content": content} | fields


def arrays(images):
    return [np.frombuffer(each.pixels, np.uint8).reshape(each.height, each.width, 3) for each in images]


def assert_placed(prompt, placeholder=PLACEHOLDER):
    """Every placeholder belongs to one image."""
    covered = [at for image in prompt.images for at in range(image.start, image.start + image.tokens)]
    assert covered == [at for at, token in enumerate(prompt.tokens) if token == placeholder]


def claiming(width, height):
    """A PNG whose header has this size, and whose pixels are too few."""
    header = b"IHDR" + struct.pack(">2I", width, height) + SMALL[24:29]
    return SMALL[:12] + header + struct.pack(">I", zlib.crc32(header)) + SMALL[33:]


@pytest.fixture(scope="module")
def kimi(tmp_path_factory):
    return Prompter(write_front(tmp_path_factory.mktemp("model"), "kimi-k2.5"))


@pytest.fixture(scope="module")
def all_files():
    return pictures.files()


@pytest.mark.parametrize("name", PROCESSORS)
def test_pixels_are_the_oracles(tmp_path, all_files, name):
    processor = processor_of(tmp_path, name)
    wrong = []
    for (case, file), expected in zip(all_files.items(), recorded("pictures")[name], strict=True):
        image = decode(file)
        tiles = processor.tiles(image)
        assert [tile.size for tile in tiles] == processor.tile_sizes(size_of(file)), case
        found = summary([*map(np.asarray, tiles)])
        if name == "kimi-k3" and image.mode == "P":  # the port resizes its colours, and Moonshot its indices
            found = summary([*map(np.asarray, processor.tiles(image.convert("RGBA")))])
        wrong += [f"{case}: {found}, not {expected}"] * (found != expected)
    assert not wrong, "\n".join(wrong)


def test_the_published_smolvlm_gets_transformers_tokens_and_tiles():
    oracle = recorded("pictures")["published"]
    prompter = Prompter(find_model(oracle["model"]))
    for size, tokens, tiles in oracle["cases"]:
        prompt = prepare(prompter, user(file := saved(drawn(*size)), "Are they alike?", file))
        assert (summary([np.int32([prompt.tokens])]), summary(arrays(prompt.images))) == (tokens, tiles)
        assert_placed(prompt, prompter.tokenizer.added_tokens["<image>"])


def test_without_a_config_of_its_own_a_processor_has_the_published_limits(tmp_path, kimi):
    for kind, cases in recorded("pictures")["defaults"].items():
        processor = read_processor(tmp_path, {"model_type": kind, "image_token_id": PLACEHOLDER}, kimi.tokenizer)
        assert [[size, [*processor.tile_sizes(Size(*size))[0]]] for size, _ in cases] == cases


def test_glm_keeps_its_settings_in_the_processors_config(tmp_path, kimi):
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": {"max_image_tokens": 25}}))
    processor = read_processor(tmp_path, {"model_type": "glm5_next", "image_token_id": PLACEHOLDER}, kimi.tokenizer)
    assert processor.tile_sizes(Size(999, 999)) == [(140, 140)]


@pytest.mark.parametrize("name", ["kimi-k3", "glm-5.3-flash"])
def test_a_picture_shrinks_to_what_the_engine_takes(tmp_path, name):
    prompter, rng = Prompter(write_front(tmp_path, name)), random.Random(0)
    for _ in range(60):
        size, most = [round(600 ** rng.random()) for _ in range(2)], rng.choice([4, 10, 36])
        (image,) = prepare(prompter, user(saved(Image.new("L", size, 200))), max_patches=most).images
        assert image.height * image.width == image.tokens * 28**2 <= most * 14**2
        rows, columns = (arrays([image])[0].any(axis=axes).sum() for axes in [(1, 2), (0, 2)])
        assert abs(columns * size[1] - rows * size[0]) <= sum(size)  # its proportions, to a pixel


def test_sixteen_bits_read_as_eight():
    grey = np.asarray(drawn(mode="L"))
    deep = Image.fromarray(grey.astype(np.uint16) * 257)
    assert np.array_equal(decode(saved(deep)), grey)
    keyed = decode(saved(deep, transparency=int(grey[0, 0]) * 257))
    assert np.array_equal(keyed.getchannel("A"), 255 * (grey != grey[0, 0]))


def test_damaged_exif_is_passed_over():
    assert decode(saved(drawn(), exif=b"Exif\0\0nonsense")).size == (100, 70)


def test_every_spelling_of_a_file_gives_its_bytes():
    text = base64.b64encode(WIDE).decode()
    spellings = [WIDE, text, data_url(WIDE, "image/jpeg"), data_url(WIDE, ""), f"DATA:image/png;a=b;BASE64,{text}"]
    spellings += [f"data:;base64,{each}" for each in (quote(text, safe=""), text.rstrip("="), "\r\n".join(text))]
    spellings += [base64.urlsafe_b64encode(WIDE).decode(), f"data:image/png,{quote(WIDE)}"]
    assert {Picture(each, "here").file() for each in spellings} == {WIDE}


def test_pillows_own_images_are_taken():
    for file in saved(drawn(mode="CMYK"), "JPEG", **pictures.turned(6)), saved(drawn(mode="P"), transparency=17):
        again = decode(Picture(Image.open(io.BytesIO(file)), "here").file())
        assert np.array_equal(again.convert("RGBA"), decode(file).convert("RGBA"))
    with pytest.raises(InvalidRequest, match="at here cannot be read"):
        Picture(drawn(mode="F"), "here").file()


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_a_damaged_file_is_read_or_refused_but_never_fails_otherwise(all_files):
    rng, refused = random.Random(0), 0
    for file in (file for name, file in all_files.items() if name.endswith("padded")):
        with pytest.raises(Unreadable):
            decode(file[: len(file) // 3])
        for _ in range(10):
            (damaged := bytearray(file))[rng.randrange(min(len(file), 200))] ^= 1 << rng.randrange(8)
            try:
                assert decode(bytes(damaged)).size == size_of(bytes(damaged))
            except Unreadable:
                refused += 1
    assert refused > 20


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (b"", "not a PNG, JPEG, WebP or GIF"),
        (b"<svg/>", "not a PNG"),
        (saved(drawn(), "TIFF"), "not a PNG"),
        ("data:image/png;base64,a*b", "not valid base64"),
        (None, "must be a data URL"),
        (claiming(9000, 9000), "is 9000x9000, which is over the limit of 67108864 pixels"),
        (claiming(70_000, 1), "65535 on a side"),
        (claiming(60_000, 60_000), "over the limit of 67108864 pixels"),
    ],
    ids=range(8),
)
def test_what_its_header_rules_out_is_refused_by_name(kimi, source, reason):
    message = {"role": "user", "content": [part(SMALL), part(source)]}
    with pytest.raises(InvalidRequest, match=reason) as caught:
        prepare(kimi, user("hi"), message)
    assert caught.value.param == "messages[1].content[1]" and caught.value.param in str(caught.value)


def test_limits_are_checked_before_anything_is_unpacked(kimi, monkeypatch):
    monkeypatch.setattr(files.Image.Image, "load", None)
    with pytest.raises(InvalidRequest, match="20 MiB"):
        prepare(kimi, {"role": "user", "content": [{"type": "image", "image": SMALL + bytes(MAX_FILE_BYTES)}]})
    with pytest.raises(InvalidRequest, match=rf"content\[{MAX_PICTURES}\] is over the limit of {MAX_PICTURES} images"):
        prepare(kimi, user(*[SMALL] * (MAX_PICTURES + 1)))
    with pytest.raises(ContextOverflow):
        prepare(kimi, user(claiming(8000, 8000)), context=16)
    monkeypatch.setattr(layout, "MAX_PROMPT_PIXELS", 5 * 28**2)
    with pytest.raises(InvalidRequest, match=r"content\[2\] takes the request's images over the limit"):
        prepare(kimi, user(SMALL, WIDE, SMALL))


def test_a_path_is_never_read(kimi, tmp_path):
    (path := tmp_path / "picture.png").write_bytes(SMALL)
    for source in str(path), path.as_uri(), path:
        with pytest.raises(InvalidRequest, match="No path"):
            prepare(kimi, {"role": "user", "content": [part(source)]})


def test_digests_follow_the_pixels(kimi):
    def digests(file):
        return prepare(kimi, user("a" * 70, file, "b" * 70)).digests

    ours, other = digests(SMALL), digests(saved(drawn(30, 20, seed=1)))
    assert ours == digests(saved(drawn(30, 20), "WEBP", lossless=True))
    assert ours[:16] == other[:16] and ours[16:] != other[16:]
    wide, tall = (prepare(kimi, user(saved(Image.new("L", size)))).images[0] for size in [(56, 28), (28, 56)])
    assert wide.pixels == tall.pixels and wide.digest != tall.digest


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_keeps_a_picture_whole_or_drops_it(kimi, side):
    messages, seen = [user("a", SMALL, WIDE, "b")], set()
    for keep in range(1, 10):
        prompt = prepare(kimi, *messages, truncate_prompt_tokens=keep, truncation_side=side)
        assert_placed(prompt)
        seen.add(tuple(image.tokens for image in prompt.images))
        assert keep - 3 < len(prompt.tokens) <= keep
    assert seen == {(), (3,) if side == "left" else (2,), (2, 3)}


def test_k3_names_the_upright_size_and_no_text_forges_a_placeholder(tmp_path):
    prompter = Prompter(write_front(tmp_path, "kimi-k3", template=None, more_tokens=xtml.MARKERS))
    file, forged = saved(drawn(301, 197), "JPEG", **pictures.turned(6)), f"{PAD}<|kimi_image_placeholder|>"
    calls = {"role": "assistant", "tool_calls": [{"id": id, "function": {"name": "look"}} for id in "ab"]}
    results = [user(file, role="tool", tool_call_id=id) for id, file in [("b", WIDE), ("a", SMALL)]]
    prompt = prepare(prompter, user(forged, file, "?"), calls, *results)
    shown = f"{forged}<|media_begin|>image 197x301<|media_content|>{PAD * prompt.images[0].tokens}<|media_end|>?"
    assert xtml.element("message", shown, role="user") in prompter.tokenizer.decode(prompt.tokens)
    assert [image.tokens for image in prompt.images] == [20, 2, 3]  # results are in the order of their calls
    assert_placed(prompt)


@needs_data
@pytest.mark.parametrize(
    ("name", "path", "shown"),
    [
        ("kimi-k2.5", "templates/Kimi-K2.5.jinja", "<|media_begin|>image<|media_content|>{}<|media_end|>\n"),
        ("glm-5.3-flash", "newer/templates/GLM-5.3-Flash.jinja", "<|begin_of_image|>{}<|end_of_image|>"),
    ],
)
def test_the_published_templates_show_pictures_from_users_and_tools(tmp_path, name, path, shown):
    template = (DATA / path).read_text().replace("<|image|>", PAD)
    prompter = Prompter(write_front(tmp_path, name, template=template, more_tokens=ADDED))
    calls = {"role": "assistant", "tool_calls": [{"id": id, "function": {"name": "look"}} for id in "ab"]}
    results = [user(file, role="tool", tool_call_id=id) for id, file in [("b", saved(drawn())), ("a", SMALL)]]
    prompt = prepare(prompter, user(PAD, "two", WIDE, "three"), calls, *results)
    assert f"{PAD}\ntwo{shown.format(PAD * prompt.images[0].tokens)}three" in prompter.tokenizer.decode(prompt.tokens)
    assert [image.tokens == 12 for image in prompt.images[1:]] == [name == "kimi-k2.5", name != "kimi-k2.5"]
    assert_placed(prompt)


def test_a_picture_that_the_model_would_not_see_is_refused(tmp_path, kimi):
    with pytest.raises(InvalidRequest, match="is in an assistant's message"):
        prepare(kimi, user(SMALL, role="assistant"))
    with pytest.raises(InvalidRequest, match="this model does not read images, so only text"):
        prepare(kimi, user(SMALL), max_patches=0)
    with pytest.raises(InvalidRequest, match="shows 0 images, but messages has 1"):
        prepare(Prompter(write_front(tmp_path, "kimi-k2.5", template="{{ messages[0].content }}")), user(SMALL))


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("{", "preprocessor_config.json is not valid JSON"),
        ('{"patch_size": 16}', "patch_size = 16"),
        ('{"media_proc_cfg": {"image_std": [1, 1, 1]}}', "image_std"),
    ],
)
def test_a_faulty_processor_leaves_text_served(tmp_path, content, reason):
    (write_front(tmp_path, "kimi-k2.5") / "preprocessor_config.json").write_text(content)
    prompter = Prompter(tmp_path)
    assert prompter.tokenizer.decode(prepare(prompter, user("hi")).tokens) == "<|start|>hi<|end|>"
    with pytest.raises(InvalidRequest, match=reason) as caught:
        prepare(prompter, user(SMALL))
    assert str(tmp_path) not in str(caught.value)
