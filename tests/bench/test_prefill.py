"""The arithmetic that the schedules of prefill attention issue."""

import itertools

import jax
import numpy as np
import pytest

from ascua.bench import prefill
from ascua.bench.check.cases import real_cases
from ascua.kernels.mosaic import SMS
from ascua.kernels.prefill_attention.hopper import prefill_attention
from ascua.kernels.samples import random_batch


def test_the_count_of_a_small_step():
    """Two tiles see 3 and 5 pages, which are expanded as 6. A decode row sees 2, and fills a tile of 64 heads."""
    counted = prefill.count(8, [(1, 100), (256, 320)])
    assert counted.attending == 64 * (8 * 128 * 64 * 320 + 2 * 64 * 1088)
    assert counted.projecting == 64 * (6 * 64 + 128) * 512 * 256
    assert counted.pairs == 64 * (100 + sum(range(65, 321))) * 320


@pytest.mark.parametrize(("ranks", "longest"), [(1, 8192), (8, 1024)], ids=["tp=8", "dp=8"])
def test_no_chunk_of_over_768_tokens_issues_over_1_3_times_the_least(ranks, longest):
    """One token more than whole tiles is the worst."""
    for new, prefix in itertools.product([*range(769, longest, 128), longest], [0, 1, 1000, 122_880]):
        counted = prefill.count(ranks, [(new, prefix + new)])
        assert counted.least <= counted.issued <= 1.3 * counted.least, (new, prefix)


def test_decode_rows_beside_a_chunk_add_only_their_own_arithmetic():
    streams, chunk = [(1, 8192)] * 64, [(8128, 8128)]
    together, *apart = (prefill.count(1, each).issued for each in (streams + chunk, streams, chunk))
    assert together == sum(apart)


def test_a_whole_8k_prompt_is_within_1_3_times_even_of_its_pairs_alone():
    counted = prefill.count(1, [(8192, 8192)])
    assert counted.issued <= 1.3 * counted.pairs


def test_the_docs_hold_the_counts_as_they_are(capsys, pytestconfig):
    prefill.main()
    assert capsys.readouterr().out in (pytestconfig.rootpath / "docs/hopper.md").read_text()


@pytest.mark.parametrize("case", [case for case in real_cases() if "expanded" in case.name], ids=lambda case: case.name)
def test_the_chunk_of_a_gpus_case_is_taken_with_every_tuning(case):
    """Otherwise `ascua check` would blame the kernels for rows that they were never given."""
    problem = case.problem
    batch, _ = random_batch(np.random.default_rng(0), [(problem.new, problem.context)], padding=0)

    @jax.jit
    def left(batch):
        tunings = {}, *problem.tunings(None, SMS).values()
        return [prefill_attention(batch, problem.heads, **tuning).rest.context_lengths for tuning in tunings]

    assert np.ravel(left(batch)).tolist() == [0, 0, 0]
