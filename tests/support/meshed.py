"""Log-probabilities on several meshes, in a process of its own: JAX fixes its devices when it starts."""

import contextlib
import dataclasses
import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np

from ascua.bench.sweep import trials
from ascua.checkpoints.folder import read_config
from ascua.server.engine.hosts import Hosts
from ascua.server.engine.options import Options
from ascua.server.engine.process import graphs
from ascua.server.engine.process.startup import start_machine
from ascua.sharding.mesh import parse_axes
from ascua.tests.support.live import with_support
from ascua.tests.support.network import ADDRESSES, SECRET, started, two_hosts

# The first is longer than a sparse model's selection. With dp=8, some ranks have nothing to do.
PROMPTS, GENERATED = (100, 9, 33), 16
SAMPLED = {
    "logit_bias": dict.fromkeys([1, 2], 30.0),
    "presence_penalty": 0.5,
}  # few tokens, so that drafts are often right


def assert_same(got, want):
    assert want.std() > 0.5
    np.testing.assert_allclose(got, want, rtol=0, atol=0.002)


def logprobs_of(cases, devices=1, hosts=1):
    """Each case is a folder, and its options. With `graphs` among them, warm-up must find those right."""
    cases, env = [(str(folder), options) for folder, options in cases], with_support() | SECRET
    with contextlib.ExitStack() as stack:
        processes = []
        for index, there in enumerate(stack.enter_context(two_hosts()) if hosts > 1 else [[]]):
            common = {"cpu_devices": devices // hosts}
            if hosts > 1:
                common |= {"coordinator": f"{ADDRESSES[0]}:7000", "hosts": hosts, "host_index": index}
            command = [*there, sys.executable, "-P", "-m", __name__, json.dumps([common, cases])]
            processes.append(stack.enter_context(started(command, stdout=subprocess.PIPE, env=env)))
        outputs = [process.communicate(timeout=1200)[0] for process in processes]
        assert [process.returncode for process in processes] == [0] * hosts
    return [np.array(each) for each in json.loads(outputs[0].splitlines()[-1])]


def _main(common, cases):
    base, results = Options(dtype="float32", max_context=128, **common), []
    hosts = Hosts(base)
    machine = start_machine(read_config(Path(cases[0][0])), base, hosts)
    for folder, changes in cases:
        # Steps of one row and of four: a rank's tp devices share out its rows only when they divide evenly.
        ranks = parse_axes(changes.get("mesh", "dp=1")).get("dp", 1)
        trials.wants_graphs = mock.Mock(return_value=changes.pop("graphs", False))
        graphs.log.warning = mock.Mock(side_effect=AssertionError("the graphs were turned off"))
        options = dataclasses.replace(base, max_running=ranks, max_step_tokens=4 * ranks, **changes)
        trial = trials.MeshRun(Path(folder), read_config(Path(folder), options.layers), options, machine, hosts)
        trial.step_seconds = np.ones(5) if "mesh" in changes else None  # a mesh drafts, and one device does not
        results.append(trial.logprobs(PROMPTS, GENERATED, **SAMPLED))
    hosts.disband()
    print(json.dumps(results))


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
