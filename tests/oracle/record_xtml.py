"""Stores hashes of the pieces that Kimi K3's own encoder makes of seeded conversations.

PYTHONPATH=..:FOLDER python tests/oracle/record_xtml.py      # FOLDER has encoding_k3.py, here from mlx-vlm 0.8.6
"""

import json
from pathlib import Path

from encoding_k3 import build_chat_segments

from ascua.tests.support.xtml import digest, random_chat

hashes = []
for fields in map(random_chat, range(200)):
    segments = build_chat_segments(**fields.pop("chat_template_kwargs"), **fields)
    hashes.append(digest([(segment.text, segment.allow_special) for segment in segments]))
Path(__file__).with_name("xtml.json").write_text(json.dumps(hashes) + "\n")
