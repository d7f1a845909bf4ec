"""A few turns of conversations that share prefixes, on an engine that may cache, draft, be sharded or be split."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

from ascua.server.engine.messages import Request
from ascua.tests.support.drafting import Stepped
from ascua.tests.support.live import with_support
from ascua.tests.support.tiny import random_prompt

SIZES = {"max_running": 2, "max_step_tokens": 16, "max_context": 512}
# Few tokens, so that drafts are often right and often wrong.
SAMPLED = {"logit_bias": dict.fromkeys([1, 2], 30.0), "temperature": 1, "seed": 1, "logprobs": 0}
PLAIN = {"speculate": "off", "draft_tokens": None, "no_prefix_cache": True}


def converse(engine, prefill=None):
    """The log-probabilities of: A; B, which parts from it; A's next turn; and two at once that part where B did."""
    core, logprobs, cached = engine.core, {}, {}
    settings = SAMPLED | ({"prefill": f"127.0.0.1:{prefill.port}"} if prefill else {})

    def run(*prompts, tokens=6):
        replies = {len(logprobs) + index: [] for index in range(len(prompts))}
        for id, prompt in zip(replies, prompts, strict=True):
            logprobs[id] = []
            core.scheduler.submit(Request(id=id, prompt=prompt, max_tokens=tokens, session=b"one rank", **settings))
        while core.is_busy:
            if prefill:
                prefill.core.step(0)
            for output in core.step():
                assert output.finish in (None, "length")
                replies[output.id].append(output.token)
                logprobs[output.id].append(output.logprob.logprob)
                cached.setdefault(output.id, output.cached_tokens)
        return [*replies.values()]

    first = random_prompt(235, 0)
    (reply,) = run(first, tokens=40)
    run(first[:140] + random_prompt(70, 1))
    run(first + reply + random_prompt(9, 2))
    run(first[:140] + random_prompt(3, 3), first[:130] + random_prompt(70, 4))
    core.settle()
    totals = engine.totals
    return {
        "logprobs": [value for each in logprobs.values() for value in each],
        "cached": [cached[id] for id in logprobs],
        "accepted": sum(totals.accepted_runs[1:]),
        "rejected": sum(totals.accepted_runs[:-1]),
        "transferred": totals.transferred_tokens,
    }


def on_one_device(folder, **options):
    return converse(Stepped(folder, **SIZES | options))


def on_devices(devices, folder, options, prefill=None):
    """In a process of its own, as JAX fixes its devices when it starts."""
    command = [sys.executable, "-P", "-m", __name__, json.dumps([devices, str(folder), options, prefill])]
    return json.loads(subprocess.check_output(command, env=with_support(), timeout=1200).splitlines()[-1])


def assert_same(got, want):
    assert np.std(want["logprobs"]) > 0.3
    np.testing.assert_allclose(got["logprobs"], want["logprobs"], rtol=0, atol=0.002)


def _main(devices, folder, options, prefill):
    common = SIZES | {"cpu_devices": devices}
    engine = Stepped(Path(folder), **common | options | ({"role": "decode"} if prefill else {}))
    print(json.dumps(converse(engine, prefill and Stepped(Path(folder), **common | prefill, role="prefill"))))


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
