"""Follows docs/strategies.md."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from support.live import COMMAND

PAGE = Path(__file__).parents[2] / "docs" / "strategies.md"
SMALL = {"ASCUA_CONTEXT": "4", "ASCUA_STEPS": "2", "ASCUA_REPEATS": "1", "ASCUA_MAX_STEP_TOKENS": "2"}


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
def test_the_pages_strategy_is_planned_and_swept(tiny_model, tmp_path):
    (source,), (planning, sweeping) = blocks("python"), blocks("sh")
    (tmp_path / "ring.py").write_text(source)
    for commands, variables in (planning, {}), (sweeping, SMALL | {"MODEL": str(tiny_model)}):
        script = f'ascua() {{ {shlex.join(COMMAND)} "$@"; }}\n{commands}'
        subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=os.environ | variables, check=True)

    def read(name):
        return json.loads((tmp_path / name).read_text())

    assert read("ring.json")["breakdown"]["collectives"] > 2 * read("all-gather.json")["breakdown"]["collectives"]
    first, ring = read("results/sweep.json")["rows"]
    assert (first["dispatch"], ring["dispatch"]) == ("all-gather", "ring.py") and ring["agrees"]
