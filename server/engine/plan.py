"""The step plan: all that the scheduler tells the device, and how it is laid out. Imports no JAX.

Each running request has a slot on the device, with its settings, its progress and its page table. A plan carries only
changes to them, as (slot, column, value) writes. Every array of a plan has a leading axis of data-parallel ranks.
"""

import functools
import itertools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from .messages import MAX_BIASED_TOKENS, MAX_DRAFTS, MAX_STOP_TOKENS

# A slot's columns, all 32 bits wide, in this order.
FLOAT_COLUMNS = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
INT_COLUMNS = ("top_k", "seed_low", "seed_high", "earliest_stop", "biased", "listed")
LONGEST_COLUMN = len(FLOAT_COLUMNS) + len(INT_COLUMNS)  # the length at which the request ends
NONCE_COLUMN, BROKEN_COLUMN = LONGEST_COLUMN + 1, LONGEST_COLUMN + 2  # for the page tags
FOLLOWING_COLUMN = BROKEN_COLUMN + 1  # the prompt's token after this step's chunk, for a draft head
# For recurrent state: the tokens in it, its index and its name, which the device advances; and a snapshot to take.
FOLDED_COLUMN, SOURCE_COLUMN, SOURCE_NAME_COLUMN = range(FOLLOWING_COLUMN + 1, FOLLOWING_COLUMN + 4)
SNAPSHOT_COLUMN, SNAPSHOT_AT_COLUMN = SOURCE_NAME_COLUMN + 1, SOURCE_NAME_COLUMN + 2
WRITTEN_COLUMN = SNAPSHOT_AT_COLUMN + 1  # tokens whose pages it was given, though its state may not have them yet
# The device advances these: the request's tokens so far, how many drafts it has, its last token, and the drafts.
LENGTH_COLUMN, OFFERED_COLUMN, LAST_COLUMN, DRAFTS_COLUMN = range(WRITTEN_COLUMN + 1, WRITTEN_COLUMN + 5)
MAX_LISTED = MAX_BIASED_TOKENS + MAX_STOP_TOKENS + 4  # the server itself may ban a few
TOKENS_COLUMN = DRAFTS_COLUMN + MAX_DRAFTS  # those with a bias, and then the stop tokens
BIASES_COLUMN = TOKENS_COLUMN + MAX_LISTED
PAGES_COLUMN = BIASES_COLUMN + MAX_LISTED  # each entry of the page table, followed by its expected tag
TAG_COLUMN = -1  # a write to it names a page, and not a slot
NAME_COLUMN, COUNT_COLUMN = -2, -3  # and to these a state, for the two parts of its tag

SPILLED_WRITES = 8192  # in each extra upload, when a step has more writes than its own holds
TIER_BLOCKS = 12  # the most on their way from the tiers, and the most on their way to any one of them
TIER_SNAPSHOTS = 2  # likewise
SCORED_ROWS = 64  # prompt rows whose logits exist at once


@dataclass(frozen=True, kw_only=True)
class ImageLimits:
    """Of the whole replica. model/vision/tower.py explains sweeps and blocks."""

    patch: int  # as in Vision, like the next two
    merge: int
    layers: int
    max_patches: int
    block: int  # patches
    kept: int  # tokens whose embeddings the devices hold
    costs: dict[str, float]  # of a block in each sweep, as tokens of a prompt on every rank
    key_cost: float  # that attending adds for each of the image's patches

    @functools.cached_property
    def sweeps(self) -> list[tuple[str, int]]:
        """Each with its layer."""
        layers = [(sweep, layer) for layer in range(self.layers) for sweep in ("project", "attend")]
        return [("embed", 0), *layers, ("merge", 0)]

    @property
    def block_tokens(self) -> int:
        return self.block // self.merge**2

    def cost(self, sweep: str, patches: int) -> float:
        return self.costs[sweep] + self.key_cost * patches * (sweep == "attend")


@dataclass(frozen=True)
class Limits:
    """The sizes that programs are compiled for. Pages, slots and tokens are per rank."""

    vocab: int
    page_size: int
    pages: int
    slots: int
    max_context: int
    step_tokens: int
    smallest_bucket: int = 1
    bucket_ratio: int = 4
    more_buckets: tuple[int, ...] = ()  # where padding would cost most
    ranks: int = 1
    stages: int = 1  # of a pipeline. Only the last draws tokens, so the host hands each request's progress to the rest
    cp: int = 1  # a request's page i is on device i mod cp, and so is the pool's
    role: str = "both"
    block_pages: int = 0  # that travel together, between pools or to and from the tiers
    snapshots: int = 0  # of recurrent state, which a model has if there are any
    has_tiers: bool = False
    drafts: int = 0  # the most that a request verifies in a step
    head_drafts: int = 0  # how many of those a draft head makes. Any more are from n-grams
    head_rows: int = 0  # that it writes for them, after those of the kept tokens
    lookahead: int = 0  # 1 if a draft head's rows make a page depend on the token that follows it
    images: ImageLimits | None = None

    @functools.cached_property
    def token_buckets(self) -> list[int]:
        return self._buckets(self.step_tokens)

    @functools.cached_property
    def sampled_rows(self) -> int:
        """A row for each request and each draft. Drafts get what memory is there for logits anyway."""
        return max(self.slots, min(self.slots * (1 + self.drafts), SCORED_ROWS, self.step_tokens))

    @functools.cached_property
    def row_buckets(self) -> list[int]:
        return self._buckets(self.sampled_rows)

    @property
    def states(self) -> int:
        return self.snapshots and self.slots + self.snapshots

    @property
    def replayed_drafts(self) -> int:
        """The most that a step's requests may have had in their last steps, as recurrent layers run those again."""
        return self.sampled_rows + self.drafts

    @property
    def decode_buckets(self) -> list[int]:
        """The token buckets that a step without prefill can have. Each of its requests has a slot and a page."""
        most = min(self.sampled_rows, self.pages * (1 + self.drafts))
        return self.token_buckets[: 1 + sum(size < most for size in self.token_buckets)]

    @property
    def blocks_per_step(self) -> int:
        """The most that a rank exports, since each is a buffer on the device until it has been copied."""
        return self.block_pages and self.pages_for(self.step_tokens) // self.block_pages + 2

    @property
    def move_size(self) -> int:
        return 3 + self.block_pages * (1 + self.page_size)

    @property
    def mask_words(self) -> int:
        return -(-self.vocab // 32)

    def pages_for(self, tokens: Any) -> Any:
        return -(-tokens // self.page_size)

    def upload_sizes(self, bucket: int) -> tuple[int, ...]:
        sequences = min(bucket, self.slots)
        stamps = sequences * (2 + self.drafts // self.page_size) + bucket // self.page_size
        writes = 48 + 3 * stamps + (2 * sequences + min(bucket, self.sampled_rows)) * (self.stages > 1)
        return bucket, sequences + 1, sequences + 1, sequences, sequences, 3 * stamps, 3 * writes

    def unpack(self, upload: Any, bucket: int) -> "Upload":
        """Views of one rank's upload, on the host or on the device."""
        edges = [0, *np.cumsum(self.upload_sizes(bucket)).tolist()]
        *parts, stamps, writes = (upload[start:end] for start, end in itertools.pairwise(edges))
        return Upload._make([*parts, stamps.reshape(-1, 3), writes.reshape(-1, 3)])

    def _buckets(self, largest: int) -> list[int]:
        sizes = (self.smallest_bucket * self.bucket_ratio**power for power in range(largest.bit_length()))
        return sorted({size for size in (*sizes, *self.more_buckets) if size < largest} | {largest})


class Upload(NamedTuple):
    """One rank's part of a step, for T tokens and S sequences. Padding that names a slot names one past the last.

    A sequence with no tokens here is decoding: its last token, its drafts and its length are in its slot.
    """

    tokens: Any  # [T]: the chunks of prompts. An image's are negative: ~row, among the embeddings that are kept
    token_starts: Any  # [S + 1]
    row_starts: Any  # [S + 1]: among sampled rows. A prompt's last chunk has one, and decoding one more for each draft
    chunk_ends: Any  # [S]: the context's length after a chunk
    slots: Any  # [S]
    stamps: Any  # [N, 3]
    writes: Any  # [W, 3]


@dataclass(frozen=True)
class Move:
    """A block of one request's pages, on its way to or from another pool or the tiers."""

    key: bytes
    rank: int
    first: int
    count: int
    kv_dtype: str  # that an export converts to
    upload: np.ndarray  # [ranks, move_size]: the slot, `first`, `count`, and an import's stamps and token ids
    is_tiered: bool = False
    is_snapshot: bool = False  # the state after `first` pages. Its upload is [ranks, 3]: a Snapshot, or -1

    @property
    def cargo(self) -> str:
        return "snapshot" if self.is_snapshot else "pages"


@dataclass(frozen=True)
class Encode:
    """One block of a sweep over an image. All ranks share it."""

    sweep: str
    order: np.ndarray  # a tower's Block; and to merge, the row that keeps each token's embedding
    pixels: bytes = b""  # to embed. Only the leader has them


@dataclass(frozen=True)
class StepPlan:
    """Read-only once made: the device may read its arrays long after the host has moved on."""

    bucket: int  # 0 if no token is computed
    upload: np.ndarray  # [ranks, size]: the only upload of an ordinary step
    rows: int  # the sampling bucket; 0 if nothing is sampled
    adjust: bool
    top_k: bool
    nucleus: bool
    logprobs: bool
    is_masked: bool  # then sampling waits for masks, which are made while the forward pass runs
    runs_head: bool  # whether a draft head drafts. Its pages are filled in any case
    spilled_writes: tuple[np.ndarray, ...]  # each [ranks, SPILLED_WRITES, 3]
    histories: tuple[np.ndarray, ...]  # each [ranks, 1 + vocab]: a slot, and the token counts of its new request
    scored: tuple[np.ndarray, ...]  # each [ranks, SCORED_ROWS, 2]: a row, and the token that follows it
    imports: tuple[Move, ...]  # before the forward pass
    exports: tuple[Move, ...]  # after it, and after a draft head's layer
    saves: tuple[Move, ...] = ()  # before all else. Their uploads are [ranks, 2, block_pages]: pages or -1, and tags
    encodes: tuple[Encode, ...] = ()  # before the forward pass

    def for_followers(self) -> "StepPlan":
        """Pixels are too large for the hosts' channel."""
        return (
            replace(self, encodes=tuple(replace(each, pixels=b"") for each in self.encodes)) if self.encodes else self
        )

    def through_every_stage(self) -> "StepPlan":
        """For warm-up: the same step, with all the programs of sampling."""
        return replace(self, adjust=True, top_k=True, nucleus=True, logprobs=True, is_masked=True)


class Ranked(NamedTuple):
    """Log-probabilities of some rows, as model.sampling.Ranking with a leading axis of ranks."""

    logprobs: np.ndarray
    top_tokens: np.ndarray
    top_logprobs: np.ndarray


# The columns of a sampled row. Its token is negative unless it was kept. The others are set in a request's first row:
# how many tokens it kept, how many drafts it has for its next step, and those drafts.
TOKEN, KEPT, OFFERED, DRAFTS = range(4)


class StepResult(NamedTuple):
    tags_match: np.ndarray | None  # [ranks, sequences]: whether all of a sequence's tags have always matched
    sampled: np.ndarray | None  # [ranks, rows, DRAFTS + drafts]
    ranked: Ranked | None
    scored: list[Ranked]  # one for each of the plan's blocks
    load: np.ndarray | None = None  # [layers, slots]: the rows that experts had, as ExpertLoad reads them
    draft_logits: np.ndarray | None = None  # [ranks, drafts, requests, vocab], if the programs show them
    encoded: np.ndarray | None = None  # only to wait for, or steps that just encode would pile up on the device
