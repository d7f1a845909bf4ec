"""Engines with a draft head, stepped by hand."""

import itertools
import json
import math
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np

from ascua.server.engine.hosts import Hosts
from ascua.server.engine.messages import Request
from ascua.server.engine.options import Options
from ascua.server.engine.plan import DRAFTS, TOKEN
from ascua.server.engine.process import startup
from ascua.server.engine.runner.programs import Programs
from ascua.tests.support.live import with_support
from ascua.tests.support.network import SECRET

SMALL = {"dtype": "float32", "kv_tokens": 2048, "max_running": 1, "max_step_tokens": 4, "draft_tokens": 3}
_ids = itertools.count()


def assert_drafts_match(found, run):
    """`first_drafts` and an oracle's run."""
    np.testing.assert_equal(found[0], [run["token"], *run["drafts"]])
    np.testing.assert_allclose(np.array(found[1])[:, ::4], run["logits"], atol=0.002)


class Stepped:
    def __init__(self, folder, **options):
        options = Options(**SMALL | options)
        with mock.patch.object(Programs, "shows_drafts", True), mock.patch.dict("os.environ", SECRET):
            self.core, self.port = startup.start_core(str(folder), folder, options, Hosts(options))
        self.totals, self.results, commit = self.core.scheduler.totals, [], self.core.scheduler.commit
        self.core.scheduler.commit = lambda result: self.results.append(result) or commit(result)

    def generate(self, prompts, tokens, prefill=None, **settings):
        """Each one's tokens. The same `scope` lets them share pages with earlier ones."""
        settings = {"temperature": 0, "scope": str(next(_ids)).encode()} | settings
        settings |= {"prefill": f"127.0.0.1:{prefill.port}"} if prefill else {}
        replies, self.results[:] = {next(_ids): [] for _ in prompts}, []
        for id, prompt in zip(replies, prompts, strict=True):
            self.core.scheduler.submit(Request(id=id, prompt=prompt, max_tokens=tokens, **settings))
        while self.core.is_busy:
            if prefill:
                prefill.core.step()
            for output in self.core.step():
                assert output.finish in (None, "length")
                replies[output.id] += [*output.before, output.token]
        return [*replies.values()]

    def tokens_per_step(self, prompts, tokens, **settings):
        """Of the steps that verified drafts, as vLLM counts it; and the replies."""
        before = np.array(self.totals.accepted_runs)
        replies = self.generate(prompts, tokens, **settings)
        runs = self.totals.accepted_runs - before
        return 1 + runs @ np.arange(len(runs)) / runs.sum() if runs.sum() else math.nan, replies

    def first_drafts(self, prompt, **settings):
        """The first token with its drafts, and their logits over the head's own vocabulary."""
        self.generate([prompt], 5, **settings)
        first = next(result for result in self.results if result.sampled is not None)
        tokens, logits = first.sampled[0, 0], first.draft_logits[0, :, 0]
        return tokens[[TOKEN, *range(DRAFTS, len(tokens))]].tolist(), logits[:, np.isfinite(logits[0])].tolist()


def on_a_mesh(folder, speculate, method, *arguments, mesh="dp=2,tp=2,ep=2"):
    """In a process of its own, as JAX fixes its devices when it starts."""
    command = [sys.executable, "-P", "-m", __name__, json.dumps([str(folder), str(speculate), method, arguments, mesh])]
    return tuple(json.loads(subprocess.check_output(command, env=with_support()).splitlines()[-1]))


if __name__ == "__main__":
    folder, speculate, method, arguments, axes = json.loads(sys.argv[1])
    mesh = {"cpu_devices": 4, "mesh": axes, "max_running": 2, "max_step_tokens": 8}
    print(json.dumps(getattr(Stepped(Path(folder), speculate=speculate, **mesh), method)(*arguments)))
