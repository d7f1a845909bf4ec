"""How long a stream waits between tokens beside images, and beside prompts that the scheduler rates at equal cost.

python -m ascua.bench.images [smolvlm] [huge]

`smolvlm` is four tiles on the real model. `huge` is one image of 65,536 patches, on a K3 with random weights whose
tower is narrow enough for a CPU. Only the tower's work is timed: an image's tokens are then prefilled like any others.
"""

import itertools
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ..checkpoints.folder import find_model
from ..server.engine.hosts import Hosts
from ..server.engine.messages import Image, Request
from ..server.engine.options import Options
from ..server.engine.process.core import EngineCore
from ..server.engine.process.startup import start_core
from .plan.known import KIMI, MOON_VIT
from .support.tables import print_table

NARROW = {"num_hidden_layers": 8, "first_k_dense_replace": 8, "hidden_size": 1024, "intermediate_size": 4096}
NARROW |= {"vocab_size": 1024, "num_attention_heads": 2, "q_lora_rank": 256, "kv_lora_rank": 128}
NARROW |= {"linear_attn_config": {"kda_layers": [], "full_attn_layers": list(range(1, 9))}}
TOWER = MOON_VIT | {"vt_num_hidden_layers": 1, "vt_num_attention_heads": 1, "vt_hidden_size": 64}
K3 = {"model_type": "kimi_k3", "media_placeholder_token_id": 1, "text_config": KIMI | NARROW}
K3 |= {"vision_config": TOWER | {"vt_intermediate_size": 256}}
PROMPT, SEEDS = 1024, itertools.count(1)  # short prompts, as attention would make a long one dearer


def gaps_beside(core: EngineCore, requests: list[Request], is_done: Callable[[], bool]) -> list[object]:
    core.scheduler.submit(Request(id=0, prompt=[2], max_tokens=4096))
    while not core.step():
        pass
    times = [time.perf_counter()]
    core.scheduler.submit(*requests)
    while not is_done():
        times += [time.perf_counter() for output in core.step() if output.id == 0]
    times += [time.perf_counter() for output in core.step() if output.id == 0]  # the step that was running
    core.finish()
    gaps = 1000 * np.diff(times)
    return [len(gaps), f"{times[-1] - times[0]:.1f}", f"{np.median(gaps):.0f}", f"{gaps.max():.0f}"]


def compare(model: str, count: int, side: int, *, is_random: bool) -> list[list[object]]:
    options = Options(random_weights=is_random, kv_tokens=20_480, max_running=4, speculate="off")
    core, _ = start_core(model, find_model(model, may_be_config=is_random), options, Hosts(options))
    scheduler, rng, limits = core.scheduler, np.random.default_rng(0), core.scheduler.limits.images
    assert limits
    patches = (side // limits.patch) ** 2
    tokens = patches // limits.merge**2
    cost = count * -(-patches // limits.block) * sum(limits.cost(sweep, patches) for sweep, _ in limits.sweeps)

    def request(length: int, images: tuple[Image, ...] = ()) -> Request:
        return Request(id=next(SEEDS), prompt=rng.integers(2, 1000, length).tolist(), images=images, max_tokens=1)

    images = (Image(bytes([n]), n * tokens, tokens, side, side, rng.bytes(3 * side**2)) for n in range(count))
    seeing = gaps_beside(
        core, [request(count * tokens + 1, tuple(images))], lambda: scheduler.totals.encoded_images == count
    )
    prompts = [request(min(PROMPT, int(cost) - start)) for start in range(0, int(cost), PROMPT)]
    reading = gaps_beside(core, prompts, lambda: len(scheduler.sequences) == 1)
    return [[f"{count} x {patches:,} patches", *seeing], [f"{int(cost):,} tokens of text", *reading]]


def main() -> None:
    cases, rows = sys.argv[1:] or ["smolvlm", "huge"], []
    if "smolvlm" in cases:
        rows += compare("HuggingFaceTB/SmolVLM-256M-Instruct", 4, 512, is_random=False)
    if "huge" in cases:
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "config.json")).write_text(json.dumps(K3))
            rows += compare(str(path), 1, 256 * 14, is_random=True)
    print_table("A stream, beside", ["Work", "Steps", "Seconds", "Median gap ms", "Longest gap ms"], rows)


if __name__ == "__main__":
    main()
