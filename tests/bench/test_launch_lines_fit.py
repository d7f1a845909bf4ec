"""The manual's launch lines, and the publishers', fit by the planner."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from ascua.bench.plan.known import KNOWN, known_config
from ascua.bench.plan.run import Question, plan
from ascua.cli import parse_arguments
from ascua.model.families import parse_config
from ascua.server.flags.engine import options_of
from support.launch_lines import LINES, words_of

PAGE = (Path(__file__).parents[2] / "docs" / "moving.md").read_text()
COMMON = re.search(r"^ascua serve MODEL (.*) FLAGS$", PAGE, re.MULTILINE)[1].split()
ROWS = [line.split(" | ") for line in PAGE.splitlines() if line.startswith(("| `moonshotai/", "| `zai-org/"))]
IN_CI = {("moonshotai/Kimi-K2.6", "h200"), ("zai-org/GLM-5.3", "h100")}


def cases():
    for models, *cells in ROWS:
        for model in re.findall("`(.*?)`", models):
            for gpus, cell in zip([("h200", "b200"), ("h100", "a100")], cells, strict=True):
                for gpu in gpus:
                    marks = () if (model, gpu) in IN_CI else pytest.mark.exhaustive
                    yield pytest.param(model, gpu, cell, marks=marks, id=f"{model.rpartition('/')[2]}-{gpu}")


def test_every_known_model_has_a_line():
    listed = [known_config(model) for models, *_ in ROWS for model in re.findall("`(.*?)`", models)]
    assert [name for name, config in KNOWN.items() if config not in listed] == []


@pytest.mark.parametrize(("model", "gpu", "cell"), [*cases()])
def test_the_manuals_line_serves_the_whole_context(model, gpu, cell):
    count, flags = re.match(r"(\d+): `(.*)`", cell).groups()
    options = options_of(parse_arguments(["serve", model, *COMMON, *flags.split()]))
    answer = plan(model, options, Question(gpu, int(count)))
    assert answer["fits"], answer["why_not"]
    assert answer["max_context"] == parse_config(known_config(model)).max_context


SAME_SHAPE = {"k2": "Kimi-K2-Instruct-0905", "k2.5": "Kimi-K2.5", "linear": "Kimi-Linear-48B-A3B-Instruct"}
SAME_SHAPE |= {"4.5": "GLM-4.7", "4.7": "GLM-4.7", "air": "GLM-4.5-Air", "5.1": "GLM-5-FP8"}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [name for name in LINES if not name.endswith(("router", "ktransformers", "-1"))])
def test_a_published_line_fits_on_h200s(name):
    arguments = parse_arguments(words_of(name))
    options = options_of(arguments)
    if arguments.model.endswith("FP8"):
        options = replace(options, weights="fp8", dense_weights="fp8")
    answer = plan(SAME_SHAPE[name.partition("-")[0]], options, Question("h200"))
    assert answer["fits"], answer["why_not"]
