"""A head's logits for three drafts, against transformers'. A wrong draft changes no reply, so nothing else shows it."""

import pytest

from ascua.checkpoints.convert import convert
from support import heads, hybrids
from support.drafting import Stepped, assert_drafts_match, on_a_mesh
from support.oracle import recorded

IN_CI = ("glm-5.2", "eagle3.1-mla")


def cases(in_ci):
    return [
        pytest.param(name, marks=pytest.mark.slow if name in in_ci else pytest.mark.exhaustive) for name in heads.CASES
    ]


@pytest.mark.parametrize("name", cases(IN_CI))
def test_cold_after_a_hit_that_continues_differently_and_after_a_transfer(tmp_path, name):
    folder, speculate = heads.write_case(tmp_path, name)
    runs, engine = recorded("heads")["cases"][name], Stepped(folder, speculate=speculate, role="decode")
    # The second leaves the first just after a page, whose last row of the head's is then not its own.
    # Recurrent layers have no snapshot of the page before that.
    for run, cached in zip(runs, [0, 0 if name in hybrids.NAMES else 64, 128], strict=True):
        before = engine.totals.cached_tokens
        assert_drafts_match(engine.first_drafts(run["prompt"], scope=b"shared"), run)
        assert engine.totals.cached_tokens - before == cached
    prefill = Stepped(folder, speculate=speculate, role="prefill")
    for count, run in enumerate(runs[:2], 1):
        assert_drafts_match(engine.first_drafts(run["prompt"], prefill=prefill), run)
        assert engine.totals.transferred_tokens == 128 * count


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["glm-5.2", "eagle3-mla"])
def test_on_the_portable_kernels_from_a_converted_checkpoint(tmp_path, name):
    folder, speculate = heads.write_case(tmp_path, name)
    convert(folder, tmp_path / "converted", {}, lambda share: None)
    engine = Stepped(tmp_path / "converted", speculate=speculate, kernels="portable")
    run = recorded("heads")["cases"][name][0]
    assert_drafts_match(engine.first_drafts(run["prompt"]), run)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["glm-5.2", "eagle3.1-mla", "eagle3-llama"])
def test_on_a_mesh(tmp_path, name):
    run = recorded("heads")["cases"][name][0]
    assert_drafts_match(on_a_mesh(*heads.write_case(tmp_path, name), "first_drafts", run["prompt"]), run)
