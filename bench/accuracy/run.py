"""Runs the unquantised model over the examples, and then each precision."""

import dataclasses
import gc
import itertools
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...checkpoints.folder import fetch_weights, find_model, read_config
from ...server.chat.prompts import Prompter
from ...server.engine.hosts import Hosts
from ...server.engine.options import PRECISIONS, Options
from ...server.engine.planner.meshes import allowed_meshes
from ...server.engine.process.startup import start_machine
from ...server.logs import progress_bar
from ..support.tables import print_table
from .data import Example, read_examples
from .scorer import Scorer
from .scores import KEPT, Baseline, is_right, margin_of_mean, wilson_interval

log = logging.getLogger(__name__)

USUAL = [  # of PRECISIONS
    ("auto", "auto", "auto"),
    ("auto", "auto", "fp8"),
    ("fp8", "fp8", "auto"),
    ("int4", "auto", "auto"),
    ("int4", "int4", "auto"),
]


@dataclass(frozen=True)
class Study:
    variants: dict[str, list[str]]  # for each of PRECISIONS; all combinations are tried, or USUAL if all are empty
    data: Path | None
    limit: int | None
    context: int
    max_tokens: int


def evaluate(model: str, options: Options, study: Study) -> dict[str, Any]:
    if not study.data:
        raise ValueError("--data must name a text or JSONL file")
    given = itertools.product(*(study.variants[name] or ["auto"] for name in PRECISIONS))
    values = given if any(study.variants.values()) else USUAL
    precisions = [dataclasses.replace(options, **dict(zip(PRECISIONS, each, strict=True))) for each in values]
    folder = find_model(model, options.revision, may_be_config=options.random_weights)
    prompter = Prompter(folder, may_lack_tokenizer=options.random_weights)
    examples = read_examples(study.data, prompter, study.context, study.limit)
    rows = list(Comparison(model, folder, prompter, examples, study.max_tokens).rows(precisions))
    tokens = sum(len(example.passage.scored) for example in examples)
    return {"model": model, "data": str(study.data), "examples": len(examples), "tokens": tokens, "rows": rows}


@dataclass
class Comparison:
    model: str
    folder: Path
    prompter: Prompter
    examples: list[Example]
    max_tokens: int = 0  # of a reply
    kept: int = KEPT

    def __post_init__(self) -> None:
        # The true passages come first, each at its example's index.
        self._passages = [each.passage for each in self.examples]
        self._starts = [0, *itertools.accumulate(len(passage.scored) for passage in self._passages)]
        self._passages += [passage for each in self.examples for passage, _ in each.wrong]
        self._open = [index for index, each in enumerate(self.examples) if each.answer is not None and not each.wrong]

    def rows(self, precisions: list[Options]) -> Iterator[dict[str, Any]]:
        """The baseline's, and then one for each precision. Their other options must be the same."""
        options = precisions[0]
        config = read_config(self.folder, options.layers)
        lengths = [len(given) + len(scored) for given, scored in self._passages]
        longest = max(lengths + [len(self._passages[index].given) + self.max_tokens for index in self._open])
        if longest > (allowed := options.max_context or config.max_context):
            raise ValueError(f"an example needs {longest} tokens, but the context holds {allowed}")
        machine = start_machine(config, options, Hosts(options))
        allowed_meshes(config, options, machine)
        if not options.random_weights:
            fetch_weights(self.model, self.folder)

        # A GPU's fast kernels do not take float32.
        unquantised = dict.fromkeys(PRECISIONS, "auto") | {"dtype": "float32" if machine.on_cpu else "bf16"}
        kernels = "auto" if options.kernels == "interpret" else options.kernels
        self.baseline, first = Baseline(self._starts[-1], min(self.kept, config.vocab)), None
        for each in [dataclasses.replace(options, kernels=kernels, **unquantised), *precisions]:
            case = {name: getattr(each, name) for name in PRECISIONS}
            case["dtype"] = "float32" if each.dtype == "float32" else "bf16"
            log.info("Trying %s", " ".join(f"{name}={value}" for name, value in case.items()))
            scorer = None
            gc.collect()  # the last one's weights must go before the next one's come
            scorer = Scorer(self.folder, config, dataclasses.replace(each, max_context=longest), machine)
            figures, logprobs = self._follow(scorer, is_baseline=first is None)
            rights = self._choose(logprobs) | self._answer(scorer)
            first = rights if first is None else first
            weight_bytes = scorer.chosen.footprint.weights * machine.devices
            yield case | {"weight_bytes": weight_bytes} | figures | _accuracy(rights, first)

    def _follow(self, scorer: Scorer, is_baseline: bool) -> tuple[dict[str, Any], np.ndarray]:
        """Also gives each passage's log-probability."""
        logprobs, total = np.zeros(len(self._passages)), sum(len(passage.scored) for passage in self._passages)
        divergences, agreements = np.zeros(self._starts[-1]), np.ones(self._starts[-1], bool)
        with progress_bar("Predicting") as advance:
            for index, place, predicted in scorer.predict(self._passages):
                logprobs[index] += predicted[self._passages[index].scored[place]]
                advance(1 / total)
                if index >= len(self.examples):
                    continue
                position = self._starts[index] + place
                if is_baseline:
                    self.baseline.record(position, predicted)
                else:
                    divergences[position], agreements[position] = self.baseline.compare(position, predicted)
        return {
            "kl_mean": float(divergences.mean()),
            "kl_margin": margin_of_mean(np.split(divergences, self._starts[1:-1])),
            "kl_p99": float(np.quantile(divergences, 0.99)),
            "top1_agreement": float(agreements.mean()),
            "perplexity": float(np.exp(-logprobs[: len(self.examples)].sum() / self._starts[-1])),
        }, logprobs

    def _choose(self, logprobs: np.ndarray) -> dict[int, bool]:
        """The model's choice is the one with the highest log-probability for each of its characters."""
        of_wrong, rights = iter(logprobs[len(self.examples) :]), {}
        for index, example in enumerate(self.examples):
            if rivals := [next(of_wrong) / max(1, len(text)) for _, text in example.wrong]:
                rights[index] = bool(logprobs[index] / max(1, len(example.answer or "")) > max(rivals))
        return rights

    def _answer(self, scorer: Scorer) -> dict[int, bool]:
        prompts, replies = [self._passages[index].given for index in self._open], [b""] * len(self._open)
        with progress_bar("Answering") as advance:
            for output in scorer.reply(prompts, self.max_tokens, tuple(self.prompter.end_tokens)):
                assert output.token is not None
                replies[output.id] += self.prompter.tokenizer.text_bytes(output.token)
                advance(bool(output.finish) / len(prompts))
        # A model without a chat template goes on to ask itself another question.
        texts = (reply.decode(errors="replace").partition("\nQuestion:")[0] for reply in replies)
        pairs = zip(self._open, texts, strict=True)
        return {index: is_right(text, self.examples[index].answer or "") for index, text in pairs}


def _accuracy(rights: dict[int, bool], of_baseline: dict[int, bool]) -> dict[str, Any]:
    if not rights:
        return {}
    return {
        "questions": len(rights),
        "accuracy": sum(rights.values()) / len(rights),
        "accuracy_interval": wilson_interval(sum(rights.values()), len(rights)),
        "lost": sum(of_baseline[index] > right for index, right in rights.items()),
        "gained": sum(of_baseline[index] < right for index, right in rights.items()),
    }


def print_report(report: dict[str, Any]) -> None:
    def cells(row: dict[str, Any]) -> Iterator[str]:
        yield from (row[name] for name in (*PRECISIONS, "dtype"))
        yield f"{row['weight_bytes'] / 1e9:.2f}"
        yield f"{row['kl_mean']:.4f}" + (f" +- {row['kl_margin']:.4f}" if row["kl_margin"] else "")
        yield from (f"{row['kl_p99']:.3f}", f"{row['top1_agreement']:.1%}", f"{row['perplexity']:.3f}")
        if "accuracy" in row:
            yield "{:.1%} ({:.1%} to {:.1%})".format(row["accuracy"], *row["accuracy_interval"])
            yield f"{row['lost']}, {row['gained']}"

    rows = report["rows"]
    headings = ["Weights", "Dense", "KV", "Dtype", "GB", "Mean KL", "p99 KL", "Same top token", "Perplexity"]
    title = (
        f"{report['tokens']:,} tokens of {report['examples']:,} examples. The first row is the baseline, auto is as "
        "stored, and intervals are 95%."
    )
    print_table(
        title, headings + ["Accuracy", "Lost, gained"] * ("accuracy" in rows[0]), [[*cells(row)] for row in rows]
    )
