"""Making a placement, and refusing one that does not fit. test_dispatch.py runs them."""

import json
import re

import numpy as np
import pytest

from ascua.bench.place import imbalance, in_order, place
from ascua.checkpoints.folder import read_config
from ascua.model.config import Routing
from ascua.model.layers.experts import slots_of
from ascua.server.engine.expert_load import ExpertLoad
from ascua.server.engine.options import Options
from ascua.server.engine.planner.machine import suppose_machine
from ascua.server.engine.planner.meshes import allowed_meshes
from ascua.sharding.balance import balance
from ascua.sharding.layout import Layout
from ascua.sharding.mesh import Mesh
from support import tiny

HALVES = [[3, 0], [1, 2]]


def meshes_for(folder, family="granitemoe", **given):
    (folder / "config.json").write_text(json.dumps(tiny.CONFIGS[family]))
    options = Options(**given)
    return allowed_meshes(read_config(folder, options.layers), options, suppose_machine("h200", 4, 4, options))


@pytest.mark.parametrize(("devices", "redundant"), [(8, 0), (32, 32), (384, 384)])
def test_every_expert_is_held_and_no_device_has_one_twice(devices, redundant):
    load = np.random.default_rng(0).lognormal(0, 0.7, (1, 384))
    held = balance(load[0], devices, redundant)
    assert set(np.ravel(held)) == set(range(384)) and {len(set(own)) for own in held} == {(384 + redundant) // devices}
    assert imbalance(load, {0: held}) - 1 < (imbalance(load, in_order(load, devices)) - 1) / 10


def test_rows_take_turns_among_copies_and_padding_goes_nowhere():
    held, chosen = np.array([[0, 1, 2, 0, 0], [2, 1, 0, 2, 1]]), np.array([[2, 0], [2, 1], [1, 2], [-1, -1]])
    assert slots_of(chosen, held, 1, np.arange(4)).tolist() == [[0, 2], [3, 4], [1, 0], [-1, -1]]


def test_slots_counts_become_experts_and_devices():
    placement = Options(expert_placement={"layers": {1: [[2, 0], [0, 1]]}}).placement
    counter = ExpertLoad(Routing(3, 1, 32), 2, Layout(Mesh(dp=4, ep=2), placement=placement))
    for _ in range(2):
        counter.add(np.array([[0, 0, 0, 0], [1, 2, 4, 8]]))
    want = {"steps": 2, "load": [[0, 0, 0], [12, 16, 2]], "device_load": [[0, 0, 0, 0], [6, 6, 24, 24]]}
    assert counter.report(reset=True) == want and counter.report()["steps"] == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_made_from_answers_and_reports_and_fixes_ep(tmp_path, capsys, encoding):
    answer, report, out = (tmp_path / name for name in ("load.json", "sweep.json", "placement.json"))
    answer.write_text(json.dumps({"load": [[9, 9, 0, 0], [1, 1, 1, 1]]}), encoding)
    report.write_text(json.dumps({"rows": [{"load": [[0, 0, 1, 1]] * 2, "prefill_load": [[0] * 4, [0, 0, 9, 9]]}]}))
    place([str(answer), str(report)], 2, 0, out, None)
    assert "has 1.000 times the mean, against 1.818 in order" in capsys.readouterr().out
    out.write_text(out.read_text().replace("\n", "\r\n"), encoding)
    assert {mesh.ep for mesh in meshes_for(tmp_path, expert_placement=out)} == {2}
    assert meshes_for(tmp_path, expert_placement=out, layers=1)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("[]", "is no answer"),
        ('{"rows": []}', 'has no "load"'),
        ('{"load": [[0, 0]]}', "no expert has had a row"),
        ('{"load": [[1, -1]]}', "is no answer"),
        ('{"load": [[1, 1], [1]]}', "not of 2 layers of 2 experts"),
        ('{"load": [[1, 1, 1]]}', "try --redundant-experts 1"),
    ],
)
def test_a_bad_load_is_refused(tmp_path, text, reason):
    (path := tmp_path / "load.json").write_text(text)
    with pytest.raises(ValueError, match=reason):
        place([str(path)], 2, 0, tmp_path / "out.json", None)


@pytest.mark.parametrize(
    ("layers", "options", "reason"),
    [
        ({0: HALVES}, {}, "lacks layer 1"),
        (dict.fromkeys(range(3), HALVES), {}, "places layer 2"),
        (dict.fromkeys(range(2), ([0, 1, 2], [3, 4, 5])), {}, "6 experts in a layer, but the model has 4"),
        ({0: HALVES, 1: [[0, 0], [1, 3]]}, {}, "layer 1 has expert 2 on no device"),
        ({0: HALVES, 1: [[0], [1, 2, 3]]}, {}, "layer 1 differs"),
        ({0: [[0, "1"]]}, {}, "a list of experts for each device"),
        ({}, {}, 'must have "layers"'),
        ({0: HALVES, 1: HALVES}, {"mesh": "dp=4,ep=4"}, "made for experts on 2 devices"),
        (dict.fromkeys(range(2), [[0], [1], [2], [3]] * 2), {}, "made for experts on 8 devices .ep=8., not on 4"),
        ({0: HALVES, 1: HALVES}, {"redundant_experts": 2}, "has 0 redundant experts"),
        ({0: HALVES, 1: HALVES}, {"family": "llama"}, "the model has no experts"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_by_name(tmp_path, layers, options, reason):
    (path := tmp_path / "mine.json").write_text(json.dumps({"layers": layers}))
    with pytest.raises(ValueError, match=f"--expert-placement {re.escape(str(path))}: .*{reason}"):
        meshes_for(tmp_path, expert_placement=path, **options)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"expert_placement": "absent.json"}, "absent.json: No such file"),
        ({"redundant_experts": 1, "mesh": "dp=4,ep=4"}, "does not divide the model's 5 experts, with 1 redundant"),
        ({"redundant_experts": 2, "mesh": "dp=4,ep=1"}, "--redundant-experts 2: it needs experts on several devices"),
        ({"redundant_experts": 16, "mesh": "dp=4,ep=4"}, "more than a copy of all 4 on every device"),
        ({"dispatch": "all-to-all", "mesh": "dp=4,ep=1"}, "all-to-all needs experts on several devices.*ep=2"),
        ({"dispatch": "all-to-all", "family": "llama"}, "the model has no experts"),
        ({"dispatch": "absent.py"}, "--dispatch must be one of auto, all-gather, all-to-all, or a .py file"),
    ],
)
def test_options_that_would_do_nothing_are_refused(tmp_path, options, reason):
    with pytest.raises(ValueError, match=reason):
        meshes_for(tmp_path, **options)
