"""Every real config builds, and expects the tensors that its checkpoint is known to have."""

import json
import math
import re

import pytest

from ascua.checkpoints.folder import read_config, read_quantisation
from ascua.checkpoints.stored import expected_tensors
from ascua.model.decoder import Decoder
from ascua.model.families import parse_config
from ascua.model.layers.parameters import layer_of
from ascua.server.engine.planner.memory import size_of
from support.published import DATA, config_path, needs_data

pytestmark = needs_data

# Parameters and tensors on disk, drafting layer included, as counted from the checkpoints' headers.
COUNTS = {
    r"Kimi-K2.*": (1_026_408_232_448, 69_975),
    r"GLM-5(\.1)?(-FP8)?": (753_864_139_008, 59_870),
    r"GLM-5\.[23].*": (753_329_940_480, 59_585),
    r"GLM-4\.7": (358_337_791_296, 44_691),
    r"GLM-4\.5-Air": (110_468_824_832, 18_329),
    r"Moonlight.*": (15_960_110_208, 5_317),
}
NAMES = sorted(path.stem for path in DATA.glob("configs/*.json") if "hf_quant_config" not in path.name)
NAMES += ["GLM-5.3", "GLM-5.3-BF16"] if NAMES else []


def drafting_layer(config, shapes):
    """A layer with experts and any indexer, three norms and a projection; GLM-4 adds an embedding and a head."""
    like = max(n for n, kind in enumerate(config.layers) if kind.has_indexer or not config.indexer)
    own = [(config.hidden,)] * 3 + [(config.hidden, 2 * config.hidden)]
    own += [(config.vocab, config.hidden)] * 2 * (config.family == "glm4_moe")
    return own + [shape for name, shape in shapes.items() if layer_of(name) == like]


@pytest.mark.parametrize("name", NAMES)
def test_tensors_add_up_to_the_published_counts(name):
    config = read_config(config_path(name))
    shapes = {name: shape for name, shape, _ in expected_tensors(Decoder(config))}
    on_disk = [*shapes.values(), *drafting_layer(config, shapes) * len(config.unused_layers)]
    ((parameters, tensors),) = (counts for pattern, counts in COUNTS.items() if re.fullmatch(pattern, name))
    if name.startswith("Kimi"):
        # K2-Thinking has 208,276 tensors: three for each expert's matrix, and one of junk in each layer.
        assert tensors == 208_276 - 2 * sum(".experts." in name for name in shapes) - 61
    assert (sum(map(math.prod, on_disk)), len(on_disk)) == (parameters, tensors)


@pytest.mark.parametrize(
    ("name", "scale", "kept", "slowed", "format"),
    [
        ("Kimi-K2-Instruct", 0.13086080, 20, 12, "fp8"),
        ("Kimi-K2.5", 0.14467963, 9, 12, "int4"),
        ("Kimi-K2.6-NVFP4", 0.14467963, 9, 12, "nvfp4"),
        ("Moonlight-16B-A3B-Instruct", 192**-0.5, 32, 0, None),
    ],
)
def test_kimi_releases_differ_where_they_should(name, scale, kept, slowed, format):
    config = read_config(config_path(name))
    ratios = [50_000 ** (-pair / 32) / frequency for pair, frequency in enumerate(config.rope.frequencies)]
    assert (config.attention.scale, config.rope.gain) == pytest.approx((scale, 1), rel=1e-7)
    assert (sum(ratio < 1.0001 for ratio in ratios), sum(ratio > max(2, 0.9999 * ratios[-1]) for ratio in ratios)) == (
        kept,
        slowed,
    )
    assert read_quantisation(config_path(name)) == format


def test_glm_5_2_shares_selections_with_or_without_its_list():
    raw = json.loads(config_path("GLM-5.2").read_text())
    for config in (parse_config(raw), parse_config(raw | {"indexer_types": None})):
        assert [n for n, kind in enumerate(config.layers) if kind.has_indexer] == [0, 1, *range(2, 78, 4)]
    assert all(kind.has_indexer for kind in read_config(config_path("GLM-5.1")).layers)


@pytest.mark.parametrize(
    ("name", "billions", "paged", "state_mebibytes", "token_bytes"),
    [
        ("Kimi-Linear-48B-A3B-Instruct", 49.1, [*range(3, 27, 4), 26], 41, 8_064),
        ("Kimi-K3", 2_779.5, [*range(3, 93, 4), 92], 429, 27_648),
        ("GLM-5.3-Flash", 313.3, [*range(3, 45, 4)], 141, None),  # 321.3 with its MTP layer and its vision tower
    ],
)
def test_a_hybrid_has_its_known_sizes(name, billions, paged, state_mebibytes, token_bytes):
    decoder = Decoder(read_config(config_path(name)))
    assert [n for n, kind in enumerate(decoder.config.layers) if not kind.is_recurrent] == paged
    shapes = {name: shape for name, shape, _ in expected_tensors(decoder)}
    assert round(sum(map(math.prod, shapes.values())) / 1e9, 1) == billions
    assert round(size_of(decoder.cache.share(0, states=1)) / 2**20) == state_mebibytes
    assert token_bytes in (None, size_of(decoder.cache.share(1)) / 64)
