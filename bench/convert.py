"""The peak memory and the speed of `ascua convert` from block FP8 to INT4, at GLM-5.2's widths.

    python -m ascua.bench.convert [--layers N] [--experts N]

It needs room in the temporary folder for both checkpoints. Linux only.
"""

import argparse
import itertools
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from ..checkpoints.random import random_checkpoint
from ..model.families import parse_config
from ..model.layers.parameters import layer_of
from .plan.known import GLM_5_2

NARROWED = GLM_5_2 | {"vocab_size": 1024, "first_k_dense_replace": 0, "num_experts_per_tok": 1, "index_topk_freq": 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--experts", type=int, default=32)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        source, destination = Path(scratch), Path(scratch, "int4")
        write_source(source, NARROWED | {"num_hidden_layers": arguments.layers, "n_routed_experts": arguments.experts})
        sizes, started = [path.stat().st_size for path in source.glob("*.safetensors")], time.monotonic()
        peak = peak_bytes([sys.executable, "-P", "-m", "ascua", "convert", source, destination, "--weights", "int4"])
        seconds = time.monotonic() - started
    print(f"Source: {sum(sizes) / 1e9:.2f} GB, {max(sizes) / 1e9:.2f} GB a layer")
    print(f"Peak memory: {peak / 1e9:.2f} GB. Time: {seconds:.0f} s")


def write_source(folder: Path, config: dict) -> None:
    checkpoint, weight_map = random_checkpoint(parse_config(config), "fp8", {"experts": "fp8", "dense": "fp8"}), {}
    for layer, names in itertools.groupby(sorted(checkpoint, key=layer_of), layer_of):
        tensors = {}
        for name in names:
            values = tensors[name] = np.asarray(checkpoint[name].read_all().values)[0, 0]
            if checkpoint[name].storage == "fp8":
                tensors[name] = values.view(ml_dtypes.float8_e4m3fn)
                tensors[f"{name}_scale_inv"] = np.ones([math.ceil(size / 128) for size in values.shape], np.float32)
        save_file(tensors, folder / f"{layer + 1}.safetensors")
        weight_map |= dict.fromkeys(tensors, f"{layer + 1}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config))


def peak_bytes(command: list[str | os.PathLike]) -> int:
    """Read while it runs: the figure that a child reports at its exit starts from its parent's."""
    peak = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2]
            peak = 1024 * int(status.split()[0]) if status else peak
            time.sleep(0.05)
    if process.returncode:
        sys.exit("The conversion failed.")
    return peak


if __name__ == "__main__":
    main()
