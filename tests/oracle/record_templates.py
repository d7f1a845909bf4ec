"""Stores hashes of the text that transformers renders from the publishers' templates, which are not ours to ship.

PYTHONPATH=tests python tests/oracle/record_templates.py TEMPLATE...      # needs transformers, but no torch
"""

import hashlib
import itertools
import json
import sys
from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template

from support.conversations import DECLARED, LENGTHS, SWITCHES, TOOLS, UNFINISHED, messages

hashes = {}
for path in sorted(map(Path, sys.argv[1:]), key=lambda path: path.name):
    form = path.stem.partition("-")[0]
    for length, (switch, (_, variables)) in itertools.product(LENGTHS, SWITCHES.items()):
        given = {"add_generation_prompt": length != UNFINISHED, "continue_final_message": length == UNFINISHED}
        given |= {"tools_ts_str": DECLARED} | variables
        if path.stem.startswith("GLM-5.3") and switch in ("off", "low"):  # it has this level, and cannot stop thinking
            given["reasoning_effort"] = "low"
        (text,), _ = render_jinja_template([messages(form)[:length]], TOOLS, chat_template=path.read_text(), **given)
        hashes[f"{path.stem} {length} {switch}"] = hashlib.sha256(text.encode()).hexdigest()[:12]
Path(__file__).with_name("templates.json").write_text(json.dumps(hashes) + "\n")
