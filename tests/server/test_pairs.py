"""Any two features together give the replies of a plain engine. CI takes a seeded sample of the pairs."""

import contextlib
import itertools
import random
import time

import pytest

import ascua
from ascua.server.router.pool import PROBE_EVERY_SECONDS
from support import heads, pictures, releases, tiny, towers, toy
from support.cluster import by_flags, cluster
from support.live import wait_for
from support.network import SECRET
from support.routing import routing

FEATURES = "mesh", "hosts", "pools", "cache", "drafts", "grammars", "queue", "heads", "tiers", "cp", "state"
PAIRS = list(itertools.combinations(FEATURES, 2))
IN_CI = random.Random(1171).sample(PAIRS, 2)
PAIRS += [(feature, "images") for feature in FEATURES]
PAIRS += [(feature, "stages") for feature in (*FEATURES, "images")]
PAIRS += [("hosts", "images", "stages"), ("hosts", "pools", "state", "stages"), ("hosts", "state", "tiers", "stages")]
OF_EXPERTS = "all-to-all", "placement"
PAIRS += [(feature, own) for own in OF_EXPERTS for feature in (*FEATURES, "images", "stages")] + [OF_EXPERTS]
PAIRS += [("pools", "tiers", "drafts", "grammars", "stages")]  # much at once, as each start takes long
IN_CI += [PAIRS[-1]]
SIZES = {"dtype": "float32", "kv_tokens": 1024, "max_running": 1, "max_step_tokens": 4}
FORMAT = {"type": "json_schema", "json_schema": {"type": "string", "pattern": "^(a{18}[bc]){3}$"}}


def start(stack, logs, model, pair, role):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SIZES.items()]
    flags += [
        f"--role={role}",
        f"--queue=sqlite:///{logs}/queue.db",
        "--speculate",
        "mtp" if "heads" in pair else "ngram" if "drafts" in pair else "off",
    ]
    tp = 1 + ("mesh" in pair or "cp" in pair)
    hosts, pp = 1 + ("hosts" in pair), 1 + ("stages" in pair)
    dp = max(hosts // pp, 1)
    splits_experts = bool(set(OF_EXPERTS) & set(pair))
    tp = 2 if splits_experts and dp == 1 else tp
    ep = dp * tp if splits_experts else 1
    flags += ["--dispatch=all-to-all"] * ("all-to-all" in pair) + [f"--redundant-experts={ep}"] * ("placement" in pair)
    flags += [f"--cpu-devices={dp * tp * pp // hosts}"]
    if "tiers" in pair:  # in a pool of five pages on each rank
        kv_tokens = 320 * dp
        flags += ["--host-cache-gb=0.1", f"--disk-cache={logs}/{role}-pages", f"--kv-tokens={kv_tokens}"]
    elif "cache" not in pair:
        flags += ["--no-prefix-cache"]
    flags += [
        "--mesh",
        f"dp={dp},tp={tp},cp={1 + ('cp' in pair)},ep={ep},pp={pp}",
        f"--max-step-tokens={4 * dp}",
    ]
    return stack.enter_context(cluster(logs / role, model, *flags, variables=by_flags() if "hosts" in pair else [{}]))[
        0
    ]


def write_seeing(folder, name):
    model = heads.write_case(folder, name)[0] if name in heads.MTP else releases.write_release(folder / "model", name)
    tiny.write_tokenizer(model, [pictures.PAD], pictures.TEMPLATE)
    return towers.add_tower(model, name)


def ask(client, model, fields, is_queued):
    run = f"/client/v4/accounts/a/ai/run/{model}"
    if not is_queued:
        return client.post(run, json=fields).json()["result"]
    poll = client.post(run, json={"requests": [fields], "queueRequest": True}).json()["result"]
    wait_for(lambda: client.post(run, json=poll).status_code == 200)
    return client.post(run, json=poll).json()["result"]["responses"][0]["result"]


@pytest.mark.parametrize(
    "pair",
    [pytest.param(p, id=" ".join(p), marks=pytest.mark.slow if p in IN_CI else pytest.mark.exhaustive) for p in PAIRS],
)
def test_a_pair_of_features_changes_no_reply(tiny_model, tmp_path, monkeypatch, pair):
    monkeypatch.setenv(*next(iter(SECRET.items())))
    model = tiny_model
    # Mostly one letter, so that drafts are right.
    prompt, settings = "abc" * 70, {"seed": 0, "max_tokens": 60, "logit_bias": {"97": 12}, "temperature": 1}
    is_trained = "heads" in pair and not {"cp", "state", "images"} & set(pair)
    if "images" in pair:
        model = write_seeing(tmp_path, "glm-5.3-flash" if {"heads", "state"} & set(pair) else "kimi-k2.5")
        content = [pictures.part(pictures.saved(pictures.drawn(280, 280))), {"type": "text", "text": "abc" * 36}]
        prompt = [{"role": "user", "content": content}]
    elif "heads" in pair and not is_trained:
        model = heads.write_case(tmp_path, "glm-5.3-flash" if "state" in pair else "glm-5.2")[0]
    elif "state" in pair or "cp" in pair:
        model = releases.write_release(tmp_path / "model", "kimi-linear" if "state" in pair else "kimi-k2.5")
    elif is_trained:
        model, prompt = toy.write_toy(tmp_path / "toy"), bytes(toy.prompts(1, 0)[0] * 3)[:210].decode()
        settings |= {"logit_bias": {}, "temperature": 0.5}
    settings |= {"response_format": FORMAT} if "grammars" in pair else {}
    with contextlib.ExitStack() as stack:
        roles = ["decode", "prefill"] if "pools" in pair else ["both"]
        leaders = [start(stack, tmp_path, model, pair, role) for role in roles]
        (want,) = ascua.Engine(model, speculate="off", **SIZES).generate(prompt, **settings)
        server, *prefill = (stack.enter_context(leader.client()) for leader in leaders)
        client = stack.enter_context(routing(server, prefill=prefill)) if prefill else server
        time.sleep(2 * PROBE_EVERY_SECONDS * len(prefill))  # in which a probe names the prefill pool for queued work
        for _ in range(2):
            given = {"messages": prompt} if "images" in pair else {"prompt": prompt, "raw": True}
            reply = ask(client, model, given | settings, "queue" in pair)
            assert reply["choices"][0]["message"]["content"] == want.text
            for letter in "yz" * ("tiers" in pair):  # these evict it, on either rank
                ask(client, model, {"prompt": letter * 300, "raw": True, "max_tokens": 1}, False)
        counted = {
            "ascua:tier_loaded_tokens_total": "tiers" in pair,
            "ascua:transferred_tokens_total": "pools" in pair,
            "vllm:spec_decode_num_accepted_tokens_total": "drafts" in pair or is_trained,
        }
        if "heads" in pair and not is_trained:  # a random head is right only by chance
            del counted["vllm:spec_decode_num_accepted_tokens_total"]
        assert {metric: server.metric(metric) > 0 for metric in counted} == counted
        assert server.metric("ascua:encoded_images_total") == ("images" in pair and "pools" not in pair)
        assert (server.metric("vllm:prefix_cache_hits_total") > 0) == ("cache" in pair or "tiers" in pair)
