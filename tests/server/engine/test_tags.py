import itertools
import json
import subprocess
import sys

import pytest

from support import releases
from support.faults import FAULTS, run_all
from support.live import with_support

SIZES = {"kv_tokens": 1024, "max_running": 4, "max_step_tokens": 16}


@pytest.fixture(scope="module", params=["one device", pytest.param("a mesh", marks=pytest.mark.slow)])
def checked(request, tiny_model, tmp_path_factory):
    if request.param == "one device":
        return run_all(tiny_model, **SIZES)
    model = releases.write_release(tmp_path_factory.mktemp("latent"), "kimi-k2.5", num_hidden_layers=2)
    options = {name: 2 * size for name, size in SIZES.items()} | {"mesh": "dp=2,tp=2,ep=4,cp=2", "cpu_devices": 4}
    command = [sys.executable, "-P", "-m", "support.faults", model, json.dumps(options)]
    return json.loads(subprocess.check_output(command, env=with_support()))


@pytest.fixture(scope="module")
def unchecked(tiny_model):
    return run_all(tiny_model, checks=False, **SIZES)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_ends_its_request_and_no_other(checked, fault):
    (want, *others_want), clean = checked["none"]
    ((*got, finish), *others), stats = checked[fault]
    assert finish == "corrupt" and len(got) < len(want) and got == pytest.approx(want[: len(got)], abs=1e-4)
    assert others == [pytest.approx(each, abs=1e-4) for each in others_want]
    assert (clean["tag_mismatches"], stats["tag_mismatches"], stats["used_pages"]) == (0, 1, 0)
    assert clean["cached_tokens"] == 2 * 128 and stats["cached_tokens"] <= 128  # the victim's entries are gone


@pytest.mark.parametrize("fault", FAULTS)
def test_without_the_check_it_corrupts_the_output(unchecked, fault):
    want, got = ([*itertools.chain(*unchecked[name][0])] for name in ("none", fault))
    assert len(got) == len(want) and got != pytest.approx(want, abs=0.01)
