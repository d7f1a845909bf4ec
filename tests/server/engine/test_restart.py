"""Programs that are kept between starts."""

import dataclasses
import errno
import functools
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

from ascua.bench.plan.known import FP8, GLM_5_2, INT4, KIMI
from ascua.checkpoints import load
from ascua.checkpoints.stored import holders
from ascua.kernels import cpu, hopper, portable, program_cache, reference
from ascua.kernels.program_cache import Entry, kept
from ascua.server.engine.options import Options
from ascua.server.engine.process.startup import needs_of
from ascua.server.engine.runner.programs import Programs
from support import shapes, tiny

START = """
import json, sys
import ascua
from ascua.bench.startup import count_stages
counts, engine = count_stages(), ascua.Engine(sys.argv[1], kv_tokens=64, max_running=1, max_step_tokens=1, layers=1)
(reply,) = engine.generate([1, 2], max_tokens=9, seed=1, top_p=0.9, logprobs=0)
print(json.dumps(counts | {"reply": [(each.token, each.logprob) for each in reply.logprobs]}))
"""


def test_a_second_process_lowers_nothing_and_answers_the_same(tiny_model, tmp_path):
    def start():
        command, env = [sys.executable, "-P", "-c", START, tiny_model], {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
        return json.loads(subprocess.run(command, env=os.environ | env, stdout=subprocess.PIPE, check=True).stdout)

    first, second = start(), start()
    assert {"jit(forward)", "jit(draw)", "jit(insert)"} <= set(first["lowered"])
    assert (second["lowered"], second["compiled"], second["reply"]) == ({}, {}, first["reply"])
    assert set(second["traced"]) <= {"arrange", "<lambda>"}  # for the shapes of the weights and of the pool
    assert [path.name for path in tmp_path.iterdir()] == ["programs"]  # JAX's cache gives programs that cannot be kept


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(program_cache, "_folder", lambda: tmp_path / "programs")
    return tmp_path / "programs"


def is_compiled(key=0):
    """Whichever way the program comes, it must be right."""
    calls = []

    def compile():
        calls.append(key)
        return {"add": jax.jit(lambda x: x + key).lower(np.float32(0)).compile()}

    assert kept(key, jax.devices(), compile)["add"](np.float32(2)) == 2 + key
    return bool(calls)


@pytest.mark.parametrize("damage", ["emptied", "torn", "flipped", "another's", "unloadable"])
def test_a_damaged_file_costs_one_compilation(folder, damage):
    assert is_compiled(1)
    (other,) = folder.iterdir()
    assert is_compiled() and not is_compiled()
    (path,) = set(folder.iterdir()) - {other}
    data = path.read_bytes()
    if damage == "unloadable":
        Entry(0, jax.devices()).write(b"no program")
    else:
        flipped = data[:-200] + bytes([data[-200] ^ 1]) + data[-199:]
        path.write_bytes({"emptied": b"", "torn": data[:-9], "flipped": flipped}.get(damage, other.read_bytes()))
    assert is_compiled() and not is_compiled()


def test_a_folder_that_cannot_be_written_is_named_once(folder, caplog):
    folder.touch()
    assert is_compiled() and is_compiled()
    assert caplog.text.count(f"Cannot write to {folder}") == 1


def test_a_full_disk_is_named_and_keeps_no_part_of_a_file(folder, monkeypatch, caplog):
    def write_half(path, data):
        with path.open("wb") as file:
            file.write(data[: len(data) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_half)
    assert is_compiled() and not list(folder.iterdir())
    assert "No space left on device" in caplog.text


def test_a_reader_never_sees_a_file_that_others_are_writing(folder):
    entry, contents = Entry(0, jax.devices()), [bytes([each]) * 2**18 for each in range(4)]
    with ThreadPoolExecutor(4) as threads:
        seen = set(threads.map(lambda data: (entry.write(data), entry.read())[1], contents * 10))
    assert seen <= set(contents) and len(list(folder.iterdir())) == 1


@pytest.mark.parametrize("change", ["source", "library", "flags", "option"])
def test_a_change_of_anything_else_compiles_again(folder, monkeypatch, request, change):
    assert is_compiled()
    if change == "source":
        assert {"model/decoder.py", "kernels/mosaic.py", "sharding/devices.py"} <= dict(program_cache._SOURCE).keys()
        monkeypatch.setattr(program_cache, "_SOURCE", program_cache._SOURCE[1:])
    elif change == "library":
        (folder / "nvidia_cuda_nvcc-99.dist-info").mkdir()
        monkeypatch.syspath_prepend(folder)
        program_cache._libraries.cache_clear()
        request.addfinalizer(program_cache._libraries.cache_clear)
    elif change == "flags":
        monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=false")
    with jax.default_matmul_precision("highest" if change == "option" else None):
        assert is_compiled()


def test_nothing_is_kept_once_the_source_has_changed_under_the_process(folder, monkeypatch):
    monkeypatch.setitem(program_cache._TIMES, program_cache._FILES[0], 0)
    assert is_compiled() and is_compiled()


def test_the_files_used_longest_ago_make_room(folder, monkeypatch):
    assert is_compiled(1) and is_compiled(2)
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    monkeypatch.setattr(program_cache, "MOST_BYTES", 1.25 * sum(path.stat().st_size for path in folder.iterdir()))
    assert [is_compiled(key) for key in (1, 3, 1, 2)] == [False, True, False, True]


def test_each_thing_that_an_engine_is_made_from_changes_its_key(tmp_path):
    def key(config=None, kernels=None, limits=None, **options):
        config, kernels = tiny.CONFIGS["granitemoe"] | (config or {}), kernels or cpu.kernels()
        _, decoder = shapes.describe(tmp_path, config, kernels, **options)
        limits = dataclasses.replace(shapes.limits_of(decoder, kv_tokens=64), **limits or {})
        programs = Programs(decoder, kernels, limits)
        return repr(program_cache.spell((programs.key, programs.model_key)))

    mixed = dataclasses.replace(cpu.kernels(), paged_attention=reference.kernels().paged_attention)
    changes = [
        {"config": {"rope_theta": 123.0}},
        {"config": {"rms_norm_eps": 0.5}},
        {"kernels": mixed},
        {"limits": {"pages": 2}},
        {"weights": "int4"},
        {"kv_dtype": "fp8"},
        {"dtype": "float32"},
        {"sharding": {"heads": []}},
    ]
    assert key() == key() and len({key(), *(key(**change) for change in changes)}) == 1 + len(changes)


def test_code_from_elsewhere_is_never_kept(folder):
    assert Entry(functools.partial(reference.kernels, Options()), jax.devices())
    assert not Entry(functools.partial(reference.kernels, lambda: 1), jax.devices())
    assert not Entry(object(), jax.devices())


@pytest.mark.parametrize("config", [KIMI | INT4, GLM_5_2 | FP8], ids=["kimi", "glm"])
def test_all_that_a_full_size_model_runs_on_a_gpu_can_be_kept(tmp_path, config):
    """A key that cannot be spelt would cost every start its minutes, with no other sign."""
    kernels = hopper.kernels()
    _, decoder = shapes.describe(tmp_path, config, kernels, layers=4)
    programs = Programs(decoder, kernels, shapes.limits_of(decoder, 1024, kv_tokens=64))
    matrices = [load._matrix(each, kernels) for each in holders(decoder)]
    for key in (programs.key, programs.model_key, needs_of(decoder), matrices, portable.kernels()):
        assert Entry(key, jax.devices())
