"""Runs the engine on a model's first few layers, with random weights, beside the same on the reference kernels.

It starts as a server does: on every GPU, with JAX's share of their memory taken at once and the pool filling it.
"""

import contextlib
import gc
import json
import logging
import logging.handlers
import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...model.config import Head
from ...model.drafts.configs import TAPS, parse_head
from ...model.families import parse_config
from ...server.engine.messages import Logprob
from ...server.engine.options import Options
from ..plan.known import KIMI_EAGLE
from .workers import Json, Limits, Run

GENERATED = 16  # tokens after each prompt
# Rounding flips a few tokens' experts and chosen keys, and FP8 pages amplify it; tests/bench/test_check.py measures how
# much. An unrelated result's log-probability is off by only 1.1 on average, but it shares none of the likeliest tokens.
MEDIAN_TOLERANCE, WORST_TOLERANCE = {"bf16": 0.05, "fp8": 0.15}, 1.5
TOP, LEAST_SHARED = 20, 3
DRAFTED_PROMPTS, LEAST_SAME_DRAFTS = 32, 0.5  # unrelated drafts are never the same
BUCKET_RATIO = 32  # so that only three are compiled: the smallest, one for many streams, and the largest
REFERENCE_TOKENS, REFERENCE_SLOTS = 64, 8  # of each rank
FALLBACK_LOGGERS = "ascua.kernels.choose", "ascua.server.engine.process.graphs"

Scores = Sequence[Logprob | None]


class Setup(NamedTuple):
    options: Options
    limits: dict[str, int]  # where they are not a server's


@dataclass(frozen=True)
class EngineCase:
    name: str
    config: Json
    options: Options
    tp: int  # at most; dp takes the other devices
    prompts: tuple[int, ...]  # their lengths; together they fill the largest bucket
    batches: tuple[int, ...]  # to time
    speculate: str | None = None  # "mtp" or "eagle3"

    operation = "engine"
    limits = Limits(preparing=480, running=300, is_alone=True)

    @property
    def head(self) -> Head | None:
        model = parse_config(self.config, self.options.layers)
        if self.speculate != "eagle3":
            return model.mtp if self.speculate else None
        layers, kind = len(model.layers), {name: KIMI_EAGLE[name] for name in ("architectures", "num_hidden_layers")}
        return parse_head(self.config | kind | {"draft_vocab_size": model.vocab, TAPS: [0, layers // 2, layers]}, model)

    def tested(self, devices: int) -> Setup:
        tp = math.gcd(devices, self.tp)
        return Setup(replace(self.options, mesh={"dp": devices // tp, "tp": tp}), {"bucket_ratio": BUCKET_RATIO})

    def reference(self, devices: int) -> Setup:
        """With one bucket, so that it compiles one step, and with heads unsplit, so that their sums are checked too."""
        options = replace(
            self.options,
            kernels="reference",
            mesh={"dp": devices},
            max_step_tokens=devices * REFERENCE_TOKENS,
            max_running=devices * REFERENCE_SLOTS,
            kv_tokens=devices * REFERENCE_SLOTS * (self.options.max_context or 0),
        )
        return Setup(options, {"smallest_bucket": REFERENCE_TOKENS})

    def prepare(self) -> Run:
        from .engine_trial import TrialLoader  # only these cases need Flax and the checkpoint libraries

        with self.config_file() as path, _fallbacks() as fallbacks:
            loader = TrialLoader(path, self.options, self.head)
            trial = loader.load(path, *self.tested(loader.devices))  # first, while memory is in one piece

        def run() -> Iterator[Json]:
            nonlocal trial
            yield trial.describe() | {"fallbacks": fallbacks}
            got = trial.score(self.prompts, GENERATED, TOP)
            yield {"largest_step_tokens": trial.largest_bucket}
            timed = {str(batch): trial.time(batch, min(self.prompts), GENERATED) for batch in self.batches}
            yield {"decode_step_ms": {batch: each.step_ms for batch, each in timed.items()}}
            if drafts := trial.first_drafts(DRAFTED_PROMPTS, min(self.prompts)):
                yield {"drafts_per_step": {batch: each.drafts_per_step for batch, each in timed.items()}}
            del trial
            gc.collect()  # of its weights and pool
            with self.config_file() as path:
                trial = loader.load(path, *self.reference(loader.devices))
            yield self.compare(got, trial.score(self.prompts, GENERATED, TOP))
            if drafts:
                yield compare_drafts(drafts, trial.first_drafts(DRAFTED_PROMPTS, min(self.prompts)))
            if fallbacks:
                yield {"status": "failed", "reason": "; ".join(fallbacks)}

        return run

    @contextlib.contextmanager
    def config_file(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "config.json")).write_text(json.dumps(self.config))
            yield path

    def compare(self, got: Scores, want: Scores) -> Json:
        pairs = [(one, other) for one, other in zip(got, want, strict=False) if one and other]
        places = [(n, place) for n, length in enumerate(self.prompts) for place in range(1, length + GENERATED)]
        differences = np.array([abs(one.logprob - other.logprob) for one, other in pairs])
        if len(pairs) < len(places) or not np.isfinite(differences).all():
            return {"status": "failed", "reason": "some log-probabilities are missing or not finite"}
        shared = np.array([len(dict(one.top).keys() & dict(other.top)) for one, other in pairs])
        is_decoded = np.array([place > self.prompts[n] for n, place in places])
        error = float(max(np.median(differences[~is_decoded]), np.median(differences[is_decoded])))
        findings = {"status": "passed", "error": error}
        findings |= {"largest_difference": float(differences.max()), "fewest_shared": int(shared.min())}
        if error > MEDIAN_TOLERANCE[self.options.kv_dtype]:
            return findings | {"status": "failed", "reason": "most log-probabilities differ from the reference's"}
        if len(wrong := np.flatnonzero((differences > WORST_TOLERANCE) | (shared < LEAST_SHARED))):
            prompt, place = places[wrong[0]]
            reason = f"{len(wrong)} of {len(places)} positions are wrong, first token {place} of prompt {prompt}"
            return findings | {"status": "failed", "reason": reason}
        return findings


def compare_drafts(got: Sequence[int], want: Sequence[int]) -> Json:
    """A wrong draft changes no reply. A head whose logits are not finite gives one token for every prompt."""
    findings = {"same_drafts": float(np.mean(np.equal(got, want)))}
    if findings["same_drafts"] < LEAST_SAME_DRAFTS or len(set(got)) == 1:
        return findings | {"status": "failed", "reason": "the head's drafts differ from the reference's, or never vary"}
    return findings


@contextlib.contextmanager
def _fallbacks() -> Iterator[list[str]]:
    """Once start-up has ended, the kernels and graphs that it gave up: a server carries on without them."""
    handler, logger, messages = logging.handlers.BufferingHandler(capacity=1000), logging.getLogger("ascua"), []
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
    messages += [record.getMessage() for record in handler.buffer if record.name in FALLBACK_LOGGERS]
