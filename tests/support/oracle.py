"""What transformers computed, as tests/oracle/record.py stored it."""

import json
from pathlib import Path

import numpy as np


def recorded(name):
    return json.loads((Path(__file__).parents[1] / "oracle" / f"{name}.json").read_text())


def assert_matches(engine, runs):
    """Runs them as one batch. Prompts are scored by prefill, and continuations by cached decode."""
    settings = {"temperature": 0, "ignore_eos": True, "logprobs": 1, "prompt_logprobs": True}
    completions = engine.generate([run["prompt"] for run in runs], max_tokens=len(runs[0]["continuation"]), **settings)
    for run, completion in zip(runs, completions, strict=True):
        logprobs = completion.prompt_logprobs + completion.logprobs
        assert completion.token_ids == run["continuation"]
        np.testing.assert_allclose([item.logprob for item in logprobs], run["logprobs"], rtol=0, atol=0.002)
        np.testing.assert_allclose([item.top[0][1] for item in logprobs], run["best"], rtol=0, atol=0.002)


def assert_cached_runs_match(engine, runs):
    """After `assert_matches`, which has left the prompts in the cache."""
    run = max(runs, key=lambda run: len(run["prompt"]))
    settings = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "max_tokens": len(run["continuation"])}
    (again,) = engine.generate(run["prompt"], **settings)
    assert again.cached_tokens == (len(run["prompt"]) - 1) // 64 * 64 > 0
    want = run["logprobs"][len(run["prompt"]) - 1 :]
    np.testing.assert_allclose([item.logprob for item in again.logprobs], want, rtol=0, atol=0.002)


def stats(engine):
    return engine._core.scheduler.stats()
