"""What a device's memory holds, and so how large the pool and the steps may be. `serve` and `plan` both ask here."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from ....checkpoints.describe import stages_of
from ....checkpoints.stored import holders
from ....kernels.pages import PAGE_SIZE
from ....kernels.prefill_attention import WINDOW_BYTES
from ....model.cache import CacheSpec
from ....model.config import Blocks, GroupedQuery, Streams
from ....model.decoder import Decoder
from ....model.drafts import ngram
from ....model.drafts.mtp import Mtp
from ....model.layers.experts import MLP, Experts
from ....model.layers.parameters import Linear, Source, Table
from ....model.step import attention_heads, expanded_heads
from ....model.vision.config import Matrix
from ....model.vision.tower import Tower, key_tile
from ..options import Options
from ..plan import PAGES_COLUMN, SCORED_ROWS, TIER_BLOCKS, TIER_SNAPSHOTS, ImageLimits, Limits
from .machine import Machine

GIB = 2**30
GPU_SCRATCH_BYTES = GIB // 2  # for the parts that kernels split their work into, and the pages' tags and token ids
BLOCK_BYTES = 32 * 2**20  # on each device
STATES_SHARE = 1 / 3  # of what is left for the pool, unless --max-running needs more
CPU_POOL_BYTES = GIB  # of a host; a CPU shares its memory with everything else on the machine


@dataclass(frozen=True)
class Footprint:
    """In bytes, on each device; in a pipeline, of the stage that has the least room."""

    limits: Limits
    weights: int
    working: int
    page: int  # on average, if some of its parts are dealt
    fault: str | None  # why it does not fit
    states: int = 0  # recurrent ones, with their snapshots and the slots' scratch

    @property
    def pool(self) -> int:
        return self.limits.pages * self.page

    @property
    def kv_tokens(self) -> int:
        """Distinct ones, in the whole replica."""
        return self.limits.ranks * self.limits.pages * self.limits.page_size


def measure(decoder: Decoder, options: Options, machine: Machine, images: ImageLimits | None = None) -> Footprint:
    return Memory(decoder).measure(options, machine, images)


class Memory:
    """Of one decoder, for a search that measures it with many options."""

    def __init__(self, decoder: Decoder) -> None:
        self._moved = decoder.cache
        self._stages = [(stage, stage.cache, sum(map(own_size, holders(stage)))) for stage in stages_of(decoder)]

    def measure(self, options: Options, machine: Machine, images: ImageLimits | None = None) -> Footprint:
        """The options count the whole replica, and each dp rank gets an equal part. All stages have the same limits."""
        stages = [_measure_stage(*stage, self._moved, options, machine, images) for stage in self._stages]
        fullest = min(stages, key=lambda each: (not each.fault, each.limits.pages, -each.weights))
        least = {name: min(getattr(each.limits, name) for each in stages) for name in ("slots", "snapshots")}
        return dataclasses.replace(fullest, limits=dataclasses.replace(fullest.limits, **least))


def _measure_stage(
    decoder: Decoder,
    cache: CacheSpec,
    weights: int,
    moved: CacheSpec,
    options: Options,
    machine: Machine,
    images: ImageLimits | None,
) -> Footprint:
    """What is `moved` to other pools and tiers has the layers of every stage."""
    config, ranks, cp, on_cpu = decoder.config, decoder.layout.mesh.dp, decoder.layout.mesh.cp, machine.on_cpu
    head_drafts, block = options.head_drafts(config.head), config.head and config.head.block
    # Kernels skip padding, so a CPU, where compiling is slow beside the rest of start-up, has few buckets.
    limits = Limits(
        vocab=config.vocab,
        page_size=PAGE_SIZE,
        pages=0,
        slots=math.ceil((options.max_running or (64 if on_cpu else 256)) / ranks),
        max_context=options.max_context or config.max_context,
        step_tokens=math.ceil(step_tokens(options, machine) / ranks),
        smallest_bucket=1 if on_cpu else 8,
        bucket_ratio=4 if on_cpu else 2,
        more_buckets=(32, 48) if on_cpu else (),
        ranks=ranks,
        stages=decoder.layout.mesh.pp,
        cp=cp,
        role=options.role,
        has_tiers=bool(options.tiers),
        drafts=options.drafts,
        head_drafts=head_drafts,
        head_rows=head_drafts and head_drafts + (block.lag if block else -1),
        lookahead=int(bool(config.head) and not block),
        images=images,
    )
    page, whole_page = size_of(cache.share(cp)) // cp, size_of(moved.shapes(1))
    tier_page = size_of(moved.whole.shapes(1)) if limits.has_tiers else 0  # with every device's heads
    if options.role != "both" or limits.has_tiers:
        most = limits.pages_for(min(limits.step_tokens, limits.max_context))
        limits = dataclasses.replace(limits, block_pages=max(1, min(BLOCK_BYTES // (tier_page or whole_page), most)))
    working = working_bytes(decoder, limits, on_cpu)
    working += image_bytes(decoder.tower, images) if decoder.tower and images else 0
    if options.role != "both":
        working += 4 * limits.blocks_per_step * limits.block_pages * whole_page  # of two steps, and perhaps widened
    working += 4 * TIER_BLOCKS * limits.block_pages * tier_page  # staged, being loaded, and of two kinds of save
    if moved.state and moved.whole.state:
        working += 4 * size_of(moved.state.block()) * (options.role != "both")
        working += (1 + 3 * TIER_SNAPSHOTS) * size_of(moved.whole.state.block()) * limits.has_tiers
    limits, states = _with_states(cache, limits, options, machine, machine.budget - weights - working)
    pages = room = (machine.budget - weights - working - states) // page // cp * cp
    if options.kv_tokens:
        pages = limits.pages_for(math.ceil(options.kv_tokens / ranks))
    elif on_cpu and not options.memory_fraction:
        most = CPU_POOL_BYTES // machine.per_host // page, limits.slots * limits.pages_for(limits.max_context)
        pages = min(pages, *most)
    pages, fault = max(pages + -pages % cp, cp), None
    if pages > room:
        fault = (
            f"the model needs {(weights + working + states) / GIB:.2f} GiB and "
            f"{ranks * pages * PAGE_SIZE} KV tokens need {pages * page / GIB:.2f}, "
            f"but {machine.budget / GIB:.2f} GiB is allowed on each device; "
            "see --weights, --kv-dtype, --kv-tokens and --memory-fraction"
            + f", and --max-running, as states take {states / GIB:.2f}"
            * bool(limits.states)
        )
    elif (options.max_context or 0) > pages * PAGE_SIZE:
        fault = (
            f"--max-context is {options.max_context}, but the KV cache holds {pages * PAGE_SIZE} tokens"
            f"{' on each dp rank' * (ranks > 1)}; see --kv-tokens, --kv-dtype and --memory-fraction"
        )
    pages = max(min(pages, room), 0)
    limits = dataclasses.replace(limits, pages=pages, max_context=min(limits.max_context, pages * PAGE_SIZE))
    return Footprint(limits, weights, working, page, fault, states)


def _with_states(cache: CacheSpec, limits: Limits, options: Options, machine: Machine, room: int) -> tuple[Limits, int]:
    """Also gives the bytes that they take. Each slot needs two snapshots."""
    scratch = size_of(cache.share(0, slots=1, tentative=1 + limits.drafts))
    if not cache.state:
        return limits, limits.slots * scratch
    state, share = size_of(cache.state.block()), int(STATES_SHARE * room)
    share = min(share, CPU_POOL_BYTES // machine.per_host) if machine.on_cpu and not options.memory_fraction else share
    each = 0 if options.no_prefix_cache and options.role == "both" else 2
    slots = limits.slots if options.max_running else max(1, min(limits.slots, share // ((1 + each) * state + scratch)))
    spare = min((share - slots * (state + scratch)) // state, each * (2 * slots + 8))
    limits = dataclasses.replace(limits, slots=slots, snapshots=max(each * slots, spare, 1))
    return limits, limits.states * state + slots * scratch


def step_tokens(options: Options, machine: Machine) -> int:
    return options.max_step_tokens or (256 if machine.on_cpu else 8192)


def working_bytes(decoder: Decoder, limits: Limits, on_cpu: bool) -> int:
    """An upper estimate of a step's activations, the slots' tables, and the logits of the two steps in flight."""
    config, size = decoder.config, 4 if on_cpu else jnp.dtype(decoder.dtype).itemsize  # a CPU's kernels widen rows

    def mlp_row(mlp: MLP) -> int:
        """The bytes for each token of one rank."""
        copies = config.routing.per_token if config.routing and mlp.down.source.role == "experts" else 1
        chosen = copies * (2 * mlp.down.outputs + 4 * mlp.down.shape[3]) * size
        return mlp.split.ranks * (chosen + config.hidden * (4 + size))

    drafter = decoder.drafter.layer if isinstance(decoder.drafter, Mtp) else decoder.drafter
    halves = [layers.mlp for layers in (*decoder.stacks, drafter) if layers]
    mlps = [own for each in halves for own in ((each.routed, each.shared) if isinstance(each, Experts) else (each,))]
    mlp = max(mlp_row(each) for each in mlps if each)
    shape, heads = config.attention, attention_heads(config, decoder.layout).queries
    attention = 4 * heads * (shape.dim if isinstance(shape, GroupedQuery) else shape.rank + shape.rotary_dim) * size
    window = 0  # of expanded keys and values
    if not on_cpu and (expanded := expanded_heads(config, decoder.layout)) and expanded.suits_hopper:
        window = min(WINDOW_BYTES, limits.slots * limits.max_context * expanded.expanded_bytes)
    carried = 4 * (3 * config.hidden + (2 * config.indexer.top if config.indexer else 0))
    match config.residual:
        case Streams(count):
            carried += count * config.hidden * (8 + size)
        case Blocks(layers):
            carried += (2 + len(config.layers) // layers) * config.hidden * size
    if (
        state := config.delta and decoder.cache.state
    ):  # its inputs apart and joined, convolved, decays, chunks and the result
        replayed = 1 + (limits.slots + limits.replayed_drafts) / limits.step_tokens
        attention = max(attention, int(replayed * state.heads.share * state.shape.dim * (16 * size + 24)))
    if config.head:  # its taps, apart and joined; its two inputs, likewise; and the states that wait for sampling
        carried += config.hidden * (len(config.head.taps) * (4 + size) + 4 * size + 12)
    carried *= 1 + (limits.stages > 1)  # what it is handed, and what it hands on
    tables = limits.slots * (PAGES_COLUMN + 4 * limits.pages_for(limits.max_context) + config.vocab)
    logits = 4 * max(limits.slots, SCORED_ROWS) * config.vocab
    forward = max(limits.step_tokens * mlp, limits.step_tokens * attention + window) + limits.step_tokens * carried
    forward += 0 if on_cpu else GPU_SCRATCH_BYTES
    lookup = 8 * limits.sampled_rows * min(limits.max_context, ngram.WINDOW) * (limits.drafts > limits.head_drafts)
    blocks = 0
    if config.head and config.head.block:  # every slot's, with its logits in parts and joined
        blocks = limits.slots * limits.head_rows * (max(mlp, attention) + carried + 8 * config.vocab) + 2 * logits
    # Sampling starts once the forward pass has ended.
    return max(forward, blocks, 4 * logits, 2 * logits + lookup) + 2 * logits + 4 * tables


def image_bytes(tower: Tower, images: ImageLimits) -> int:
    """The workspace, the kept embeddings, an image's pixels, and an upper estimate of a block's activations."""
    vision, rows = tower.vision, images.block // tower.devices
    matrices = [each for each in (vision.qkv, *vision.mlp, *vision.projector) if isinstance(each, Matrix)]
    widest = max(len(each.names) * each.outputs for each in matrices)
    own = rows * (2 * vision.heads * key_tile(images.block) + 2 * widest + 16 * vision.width)
    gathered = images.block * 4 * vision.out.inputs + images.block_tokens * vision.hidden
    copied = max(len(each.names) * each.outputs * each.inputs for each in matrices) * jnp.dtype(tower.dtype).itemsize
    pixels = (images.max_patches + images.block) * 3 * images.patch**2
    return size_of(tower.shapes(images.max_patches, images.block, images.kept)) + pixels + copied + 4 * (own + gathered)


def weight_copies(source: Source, part: int) -> int:
    """How many devices hold each value of one tensor of a parameter."""
    cuts = source.experts, *source.parts[part][1]
    return source.stack.layout.mesh.stage_devices // math.prod(cut.split.ways // cut.copies for cut in cuts)


def own_size(holder: Linear | Table) -> int:
    """Without a matrix's bias, which is a holder too."""
    return size_of((holder.weights if isinstance(holder, Linear) else holder.values).get_value())


def size_of(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
