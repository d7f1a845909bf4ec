"""Real pages through real tiers."""

import errno
import itertools
import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import numpy as np
import pytest

import ascua
from ascua.checkpoints.folder import read_config
from ascua.server.engine.kv_cache.prefix import joined_digests, split_digests
from ascua.server.engine.options import Options
from ascua.server.engine.process.opening import open_model, with_head
from ascua.server.engine.tiers import opening, threads
from ascua.server.engine.tiers.stores import DiskStore
from support import heads, releases, tiny
from support.cluster import by_flags, cluster
from support.drafting import Stepped
from support.live import wait_for

SEEDS = itertools.count()


def new_prompt(length=200):
    return tiny.random_prompt(length, next(SEEDS))


class Engine(Stepped):
    """A sparse model with a draft head and FP8 pages, so that a page has every kind of part. Its pool has four."""

    def __init__(self, model, **tiers):
        super().__init__(model, speculate="mtp", kv_dtype="fp8", kv_tokens=256, max_step_tokens=16, **tiers)
        self.tiers = self.totals.tiers

    def ask(self, prompt):
        """The tokens that were cached, and the reply's start with its drafts' logits."""
        before, drafts = self.totals.cached_tokens, self.first_drafts(prompt, scope=b"")
        self.core.settle()
        return self.totals.cached_tokens - before, drafts

    def pages_of(self, prompt):
        pool = self.core.scheduler.ranks[0].cache.pool
        numbers = [number for number, _ in pool.find(split_digests(joined_digests(b"", prompt, 64, 1)))]
        return [np.asarray(leaf)[:, numbers].tobytes() for leaf in jax.tree.leaves(self.core._device.state.pool)]

    def evict(self):
        self.generate([new_prompt(250)], 1)
        self.core.settle()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return heads.write_case(tmp_path_factory.mktemp("glm"), "glm-5.2")[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pages")


@pytest.fixture(scope="module")
def on_disk(model, folder):
    return Engine(model, disk_cache=folder)


def test_every_part_of_a_page_comes_back_bit_for_bit_from_memory_and_after_a_restart(model, on_disk, folder):
    prompt = new_prompt()
    on_disk.ask(prompt)
    want, pages = on_disk.ask(prompt), on_disk.pages_of(prompt)
    assert want[0] == 192 and len(pages) == 12 and all(map(any, pages))
    restarted = Engine(model, host_cache_gb=0.1, disk_cache=folder)
    for tier in "disk", "host":
        assert restarted.ask(prompt) == want and restarted.pages_of(prompt) == pages
        assert restarted.tiers[tier].loaded_tokens == 192
        restarted.evict()


@pytest.mark.parametrize("harm", ["torn", "flipped", "swapped", "deleted"])
def test_a_harmed_file_costs_a_recompute_and_is_written_again(on_disk, folder, harm):
    prompt, faults = new_prompt(), on_disk.tiers["disk"].faults
    (_, want), before = on_disk.ask(prompt), faults["damaged"]
    namespace = on_disk.core.scheduler.connector._carrier._namespace
    first, second, _ = (
        DiskStore(folder)._path(threads.key_of(digest, namespace))
        for digest in split_digests(joined_digests(b"", prompt, 64, 1))
    )
    on_disk.evict()
    data = second.read_bytes()
    second.unlink()
    harmed = {"torn": data[:-9], "flipped": bytes([data[0] ^ 1]) + data[1:], "swapped": first.read_bytes()}
    if harm in harmed:
        second.write_bytes(harmed[harm])
    assert on_disk.ask(prompt) == (64, want) and faults["damaged"] == before + (harm in harmed)
    assert second.read_bytes() == data


def test_a_full_disk_costs_a_recompute_and_leaves_no_part_of_a_file(on_disk, folder, caplog):
    prompt = new_prompt(100)
    with mock.patch("pathlib.Path.replace", side_effect=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))):
        want = on_disk.ask(prompt)
    on_disk.evict()
    assert on_disk.ask(prompt) == want and on_disk.tiers["disk"].faults["full"]
    assert "No space left" in caplog.text and not list(folder.glob("*/*.part"))


def test_a_disk_that_hangs_costs_a_recompute(on_disk, monkeypatch):
    prompt, resumed = new_prompt(100), threading.Event()
    want = on_disk.ask(prompt)
    on_disk.evict()
    monkeypatch.setattr(threads, "STUCK_SECONDS", 0.05)
    monkeypatch.setattr(DiskStore, "get", lambda *_: resumed.wait() and [])
    try:
        assert on_disk.ask(prompt) == want and on_disk.tiers["disk"].faults["timeout"] == 1
    finally:
        resumed.set()
    wait_for(lambda: not on_disk.core.scheduler.connector._carrier.is_stuck("disk"))


def test_a_page_with_the_wrong_tag_is_not_saved(on_disk, monkeypatch):
    cache, stats = on_disk.core.scheduler.ranks[0].cache, on_disk.tiers["disk"]
    on_disk.evict()
    copy_out, before = cache.copy_out, (stats.saved_tokens, stats.faults["damaged"] + 1)

    def copy_another(key, digests):
        copy_out(key, digests)
        cache.updates.saves[-1].pages[0] ^= 1

    monkeypatch.setattr(cache, "copy_out", copy_another)
    on_disk.core.scheduler.connector.note_freed = lambda _: None  # which would try again
    on_disk.ask(new_prompt(100))
    del on_disk.core.scheduler.connector.note_freed
    assert (stats.saved_tokens, stats.faults["damaged"]) == before


def test_keys_differ_with_the_weights_their_precision_the_head_and_the_layout(model, tmp_path, monkeypatch):
    def namespace(folder=model, **changes):
        options = Options(**{"speculate": "off"} | changes)
        return opening.namespace_of(
            *open_model(folder, with_head(read_config(folder, options.layers), options), options)
        )

    def tuned(rng, name, shape, original=tiny.random_tensor):
        return original(rng, name, shape) * (1 + name.endswith("o_proj.weight"))

    changes = [{"weights": "int4"}, {"dense_weights": "int4"}, {"kv_dtype": "fp8"}, {"speculate": "mtp"}, {"layers": 1}]
    names = [namespace(**each) for each in [{}, {"dtype": "float32", "kv_dtype": "bf16"}, *changes]]
    assert namespace(max_running=3, speculate="ngram") == names[0]
    names.append(namespace(tiny.write_model(tmp_path / "base")))
    monkeypatch.setattr(tiny, "random_tensor", tuned)
    names.append(namespace(tiny.write_model(tmp_path / "tuned")))
    monkeypatch.setattr(opening, "LAYOUT_VERSION", 0)
    assert len({*names, namespace()}) == len(names) + 1


def test_a_folder_keeps_its_order_of_use_and_its_owners_other_files(tmp_path):
    store, keys = DiskStore(tmp_path), [bytes([n]) * 16 for n in range(3)]
    store.put({key: np.zeros(1 + key[0], np.uint8) for key in keys})
    store.touch(keys[::-1])
    for name in ("00/notes.kv", f"00/{'0' * 32}.part"):
        (tmp_path / name).touch()
    assert list(DiskStore(tmp_path).found.items()) == [(key, 1 + key[0]) for key in keys[::-1]]
    assert {path.name for path in (tmp_path / "00").iterdir()} == {"notes.kv", f"{'0' * 32}.kv"}
    assert not store._path(keys[0]).stat().st_mode & 0o077
    other = f"from ascua.server.engine.tiers.stores import *; DiskStore(Path({json.dumps(str(tmp_path))}))"
    assert (
        "in use by another server"
        in subprocess.run([sys.executable, "-c", other], capture_output=True, text=True).stderr
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"host_cache_gb": 0}, "--host-cache-gb must be a number above 0"),
        ({"host_cache_gb": float("nan")}, "--host-cache-gb must be a number above 0"),
        ({"host_cache_gb": 1e6}, r"--host-cache-gb would take 1e\+06 GB, but this host has"),
        ({"host_cache_gb": 1e-6}, "--host-cache-gb is less than one page"),
        ({"host_cache_gb": 1, "no_prefix_cache": True}, "--host-cache-gb does nothing with --no-prefix-cache"),
        ({"disk_cache_gb": 1}, "does nothing without --disk-cache"),
        ({"disk_cache": __file__}, "must be a folder that can be written"),
        ({"kv_store": "redis://127.0.0.1:1"}, "--kv-store must be mooncake://HOST:PORT"),
        ({"kv_store": "mooncake://127.0.0.1"}, "--kv-store must be mooncake://HOST:PORT"),
        ({"kv_store": "mooncake://127.0.0.1:1?lend=1"}, "--kv-store must be mooncake://HOST:PORT"),
        ({"kv_store": "mooncake://127.0.0.1:1"}, "needs Ascua's `mooncake` extra"),
    ],
)
def test_a_wrong_flag_is_refused_by_name(tiny_model, monkeypatch, options, message):
    monkeypatch.setitem(sys.modules, "mooncake.store", None)
    with pytest.raises(ValueError, match=message):
        ascua.Engine(tiny_model, **options)


@pytest.mark.slow
def test_a_script_that_exits_at_once_leaves_its_last_pages_within_the_limit(tiny_model, tmp_path):
    sizes = {
        "max_running": 1,
        "max_step_tokens": 256,
        "speculate": "off",
        "kv_tokens": 512,
        "disk_cache": str(tmp_path),
    }
    script = f"import ascua; ascua.Engine({str(tiny_model)!r}, **{sizes}).generate([7] * 200, max_tokens=1)"
    subprocess.run([sys.executable, "-c", script], check=True)
    files = list(tmp_path.glob("*/*.kv"))
    assert len(files) == 3
    smaller = ascua.Engine(tiny_model, **sizes, disk_cache_gb=3.5 * files[0].stat().st_size / 1e9)
    assert smaller.generate([7] * 200, max_tokens=1)[0].cached_tokens == 192
    smaller.generate([8] * 130, max_tokens=1)
    wait_for(lambda: smaller._core.scheduler.totals.tiers["disk"].saved_tokens == 128)
    assert len(list(tmp_path.glob("*/*.kv"))) == 3 and sum(path.exists() for path in files) == 1


MESHES = {  # the model, and each server's flags and hosts
    "heads over hosts": ("glm-4.7", ("--cpu-devices 2 --mesh tp=4,ep=1", 2), ("--cpu-devices 4 --mesh dp=2,tp=2", 1)),
    "dealt pages": ("glm-5", ("--cpu-devices 2 --mesh tp=2,cp=2", 1), ("--mesh dp=2,ep=1", 2)),
    "from ranks": ("kimi-k2.5", ("--mesh dp=2,ep=2", 2), ("--cpu-devices 2 --mesh tp=2,cp=2", 1)),
    "to heads over hosts": ("glm-4.7", ("", 1), ("--mesh tp=2,ep=1", 2)),
}


@pytest.mark.parametrize(
    "case",
    [pytest.param(name, marks=pytest.mark.exhaustive if at else pytest.mark.slow) for at, name in enumerate(MESHES)],
)
def test_a_restart_on_another_mesh_finds_the_pages(tmp_path, case):
    name, *servers = MESHES[case]
    model, prompts, replies = releases.write_release(tmp_path / "model", name), [new_prompt(140), new_prompt()], []
    common = f"--dtype float32 --kv-tokens 1024 --max-running 2 --max-step-tokens 4 --disk-cache {tmp_path}/kv"
    for (flags, count), cached in zip(servers, [[0, 0], [128, 192]], strict=True):
        variables = by_flags() if count > 1 else [{}]
        with cluster(
            tmp_path / "logs", model, *f"{common} --speculate off {flags}".split(), variables=variables
        ) as hosts:
            with hosts[0].client() as client, ThreadPoolExecutor(2) as pool:
                bodies = [{"prompt": prompt, "temperature": 0, "logprobs": 0, "max_tokens": 3} for prompt in prompts]
                got = list(pool.map(lambda body: client.post("/v1/completions", json=body).json(), bodies))
                assert [each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in got] == cached
                assert client.metric("ascua:tier_loaded_tokens_total", tier="disk") == sum(cached)
                assert client.metric("ascua:tier_faults_total") == client.metric("ascua:compilations_total") == 0
            replies.append([value for each in got for value in each["choices"][0]["logprobs"]["token_logprobs"]])
            hosts[0].process.send_signal(signal.SIGTERM)
            assert [host.process.wait(60) for host in hosts] == [0] * count
    assert replies[1] == pytest.approx(replies[0], abs=0.002)
