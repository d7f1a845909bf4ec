"""A checkpoint as the loader sees it, whatever is on disk: each tensor under its published name, read on demand."""

import hashlib
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import jax
import numpy as np
from flax import nnx

from ..kernels.weights import Format, Storage, Weights
from ..model.config import Config
from ..model.drafts.configs import DRAFT
from ..model.layers.parameters import Linear, Role, Table, layer_of
from ..model.module import modules_of

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
SAMPLED_TENSORS, SAMPLES_OF_A_KIND = 61, 8
NORMS = {  # of a matrix's inputs, by how the matrix's name ends
    r"lm_head": "model.norm",
    r"self_attn\.([qkv]_proj|q_a_proj|kv_a_proj_with_mqa)": "input_layernorm",
    r"self_attn\.q_b_proj": "self_attn.q_a_layernorm",
    r"mlp\.([\w.]+\.)?(gate|up)_proj": "post_attention_layernorm",
}


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]  # once dequantised
    storage: Storage
    origin: str  # the file, for errors
    # Takes a range along each axis, and gives a stack of one in NumPy arrays. Columns start where a scale's do.
    read: Callable[..., Weights]

    def read_all(self) -> Weights:
        return self.read(*map(range, self.shape))


Checkpoint = dict[str, Stored]


def covering(columns: range, per_element: int = 1) -> slice:
    """The elements that hold these columns, where each holds several."""
    return slice(columns.start // per_element, -(-columns.stop // per_element))


def stack_of_one(
    values: np.ndarray, scales: np.ndarray | None = None, format: Format = "plain", gains: np.ndarray | None = None
) -> Weights:
    weights = Weights(values, scales, format, gains)  # pyright: ignore[reportArgumentType]
    return jax.tree.map(lambda array: array[None, None], weights)


def holders(decoder: nnx.Module) -> list[Linear | Table]:
    return [module for module in modules_of(decoder) if isinstance(module, Linear | Table)]


def linears(decoder: nnx.Module) -> list[Linear]:
    return [holder for holder in holders(decoder) if isinstance(holder, Linear)]


def expected_tensors(decoder: nnx.Module) -> Iterator[tuple[str, tuple[int, ...], Role]]:
    for source in (holder.source for holder in holders(decoder)):
        for layer, expert in np.ndindex(len(source.stack.prefixes), source.experts.size):
            for name, (_, cuts) in zip(source.names(layer, expert), source.parts, strict=True):
                yield name, tuple(cut.size for cut in cuts), source.role


def input_gains(checkpoint: Checkpoint, name: str) -> np.ndarray | None:
    """The weights [K] of the norm before a matrix, if it has one. They tell how large its inputs are, with no data."""
    for matrix, norm in NORMS.items():
        if match := re.fullmatch(rf"(model\.layers\.\d+\.|){matrix}\.weight", name):
            if ".experts." in name and f"{match[1]}mlp.routed_expert_down_proj.weight" in checkpoint:
                return None  # latent experts read a projection
            return np.asarray(checkpoint[f"{match[1]}{norm}.weight"].read_all().values[0, 0], np.float32)
    return None


def fingerprint(checkpoint: Checkpoint) -> str:
    """Of every tensor's shape and format, and of the first row of some. It tells releases apart, but not damage."""
    names, digest = sorted(checkpoint), hashlib.sha256()
    digest.update(repr([(name, checkpoint[name].shape, checkpoint[name].storage) for name in names]).encode())
    for stored in (checkpoint[name] for name in names[:: -(-len(names) // SAMPLED_TENSORS)]):
        digest.update(stored.read(*[range(1)] * (len(stored.shape) - 1), range(stored.shape[-1])).values.tobytes())
    return digest.hexdigest()[:16]


def fingerprint_of_each_kind(checkpoint: Checkpoint) -> list[str]:
    """Most tensors are experts, so an even sample would miss a fine-tune of attention alone."""
    kinds: dict[str, list[str]] = {}
    for name in sorted(checkpoint, key=lambda name: (layer_of(name), name)):
        kinds.setdefault(re.sub(r"\d+", "", name), []).append(name)
    samples = (names[:: -math.ceil(len(names) / SAMPLES_OF_A_KIND)] for names in kinds.values())
    return [fingerprint({name: checkpoint[name] for name in names}) for names in samples]


def identity(checkpoint: Checkpoint, config: Config) -> dict[str, str]:
    """What two pools must share to share pages. It is the same in every precision, converted or not."""
    prefix = config.head.prefix if config.head else DRAFT
    hashed = _hash({name: stored for name, stored in checkpoint.items() if not name.startswith(prefix)}, EMBEDDING)
    fields = {
        name: str(value)
        for name, value in vars(config).items()
        if name not in ("family", "max_context", "unused_layers", "mtp", "head")
    }
    fields = {
        name: text if len(text) < 200 else hashlib.sha256(text.encode()).hexdigest()[:16]
        for name, text in fields.items()
    }
    return fields | {"the hash of the weights": hashed}


def drafter_identity(checkpoint: Checkpoint, config: Config) -> str:
    """The same of a draft head. Empty if there is none."""
    head = config.head
    own = {name: stored for name, stored in checkpoint.items() if head and name.startswith(head.prefix)}
    return f"{_hash(own)} {head.taps}" + " mixed" * head.taps_mix if head else ""


def tower_identity(tensors: Checkpoint) -> str:
    """The same of a vision tower. It takes in the matrices outside its layers, which are often trained alone."""
    outside = sorted(name for name in tensors if not re.search(r"\.(blocks|layers)\.", name))
    return _hash(tensors, *outside) if tensors else "none"


def _hash(checkpoint: Checkpoint, *more: str) -> str:
    """Of some of the tensors that are never quantised."""
    names = sorted(
        name for name, stored in checkpoint.items() if len(stored.shape) == 1 or name.endswith("mlp.gate.weight")
    )
    digest = hashlib.sha256()
    for stored in (checkpoint[name] for name in [*names[:: -(-len(names) // SAMPLED_TENSORS)], *more]):
        middle = [range(size // 2, size // 2 + 1) for size in stored.shape[:-1]]
        digest.update(np.asarray(stored.read(*middle, range(stored.shape[-1])).values).astype("bfloat16").tobytes())
    return digest.hexdigest()[:16]
