"""However a tool has named and filed a model's tensors, they open as the publisher's do."""

import itertools
import json
import logging
import math
import re

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from ascua.checkpoints.describe import describe_decoder
from ascua.checkpoints.folder import SHARD_INDEX, read_config, read_vision
from ascua.checkpoints.opening import open_checkpoint, open_tower, open_with_mtp
from support import releases, tiny
from support.published import DATA, config_path, needs_data

ONE = np.ones(1, np.float32)


def opened(folder, layers=None):
    checkpoint = open_checkpoint(folder, read_config(folder, layers))
    return {
        name: [leaf.tobytes() for leaf in jax.tree.leaves(stored.read_all())] for name, stored in checkpoint.items()
    }


def saved_again(folder, tensors, file="model.safetensors"):
    for path in folder.glob("model*"):
        path.unlink()
    save_file(tensors, folder / file)
    return folder


@pytest.mark.parametrize(
    ("body", "head"),
    [
        ("language_model.", "lm_head."),
        ("language_model.", "language_model.lm_head."),
        ("model.language_model.", "lm_head."),
        ("language_model.model.", "language_model.lm_head."),
        ("", "lm_head."),
    ],
)
@pytest.mark.parametrize("layers", ["layers.", "blocks."])
def test_a_wrapper_may_put_its_name_anywhere(tmp_path, caplog, body, head, layers):
    want = opened(releases.write_release(tmp_path, "kimi-k2.5"))
    tensors = {
        re.sub(r"^model\.", body, name).replace("lm_head.", head).replace("layers.", layers): tensor
        for name, tensor in releases.make_release("kimi-k2.5")[0].items()
    }
    vision = dict.fromkeys(["model.vision_tower.layers.0.weight", "multi_modal_projector.linear_1.bias"], ONE)
    assert opened(saved_again(tmp_path, tensors | vision)) == want and not caplog.text


@pytest.mark.parametrize("name", ["glm-4.7-flash", "kimi-k2"])
def test_experts_may_be_stacked(tmp_path, name):
    want = opened(releases.write_release(tmp_path, name, moe_intermediate_size=128))
    tensors, experts = releases.make_release(name, moe_intermediate_size=128)[0], "model.layers.1.mlp.experts."
    for parts, ending in itertools.product(["gate_up", "down"], ["", "_scale_inv"][: 1 + (name == "kimi-k2")]):
        each = [
            [tensors.pop(f"{experts}{n}.{part}_proj.weight{ending}") for part in parts.split("_")] for n in range(12)
        ]
        tensors[f"{experts}{parts}_proj{ending}"] = np.stack([np.concatenate(matrices) for matrices in each])
    assert opened(saved_again(tmp_path, tensors)) == want


def test_granite_as_transformers_holds_it_with_only_the_head_of_a_tied_pair(tmp_path):
    want, tensors = opened(tiny.write_model(tmp_path)), tiny.random_tensors(tiny.CONFIGS["granitemoe"])
    names = {"input_linear.weight": "experts.gate_up_proj", "output_linear.weight": "experts.down_proj"}
    for old, new in (names | {"router.layer": "router", "model.embed_tokens": "lm_head"}).items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    assert opened(saved_again(tmp_path, tensors, "another-name.safetensors")) == want


def test_a_hybrid_as_transformers_holds_it(tmp_path, caplog):
    want, tensors = opened(releases.write_release(tmp_path, "glm-5.3-flash")), releases.make_release("glm-5.3-flash")[0]
    for start in [name.removesuffix("q_conv1d.weight") for name in tensors if "q_conv1d" in name]:
        tensors[f"{start}conv1d.weight"] = np.concatenate([tensors.pop(f"{start}{x}_conv1d.weight") for x in "qkv"])
    for old, new in {r"(?<=attn\.)(?=f_[ab]_proj|A_log|dt_bias)": "forget_gate.", r"hc_(attn|ffn)_": r"\1_hc."}.items():
        tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    assert opened(saved_again(tmp_path, tensors)) == want and not caplog.text


def test_too_few_decay_rates_are_refused(tmp_path):
    releases.write_release(tmp_path, "kimi-k3", {"model.layers.2.self_attn.A_log": np.ones(3, np.float32)})
    with pytest.raises(ValueError, match=r"layers\.2\.self_attn\.A_log is \[3\], where config\.json implies \[4\]"):
        opened(tmp_path)


def test_indexers_that_a_pattern_leaves_idle_are_skipped(tmp_path):
    folder = releases.write_release(tmp_path, "glm-5", num_hidden_layers=4, index_topk_pattern="FFSS")
    assert {name.split(".")[2] for name in opened(folder) if "indexer" in name} == {"0", "1"}


def test_leftovers_stop_nothing_and_unknown_ones_are_named(tmp_path, caplog):
    want, attention = opened(releases.write_release(tmp_path, "kimi-k2.5")), "model.layers.1.self_attn."
    known = ["q_scale", "attn.prob_scale", "kv_scale", "k_proj.output_scale", "k_zero_point", "rotary_emb.cos_cached"]
    known = [attention + name for name in known] + ["model.layers.1.mlp.experts.0.up_proj.weight_zero_point"]
    unknown = ["model.layers.2.eh_proj.qweight", "v_head.summary.weight"]
    tensors = releases.make_release("kimi-k2.5")[0] | dict.fromkeys(known + unknown, ONE)
    assert opened(saved_again(tmp_path, tensors)) == want
    ((_, level, message),) = caplog.record_tuples
    assert level == logging.WARNING and message.endswith(f"not loaded: {', '.join(unknown)}")


def test_scales_may_be_bare_exponents(tmp_path):
    tensors = releases.make_release("kimi-k2")[0]
    scales = {name: tensors[name].astype(ml_dtypes.float8_e8m0fnu) for name in tensors if "scale" in name}
    floats = {name: scale.astype(np.float32) for name, scale in scales.items()}
    want = opened(saved_again(releases.write_release(tmp_path, "kimi-k2"), tensors | floats))
    assert opened(saved_again(tmp_path, tensors | scales)) == want


@pytest.mark.parametrize("patch", ["a.safetensors", "z.safetensors"])
def test_the_index_says_which_copy_counts_and_which_files_are_needed(tmp_path, patch):
    path, norm = releases.write_release(tmp_path, "glm-4.7-flash") / SHARD_INDEX, np.full(160, 7, np.float32)
    save_file({"model.norm.weight": norm}, tmp_path / patch)
    more = {"model.norm.weight": patch, "model.layers.2.eh_proj.weight": "absent.safetensors"}
    path.write_text(json.dumps({"weight_map": json.loads(path.read_text())["weight_map"] | more}))
    assert opened(tmp_path)["model.norm.weight"] == [norm.tobytes()]
    path.unlink()
    with pytest.raises(ValueError, match=r"model\.norm\.weight is also in"):
        opened(tmp_path)
    (tmp_path / patch).unlink()
    assert opened(tmp_path)["model.norm.weight"] != [norm.tobytes()]


def listed(name):
    """A real checkpoint's tensors, as a name, a dtype and a shape."""
    for line in (DATA / "newer" / "tensors" / f"{name}.tsv").read_text().splitlines():
        pattern, shape, dtype = line.split("\t")
        spans = [range(int(first), int(last) + 1) for first, last in re.findall(r"{(\d+)-(\d+)}", pattern)]
        template, shape = re.sub(r"{.*?}", "{}", pattern), [int(size) for size in shape.split(",")]
        yield from ((template.format(*numbers), dtype, shape) for numbers in itertools.product(*spans))


def in_fp8(tensors):
    for name, dtype, shape in tensors:
        if re.search(releases.MATRICES, name) and "eh_proj" not in name:
            yield f"{name}_scale_inv", "F32", [math.ceil(size / 128) for size in shape]
            dtype = "F8_E4M3"
        yield name, dtype, shape


def write_hollow(folder, tensors):
    """Files of full size, which are all holes but for their headers."""
    index = {}
    for number, group in enumerate(itertools.batched(tensors, 1000)):
        header, end, file = {}, 0, f"model-{number}.safetensors"
        for name, dtype, shape in group:
            start, end = end, end + math.prod(shape) * {"F8_E4M3": 1, "U8": 1, "BF16": 2}.get(dtype, 4)
            header[name], index[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}, file
        text = json.dumps(header).encode()
        with (folder / file).open("wb") as shard:
            shard.truncate(shard.write(len(text).to_bytes(8, "little") + text) + end)
    (folder / SHARD_INDEX).write_text(json.dumps({"weight_map": index}))


@needs_data
@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "tensors", "storage", "count"),
    [
        ("Kimi-K2.5", "Kimi-K2.5", "int4", 69_975),
        pytest.param("GLM-5.1", "GLM-5.1", "bfloat16", 59_079, marks=pytest.mark.exhaustive),
        ("GLM-5.3", "GLM-5.1", "fp8", 58_794),  # it has 5.1's shapes, and 21 of its indexers
    ],
)
def test_a_real_list_of_tensors_opens(tmp_path, caplog, config, tensors, storage, count):
    (tmp_path / "config.json").write_bytes(config_path(config).read_bytes())
    write_hollow(tmp_path, in_fp8(listed(tensors)) if storage == "fp8" else listed(tensors))
    checkpoint = open_checkpoint(tmp_path, config := read_config(tmp_path))
    decoder = describe_decoder(checkpoint, config, {}, "bfloat16", "bfloat16")
    assert (len(checkpoint), decoder.stacks[-1].mlp.routed.down.storage, caplog.text) == (count, storage, "")


def counted(name, config, only=""):
    """As `listed`, from a list that gives the count of each kind of tensor, and N for a layer's or expert's number."""
    layers, flags = list(enumerate(config.layers)), ("is_recurrent", "has_experts")
    kinds = [[n for n, kind in layers if getattr(kind, has) == it] for has in flags for it in (True, False)]
    by_count = {len(numbers): numbers for numbers in [*kinds, range(len(layers))]}
    for line in (DATA / "newer" / "tensors" / f"{name}.tsv").read_text().splitlines()[1:]:
        pattern, count, dtype, shape = line.split("\t")
        if not re.search(only, pattern):
            continue
        spans = [range(config.routing.experts)] * (".experts.N." in pattern)
        if pattern.count(".N.") > len(spans):
            repeats = int(count) // math.prod(map(len, spans))
            spans.insert(0, by_count[repeats] if ".layers.N." in pattern else range(repeats))
        names = [pattern.replace(".N.", ".{}.").format(*numbers) for numbers in itertools.product(*spans)]
        assert len(names) == int(count)
        yield from ((name, dtype, json.loads(shape)) for name in names)


@needs_data
@pytest.mark.parametrize(("name", "count"), [("Kimi-K2.5", 335), ("Kimi-K3", 168), ("GLM-5.3-Flash", 347)])
def test_a_real_tower_opens_with_all_of_its_tensors(tmp_path, name, count):
    (tmp_path / "config.json").write_bytes(config_path(name).read_bytes())
    tensors = listed(name) if name == "Kimi-K2.5" else counted(name, read_config(tmp_path), "vis(ual|ion)|mm_proj")
    write_hollow(tmp_path, own := [each for each in tensors if re.search("vis(ual|ion)|mm_projector", each[0])])
    assert len(open_tower(tmp_path, read_vision(tmp_path))) == len(own) == count


@needs_data
@pytest.mark.parametrize(
    ("name", "storage", "count"),
    [
        pytest.param("GLM-5.3-Flash", "fp8", 76_108, marks=pytest.mark.slow),
        pytest.param("Kimi-K3", "mxfp4", 497_220, marks=pytest.mark.exhaustive),
    ],
)
def test_a_real_hybrids_list_of_tensors_opens(tmp_path, caplog, name, storage, count):
    (tmp_path / "config.json").write_bytes(config_path(name).read_bytes())
    tensors = list(counted(name, read_config(tmp_path)))
    write_hollow(tmp_path, tensors)
    checkpoint, config, fault = open_with_mtp(tmp_path, read_config(tmp_path))
    decoder = describe_decoder(checkpoint, config, {}, "bfloat16", "bfloat16")
    assert (len(tensors), decoder.stacks[-1].mlp.routed.down.storage, fault, caplog.text) == (count, storage, "", "")
    assert len(checkpoint) == sum(not re.search("vis(ual|ion)|mm_projector|weight_scale", name) for name, *_ in tensors)
