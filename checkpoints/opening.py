"""Opens whatever a folder holds, and checks it against the config before any weight is read."""

import logging
import re
from collections import Counter
from pathlib import Path

from ..model.config import Config
from ..model.decoder import Decoder
from .folder import MANIFEST, read_quantisation
from .orbax import open_converted
from .published import open_published
from .stored import EMBEDDING, HEAD, Checkpoint, expected_tensors, layer_of

log = logging.getLogger(__name__)

NOT_NEEDED = {
    "vision": re.compile(r"(vision_tower|mm_projector)\..*"),
    "stored rotary frequencies": re.compile(r".*\.rotary_emb\.inv_freq"),
    "scales for activations or the cache": re.compile(r".*\.(input_scale|input_global_scale|[kv]_scale)"),
}


def open_checkpoint(folder: Path, config: Config) -> Checkpoint:
    """Exactly the tensors that the decoder needs."""
    if (folder / MANIFEST).exists():
        found = open_converted(folder)
    else:
        read_quantisation(folder)
        found = open_published(folder)
    if config.tied_head and EMBEDDING in found:
        found.setdefault(HEAD, found[EMBEDDING])

    needed: Checkpoint = {}
    for name, shape, _ in expected_tensors(Decoder(config)):
        if name not in found:
            raise ValueError(f"{folder}: tensor {name} is missing")
        stored = needed[name] = found[name]
        if stored.shape != shape:
            sizes = f"{list(stored.shape)}, where config.json implies {list(shape)}"
            raise ValueError(f"{stored.origin}: tensor {name} is {sizes}")

    reasons: Counter[str] = Counter()
    for name in sorted(found.keys() - needed.keys()):
        reason = next((reason for reason, pattern in NOT_NEEDED.items() if pattern.fullmatch(name)), None)
        if not (reason := "layers that are not run" if layer_of(name) in config.unused_layers else reason):
            raise ValueError(f"{found[name].origin}: tensor {name} has no place in the model")
        reasons[reason] += 1
    if reasons:
        log.info("Tensors not loaded: %s", "; ".join(f"{count} of {reason}" for reason, count in reasons.items()))
    return needed
