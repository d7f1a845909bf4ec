"""Which pages the tiers keep and give back, on a device made of NumPy."""

import random
from collections import OrderedDict, defaultdict, deque

import pytest

from ascua.server.engine.kv_cache.connector import KVConnector
from ascua.server.engine.kv_cache.prefix import joined_digests, split_digests
from ascua.server.engine.messages import Request
from ascua.server.engine.process import core as loop
from ascua.server.engine.tiers.carrier import Carrier
from ascua.server.engine.tiers.connector import Tiers
from ascua.server.engine.tiers.index import Index
from ascua.server.engine.tiers.tier import REST_SECONDS
from support.fake_device import VOCAB, FakeMatchers, assert_idle, audit, drain, expected, make_core


class SlowCarrier(Carrier):
    """Its stores hold each page's tokens as the device had them. Each does an order now and then, or fails it."""

    def __init__(self, core, rng, promptness=1.0, failing=0.0):
        self.stores, self.staged, self.stuck, self.failing = defaultdict(dict), {}, set(), failing
        self._rng, self._promptness, self._orders, self._copied = rng, promptness, defaultdict(deque), {}
        core._device.on_save = self._copied.__setitem__

    def work(self):
        for tier, orders in self._orders.items():
            while orders and tier not in self.stuck and self._rng.random() < self._promptness:
                if orders[0]() == "later":
                    break
                orders.popleft()

    def write(self, key, digests, wanted, done):
        def put(tier):
            if key not in self._copied:
                return "later"
            if self._rng.random() < self.failing:
                return done(tier, wanted[tier], "full")
            self.stores[tier] |= {digest: self._copied[key][digests.index(digest)] for digest in wanted[tier]}
            done(tier, [], "")

        for tier in wanted:
            self._orders[tier].append(lambda tier=tier: put(tier))

    def read(self, tier, key, first, digests, done):
        def get():
            count = [digest in self.stores[tier] for digest in [*digests, None]].index(False)
            is_damaged = count and self._rng.random() < self.failing
            if count := self._rng.randrange(count) if is_damaged else count:
                self.staged[key, first] = [token for digest in digests[:count] for token in self.stores[tier][digest]]
            done(count, "damaged" if is_damaged else "")

        self._orders[tier].append(get)

    def read_snapshot(self, tier, key, names, done):
        def find():
            pages = next((pages for pages, name in names.items() if name in self.stores[tier]), max(names))
            is_there = names[pages] in self.stores[tier]
            is_damaged = is_there and self._rng.random() < self.failing
            if is_there and not is_damaged:
                self.staged[key, pages] = self.stores[tier][names[pages]]
            done(pages, is_there and not is_damaged, "damaged" if is_damaged else "")

        self._orders[tier].append(find)

    def drop(self, key, first):
        del self.staged[key, first]

    def delete(self, tier, digests):
        self._orders[tier].append(lambda: [self.stores[tier].pop(digest, None) for digest in digests])

    def is_stuck(self, tier):
        return tier in self.stuck


class Tiered:
    """Capacities are in pages."""

    def __init__(self, capacities, seed=0, promptness=1.0, failing=0.0, behind=None, **sizes):
        self.now, self.outputs = 0.0, []
        self.core = make_core(lambda: self.now, **{"block_pages": 2, "has_tiers": True} | sizes)
        self.scheduler, self.carrier = (
            self.core.scheduler,
            SlowCarrier(self.core, random.Random(seed), promptness, failing),
        )
        self.indexes = {name: pages and Index(pages) for name, pages in capacities.items()}
        self.scheduler.connect(behind or KVConnector())
        self.scheduler.connect(Tiers(self.scheduler, self.indexes, 1, self.carrier, 1))
        self.core._device.snapshot_of = lambda move: self.carrier.staged.pop((move.key, move.first))
        self.stats, self.core._announce = self.scheduler.totals.tiers, self._take_blocks

    def step(self):
        self.carrier.work()
        self.outputs += (each for output in self.core.step(0) for each in output.one_by_one())

    def settle(self):
        rested = 0
        while rested < 3:
            self.step()
            rested = 0 if self.core.is_busy or self.scheduler.connector.is_saving else rested + 1

    def cached(self, prompt, tokens=1, **fields):
        self.outputs.clear()
        self.scheduler.submit(request := Request(id=0, prompt=prompt, max_tokens=tokens, **fields))
        self.settle()
        assert [output.token for output in self.outputs] == expected(request)
        return self.outputs[0].cached_tokens

    def _take_blocks(self, plan):
        """What was saved must be the very tokens of the request that loads it."""
        limits = self.scheduler.limits
        for move in (move for move in plan.imports if not move.is_snapshot):
            tokens = move.upload[move.rank, 3 + limits.block_pages :][: move.count * limits.page_size]
            assert self.carrier.staged.pop((move.key, move.first)) == tokens.tolist()


def prompt_of(seed, pages):
    return random.Random(seed).choices(range(VOCAB), k=4 * pages + 1)


@pytest.mark.parametrize("seed", [*range(7), *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(7, 42))])
def test_random_traffic_over_slow_and_failing_tiers(seed, monkeypatch):
    monkeypatch.setattr(loop, "MASK_SECONDS", -1)
    monkeypatch.setattr(loop, "POLL_SECONDS", 0)
    rng, tiers = random.Random(seed), {"host": 40, "disk": 90, "store": None}
    capacities = {name: pages for bit, (name, pages) in enumerate(tiers.items()) if (1 + seed % 7) >> bit & 1}
    sizes = {"ranks": 1 + seed % 2, "pages": 30, "drafts": [0, 3][seed // 2 % 2], "cp": 1 + seed % 3 // 2}
    sizes["snapshots"] = 8 * (seed % 5 in (1, 3))
    own = Tiered(capacities, seed, rng.choice([0.5, 0.9]), 0.05, step_tokens=rng.choice([3, 16]), **sizes)
    FakeMatchers(own.core, 0.5)
    requests, aborted = [], set()
    for id in range(60):
        earlier = rng.choice(requests[-14:]) if requests and rng.random() < 0.7 else None
        start = (earlier.prompt + expected(earlier))[: rng.randrange(20, 70)] if earlier else []
        settings = {"scope": earlier.scope if earlier else bytes([id]), "grammar": rng.choice(["", "", "yes"])}
        settings |= {"is_queued": rng.random() < 0.3, "score_prompt": rng.random() < 0.1}
        prompt = (start + rng.choices(range(VOCAB), k=rng.choice([1, 4, 17, 49])))[:70]
        requests.append(Request(id=id, prompt=prompt, max_tokens=rng.randint(1, 40), **settings))
        own.scheduler.submit(requests[-1])
        for _ in range(rng.randrange(14)):
            own.step()
            audit(own.core)
        if rng.random() < 0.2:
            aborted.add(victim := rng.choice(list(own.scheduler.sequences) or [id]))
            own.scheduler.end(victim)
        if id in (20, 40):
            own.scheduler.reset_cache(with_disk=id == 40 and "store" not in capacities)
    own.settle()
    for _ in range(100):
        own.step()

    for request in requests:
        tokens, want = [output.token for output in own.outputs if output.id == request.id], expected(request)
        assert tokens == (want[: len(tokens)] if request.id in aborted else want)
    assert own.scheduler.totals.preemptions and sum(each.loaded_tokens for each in own.stats.values())
    assert not own.carrier.staged
    assert any(each.loaded_snapshots for each in own.stats.values()) == bool(sizes["snapshots"])
    for name, index in own.indexes.items():
        assert not index or (index.used == len(own.carrier.stores[name]) <= index.capacity)
    assert_idle(own.core)


@pytest.mark.parametrize("cp", [1, 4])
def test_host_memory_adds_to_the_pool(cp):
    """Against a plain LRU cache of both their sizes. Copies of the pool in host memory would waste half of it."""
    core = make_core(pages=400, block_pages=2, has_tiers=True, step_tokens=64, cp=cp)
    core.scheduler.connect(Tiers(core.scheduler, {"host": Index(400)}, 1))
    rng, plain, hits = random.Random(0), OrderedDict(), 0
    for id in range(250):
        session = rng.randrange(30)
        core.scheduler.submit(Request(id=id, prompt=(prompt := prompt_of(session, 20 + session % 11)), max_tokens=1))
        drain(core)
        digests = split_digests(joined_digests(b"", prompt, 4))
        hits += 4 * [digest in plain for digest in [*digests, None]].index(False)
        for digest in reversed(digests):
            plain[digest] = plain.pop(digest, None)
        while len(plain) > 800:
            plain.popitem(last=False)
    assert core.scheduler.totals.cached_tokens >= 0.98 * hits


def test_nothing_is_lost_when_a_waiting_request_takes_the_whole_pool_at_once():
    own = Tiered({"host": 200}, promptness=0.3, step_tokens=160)
    own.scheduler.submit(*(Request(id=id, prompt=prompt_of(id, 38), max_tokens=1) for id in range(3)))
    own.settle()
    assert [own.cached(prompt_of(id, 38)) for id in range(3)] == [4 * 38] * 3


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_a_prefix_is_evicted_from_its_end(tier):
    own = Tiered({tier: 60})
    for seed in range(2):
        own.cached(prompt_of(seed, 38))
    own.cached(prompt_of(2, 38)[: 1 + 4 * 38 * (tier == "host")])
    digests = split_digests(joined_digests(b"", prompt_of(0, 38), 4))
    held = [digest in own.indexes[tier] for digest in digests]
    assert 10 < held.index(False) < 30 and own.cached(prompt_of(0, 38)) == 4 * held.index(False)


def test_a_reply_is_saved_to_its_last_page_and_serves_another_replica_of_its_scope():
    first, second, prompt = Tiered({"store": None}), Tiered({"store": None}, ranks=2), prompt_of(0, 2)
    second.carrier.stores = first.carrier.stores
    first.cached(prompt, 14, scope=b"a")
    turn = [*prompt, *(output.token for output in first.outputs), 0]
    assert [second.cached(turn, scope=scope) for scope in (b"b", b"a")] == [0, 20]


def test_a_preempted_request_resumes_from_host_memory():
    own = Tiered({"host": 100})
    own.scheduler.submit(Request(id=1, prompt=prompt_of(1, 30), max_tokens=30, is_queued=True))
    while not own.outputs:
        own.step()
    own.scheduler.submit(Request(id=2, prompt=prompt_of(2, 37), max_tokens=1))
    own.settle()
    assert (own.scheduler.totals.preemptions, own.scheduler.totals.cached_tokens) == (1, 0)
    assert own.stats["host"].loaded_tokens >= 4 * 28


def test_a_prefill_pool_is_asked_only_for_what_the_tiers_lack():
    asked, behind = [], KVConnector()
    behind.look_up = lambda sequence, first: asked.append(first)
    own = Tiered({"store": None}, behind=behind)
    for prompt in prompt_of(0, 9), prompt_of(1, 39), prompt_of(0, 20):
        own.cached(prompt)
    assert asked == [0, 0, 9]


def test_a_stuck_store_holds_up_no_stream_and_is_left_alone_for_a_while():
    own = Tiered({"store": None})
    own.cached(prompt_of(0, 9))
    own.cached(prompt_of(1, 39))
    own.scheduler.submit(Request(id=1, prompt=[1], max_tokens=30), Request(id=2, prompt=prompt_of(0, 9), max_tokens=1))
    assert [output.id for _ in range(21) for output in own.core.step(0)] == [1] * 20
    own.carrier.stuck.add("store")
    assert {output.id for output in drain(own.core)} == {1, 2}
    assert own.stats["store"].faults["timeout"] == 1
    own.carrier.stuck.clear()
    assert own.cached(prompt_of(1, 39)) < 4 * 39 and not own.carrier.staged
    own.now += REST_SECONDS
    assert own.cached(prompt_of(0, 9)) == 4 * 9


def test_a_folder_that_was_emptied_is_filled_again():
    own = Tiered({"disk": 1000})
    for is_emptied in True, False:
        own.cached(prompt_of(0, 30))
        own.cached(prompt_of(1, 39))
        if is_emptied:
            own.carrier.stores.clear()
    assert own.cached(prompt_of(0, 30)) == 4 * 30


def test_a_disk_that_is_full_early_makes_room_for_newer_pages():
    own = Tiered({"disk": 1000})
    own.cached(prompt_of(0, 30))
    own.carrier.failing = 1
    own.cached(prompt_of(1, 4))
    assert own.stats["disk"].faults["full"] and len(own.carrier.stores["disk"]) == own.stats["disk"].used_bytes < 30


def test_an_index_counts_bytes_and_evicts_spare_keys_first():
    index = Index(10)
    assert [index.add(key, size) for key, size in {b"a": 3, b"b": 3, b"c": 3, b"d": 11}.items()] == [[], [], [], [b"d"]]
    index.touch([b"a"])
    index.spare([b"c"])
    assert (index.add(b"e", 6), index.used) == ([b"c", b"b"], 9)


@pytest.mark.parametrize("snapshots", [0, 8])
def test_a_reset_empties_host_memory_and_on_request_the_disk_but_never_a_shared_store(snapshots):
    own, prompt = Tiered({"host": 40, "disk": 90}, snapshots=snapshots), prompt_of(0, 6)
    assert own.cached(prompt) == 0 and own.scheduler.reset_cache(with_disk=False) == ["disk"]
    assert own.cached(prompt) == own.stats["disk"].loaded_tokens == 24
    assert own.scheduler.reset_cache(with_disk=True) == []
    own.settle()
    assert not any(own.carrier.stores.values()) and own.cached(prompt) == 0
    shared = Tiered({"store": None}, snapshots=snapshots)
    with pytest.raises(ValueError, match="--kv-store"):
        shared.scheduler.reset_cache(with_disk=True)
