import random
import sys

import pytest

from ascua.bench import hit_rates
from ascua.bench.load.trace import count_reusable, read_trace
from ascua.bench.support.virtual_server import Arrival, VirtualServer
from ascua.server.engine.plan import Limits
from support.traces import arrival, conversation, turn, write_trace


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Six conversations that grow to 40 pages."""
    rng = random.Random(0)

    def grow(pages):
        return turn(0, 64 * pages + 9, [*range(pages)], rng.randrange(1, 50), think_time=rng.expovariate(0.1))

    conversations = [conversation(*map(grow, range(22, 41, 2))) for _ in range(6)]
    return write_trace(tmp_path_factory.mktemp("agents"), conversations)


def replay(path, pages, cp=1, host_pages=0, **more):
    limits = Limits(8, 64, pages, 16, 4096, 1024, cp=cp, block_pages=4, has_tiers=bool(host_pages))
    server = VirtualServer(
        limits, lambda groups: (8 + sum(n * size for n, size, _ in groups)) / 4096, host_pages, **more
    )
    server.replay(read_trace(path), 2)
    return server


def test_the_plain_model_evicts_the_ends_of_the_oldest_prompts(tmp_path):
    one, other = read_trace(write_trace(tmp_path, [arrival(0, 1536, [1, 2, 3]), arrival(0, 1024, [4, 5])]))
    arrivals = [Arrival(one, 0), Arrival(other, 0), Arrival(one, 0), Arrival(one, 1)]
    assert [hit_rates.count_lru_hits(arrivals, pages, 512) // 512 for pages in (2, 3, 4, 5, 99)] == [0, 1, 2, 3, 3]


def test_a_large_pool_serves_all_that_can_be_and_copies_share_nothing(path):
    server, trace = replay(path, 600), read_trace(path)
    totals, best = server.scheduler.totals, 2 * sum(count_reusable(trace))
    assert totals.cached_tokens == best == hit_rates.count_lru_hits(server.arrivals, 600, 64)
    assert totals.generated_tokens == 2 * sum(each.output_tokens for each in trace)


def test_strides_change_neither_the_clock_nor_the_hits(path):
    quick, plain = replay(path, 256), replay(path, 256, stride=0)
    assert quick.scheduler.totals.draft_tokens > plain.scheduler.totals.draft_tokens == 0
    assert (quick.now, quick.arrivals[-1].salt) == (plain.now, plain.arrivals[-1].salt)
    assert quick.scheduler.totals.cached_tokens == pytest.approx(plain.scheduler.totals.cached_tokens, rel=0.005)


@pytest.mark.parametrize(("pages", "cp", "host_pages"), [(256, 1, 0), (256, 2, 0), (160, 1, 128)])
def test_a_small_pool_keeps_up_with_plain_lru(path, pages, cp, host_pages):
    server = replay(path, pages, cp, host_pages)
    totals, held_twice = server.scheduler.totals, 40 * bool(host_pages)  # what is saved ahead of eviction
    sizes = pages + host_pages - held_twice, 600
    lru, best = (hit_rates.count_lru_hits(server.arrivals, size, 64) for size in sizes)
    assert lru - hit_rates.MOST_SHORTFALL * totals.prompt_tokens <= totals.cached_tokens < 0.9 * best


@pytest.mark.slow
def test_the_command_has_kimis_sizes(path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(path), "--copies", "1", "--only", "cp-host"])
    hit_rates.main()
    mesh, host_gb, held, *rates, _ = capsys.readouterr().out.splitlines()[-1].split()
    assert (mesh, host_gb, rates) == ("tp=8,cp=8", "1000", ["86.7%"] * 3)
    assert 10e6 < int(held.replace(",", "")) - 1e12 / (61 * 576) < 13e6
