"""Models that see match their oracles, wherever an image's embeddings and pages come from."""

import functools
import json
import logging
import subprocess
import sys
from dataclasses import replace

import pytest

import ascua
from ascua.checkpoints.convert import convert
from ascua.checkpoints.folder import fetch_weights, find_model
from support import seeing, towers
from support.live import with_support
from support.oracle import stats
from support.seeing import SIZES, generate, recorded_runs, worst_error

TRAINED = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: towers.write_seeing(tmp_path_factory.mktemp("model"), name))


@pytest.fixture(scope="module")
def smolvlm(folder_of):
    return ascua.Engine(folder_of("smolvlm"), **SIZES), *recorded_runs("smolvlm", folder_of("smolvlm"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["glm-5.3-flash", *(pytest.param(n, marks=pytest.mark.exhaustive) for n in ("kimi-k2.5", "kimi-k3"))]
)
def test_pictures_that_need_padding_or_resizing_match_the_oracle(folder_of, name):
    """Chunks end inside the images, which are several blocks long. The hybrids resume from a snapshot within one."""
    engine, runs = ascua.Engine(folder_of(name), **SIZES | {"max_running": 1}), recorded_runs(name, folder_of(name))
    assert worst_error(engine, runs, score_prompt=True) < 0.002
    assert worst_error(engine, runs[:1]) < 0.002
    assert stats(engine).cached_tokens == 128 and stats(engine).encoded_images == 3


def test_tiles_match_the_oracle_and_are_encoded_once(smolvlm):
    engine, run = smolvlm
    before = stats(engine).encoded_images
    assert worst_error(engine, [run, run], score_prompt=True, scope=b"once") < 0.002
    (again,) = generate(engine, [run], scope=b"once")
    assert again[0].cached_tokens == 64 and seeing.error_of(again, run) < 0.002
    assert stats(engine).encoded_images - before == 2


def test_another_image_never_hits_the_cache(smolvlm):
    """The second image begins in a page that only the reply fills."""
    engine, run = smolvlm
    first, second = run["images"]
    (outputs,) = generate(engine, [run], max_tokens=40, scope=b"other")
    longer = run | {"prompt": run["prompt"] + [output.token for output in outputs]}
    cases = [(first, second), (first, replace(first, start=second.start)), (replace(second, start=first.start), second)]
    replies = [generate(engine, [longer | {"images": images}], scope=b"other")[0][0] for images in cases]
    assert [reply.cached_tokens for reply in replies] == [128, 64, 0]
    assert len({reply.logprob.logprob for reply in replies}) == 3


@pytest.mark.slow
def test_a_converted_checkpoint_sees_with_drafts_and_preemption(folder_of, tmp_path):
    convert(folder_of("smolvlm"), tmp_path / "converted", {}, lambda share: None)
    engine = ascua.Engine(tmp_path / "converted", **SIZES | {"speculate": "ngram", "kv_tokens": 320})
    (run,) = recorded_runs("smolvlm", folder_of("smolvlm"))
    assert worst_error(engine, [run], score_prompt=True) < 0.002
    runs, settings = [run, run | {"images": run["images"][:1]}], {"max_tokens": 120, "logit_bias": {7: 5.0}}
    alone = [generate(engine, [each], **settings)[0] for each in runs]
    together = generate(engine, runs, **settings)
    assert [[output.token for output in each] for each in together] == [
        [output.token for output in each] for each in alone
    ]
    assert stats(engine).preemptions and stats(engine).draft_tokens


@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        pytest.param("kimi-k2.5", "dp=2,tp=2,ep=1", marks=pytest.mark.slow),
        pytest.param("glm-5.3-flash", "dp=1,tp=4,ep=2,cp=2", marks=pytest.mark.exhaustive),
    ],
)
def test_a_mesh_shares_the_work_on_each_image(folder_of, name, mesh):
    options = json.dumps({"cpu_devices": 4, "mesh": mesh, "max_running": 4})
    command = sys.executable, "-m", "support.seeing", folder_of(name), name, options
    assert float(subprocess.check_output(command, env=with_support(), timeout=500)) < 0.002


@pytest.mark.exhaustive
def test_smolvlm_matches_transformers(caplog):
    caplog.set_level(logging.INFO, "ascua")
    fetch_weights(TRAINED, folder := find_model(TRAINED))
    engine = ascua.Engine(TRAINED, **SIZES | {"max_running": 1})
    assert worst_error(engine, recorded_runs("trained", folder), score_prompt=True) < 0.002
    assert "Images: up to 1024 patches" in caplog.text and "no use for" not in caplog.text
