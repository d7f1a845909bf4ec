"""Replicas and Mooncake's real master. They listen on every interface, so they run where there is only loopback."""

import hashlib
import importlib.util
import itertools
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from ascua.server.chat.caller import Caller
from ascua.server.engine.kv_cache.prefix import joined_digests, split_digests
from ascua.server.engine.tiers import connector, mooncake, threads
from support.drafting import Stepped
from support.live import serving, wait_for, with_support
from support.network import started
from support.tiny import random_prompt

ALONE = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
PORT, URL = 50051, "mooncake://127.0.0.1:50051"
SIZES = "--dtype float32 --kv-tokens 512 --max-running 1 --max-step-tokens 4 --speculate off"


@pytest.mark.slow
def test_replicas_share_a_store_and_outlive_it(tiny_model):
    if not importlib.util.find_spec("mooncake"):
        pytest.skip("the mooncake extra is not installed")
    if subprocess.run("unshare -rn ip link set lo up", shell=True).returncode:
        pytest.skip("this machine cannot make network namespaces; that needs unshare, ip and user namespaces")
    subprocess.run([*ALONE, sys.executable, "-P", __file__, tiny_model], env=with_support(), check=True, timeout=600)


def master():
    command = [sys.executable, "-m", "mooncake.cli", f"--rpc_port={PORT}"]
    return started(command, stderr=subprocess.DEVNULL)


def is_listening():
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", PORT))


def main(model):
    assert " UP " not in subprocess.check_output(["ip", "-br", "link"], text=True).partition("\n")[2]
    prompts = (random_prompt(140, seed) for seed in itertools.count())
    engine = Stepped(model, speculate="off", draft_tokens=None, kv_tokens=512, kv_store=f"{URL}?lend_gb=0")
    stats, scheduler = engine.totals.tiers["store"], engine.core.scheduler
    carrier, cache = scheduler.connector._carrier, scheduler.ranks[0].cache
    scope = Caller(hashlib.sha256().hexdigest()).scope("")  # as on a server without keys

    def ask(prompt):
        """The tokens that the store gave, and the reply."""
        before, (reply,) = stats.loaded_tokens, engine.generate([prompt], 3, scope=scope)
        engine.core.settle()
        cache.pool.forget(split_digests(joined_digests(scope, prompt, 64)))
        return stats.loaded_tokens - before, reply

    def cached_by(server, prompt, **fields):
        reply = server.post("/v1/completions", json={"prompt": prompt, "max_tokens": 1} | fields).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    _, want = ask(prompt := next(prompts))
    assert stats.faults["failed"]  # as there is no master yet
    with master() as process:
        wait_for(is_listening)
        with serving(model, *SIZES.split(), "--kv-store", f"{URL}?lend_gb=0.1") as lender:
            assert cached_by(lender, prompt) == 0
            wait_for(lambda: lender.metric("ascua:tier_saved_tokens_total", tier="store") == 128)
            wait_for(lambda: ask(prompt) == (128, want))  # joining may outlast a request's patience
            ask(other := next(prompts))
            assert [cached_by(lender, other, cache_salt=salt) for salt in ("another", "")] == [0, 128]

            store = carrier._lanes["store"].store
            (key,) = carrier._keys(split_digests(joined_digests(scope, prompt, 64))[1:])
            (value,) = store.get([key])
            store.delete([key])
            store.put({key: np.roll(value, 1)})
            assert [ask(prompt), ask(prompt)] == [(64, want), (128, want)] and stats.faults["damaged"] == 1

            process.send_signal(signal.SIGSTOP)
            with mock.patch.object(threads, "STUCK_SECONDS", 0.2), mock.patch.object(mooncake, "JOIN_SECONDS", 1):
                timeouts = stats.faults["timeout"]
                assert ask(prompt) == (0, want) and stats.faults["timeout"] > timeouts
                with pytest.raises(OSError, match="does not answer"):
                    mooncake.MooncakeStore(URL).join()
            process.kill()
            process.wait()
            assert cached_by(lender, next(prompts)) == 0
            wait_for(lambda: lender.metric("ascua:tier_faults_total", tier="store"))
            with master():
                wait_for(lambda: ask(prompt) == (128, want))


if __name__ == "__main__":
    connector.REST_SECONDS = 0
    main(Path(sys.argv[1]))
