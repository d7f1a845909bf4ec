"""How much imbalance a placement removes from other text than it was made from, on trained Granite.

    python -m ascua.bench.placement [--tokens N] [--others N] [--devices N]

The load on an expert does not depend on the mesh, so one device counts it. The texts come with Python.
"""

import argparse
import math
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from ..checkpoints.folder import find_model
from ..server.chat.tokenizer import load_tokenizer
from ..server.engine.hosts import Hosts
from ..server.engine.messages import Request
from ..server.engine.options import DEFAULT_MODEL, Options
from ..server.engine.process.core import EngineCore
from ..server.engine.process.startup import start_core
from .place import imbalance, in_order, place_layers
from .support.tables import print_table

WINDOW = 512  # tokens of a prompt
MODULES = "argparse", "difflib", "tarfile", "statistics", "smtplib", "calendar", "zipapp"
TOPICS = "execmodel", "formatstrings", "debugger", "function", "comparisons", "import", "assignment"


def texts() -> dict[str, list[str]]:
    library = Path(sysconfig.get_path("stdlib"))
    sources = [(library / f"{name}.py").read_text(encoding="utf-8") for name in MODULES]
    code = [source[source.index("\ndef ") :] for source in sources]  # without the prose that they begin with
    return {"code": code, "prose": [" ".join(topics[name].split()) for name in TOPICS]}


def count(core: EngineCore, tokens: list[int]) -> np.ndarray:
    """[layers, experts]."""
    assert core.expert_load
    for id, first in enumerate(range(0, len(tokens), WINDOW)):
        core.scheduler.submit(Request(id=id, prompt=tokens[first : first + WINDOW], max_tokens=1))
    while core.is_busy:
        core.step()
    return np.array(core.expert_load.report(reset=True)["load"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=1536, help="the most of each text")
    parser.add_argument("--others", type=int, default=4, choices=range(1, len(MODULES)), help="texts to try it on")
    parser.add_argument("--devices", type=int, default=8)
    arguments = parser.parse_args()

    options = Options(weights="int4", speculate="off", no_prefix_cache=True, max_context=2 * WINDOW)
    folder, devices, rows = find_model(DEFAULT_MODEL), arguments.devices, []
    core, tokenizer = start_core(DEFAULT_MODEL, folder, options, Hosts(options))[0], load_tokenizer(folder)
    core.scheduler.queue_seconds = math.inf
    loads = {
        kind: [count(core, tokenizer.encode(text)[: arguments.tokens]) for text in own[: 1 + arguments.others]]
        for kind, own in texts().items()
    }
    for made_from, tried_on in ("code", "code"), ("prose", "prose"), ("prose", "code"):
        first, others = loads[made_from][0], np.sum(loads[tried_on][1:], axis=0)
        before = imbalance(others, in_order(others, devices))
        for redundant in 0, devices:
            after = imbalance(others, place_layers(first, devices, redundant))
            removed = (before - after) / (before - 1)
            rows.append((made_from, tried_on, redundant, f"{before:.3f}", f"{after:.3f}", f"{removed:.0%}"))
    headings = ["Made from", "Tried on", "Redundant", "In order", "Placed", "Excess removed"]
    print_table(f"The busiest of {devices} devices, over the mean", headings, rows)


if __name__ == "__main__":
    main()
