"""A model's shape. A family is data: there is one decoder."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # one for each pair of dimensions that turns; the rest of a head does not
    gain: float  # of the cosines and sines
    interleaved: bool  # whether dimension 0 pairs with 1, and not with the middle one


@dataclass(frozen=True)
class GroupedQuery:
    heads: int
    kv_heads: int
    dim: int
    scale: float
    qkv_bias: bool
    out_bias: bool
    qk_norm: bool


@dataclass(frozen=True)
class Latent:
    heads: int
    query_rank: int  # 0: queries are projected in one step
    rank: int
    plain_dim: int  # of a key, without its rotary part
    rotary_dim: int
    value_dim: int
    scale: float
    norm_eps: float
    is_gated: bool = False  # whether the heads' output is, by a projection of the input


@dataclass(frozen=True)
class Delta:
    """Kimi Delta Attention."""

    heads: int
    dim: int
    taps: int  # of the convolutions
    floor: float | None  # of a token's log-decay
    has_full_gate: bool  # or it is of low rank, as the decay is


@dataclass(frozen=True)
class Indexer:
    heads: int
    dim: int
    top: int
    pool: int = 1  # tokens that share a key
    norm_eps: float = 1e-6


@dataclass(frozen=True)
class Streams:
    """Hyper-connections (mHC): several residual streams, which each sublayer mixes."""

    count: int
    rounds: int  # of Sinkhorn's normalisation
    eps: float


@dataclass(frozen=True)
class Blocks:
    """Attention residuals: a sublayer attends to the sums of earlier blocks of layers."""

    size: int  # in layers


@dataclass(frozen=True)
class Routing:
    experts: int
    per_token: int
    width: int
    shared_width: int = 0  # of the MLP that every token also goes through
    sigmoid_scale: float | None = None  # None: a softmax over the chosen experts, with no bias
    skew: float = 0  # for experiments: expert i loses skew * ln(1 + i) standard deviations of a token's scores
    latent: int = 0  # if the routed experts work in a projection of the input, its width
    norms_latent: bool = False  # their sum


@dataclass(frozen=True)
class LayerKind:
    has_experts: bool
    has_indexer: bool  # in a sparse model, a layer without one reuses the last choice
    is_recurrent: bool = False  # it has Delta's state for each request, and no pages


@dataclass(frozen=True)
class Block:
    """What a DSpark head drafts in one pass: it reads the last token, and then masks."""

    drafts: int  # the most that it was trained for
    lag: int  # 1 if a mask guesses its own token and not the next, so that the first row guesses nothing
    is_causal: bool
    mask: int  # the token
    markov_rank: int
    names: tuple[str, str, str]  # of the taps' projection, of its norm, and of the last norm

    def together(self, drafts: int) -> int:
        """The rows that see each other."""
        return 1 if self.is_causal else drafts + self.lag


@dataclass(frozen=True)
class Head:
    """Layers that draft from the model's states. Without a `block` there is one, which also reads the next token."""

    config: "Config"  # of those layers alone, with the vocabulary that they draft from
    prefix: str  # of its tensors' names
    shares_choice: bool = False  # whether a later draft attends to the tokens that the first one's indexer chose
    taps: tuple[int, ...] = ()  # the layers whose inputs it reads. GLM's MTP layer reads the model's normed output
    taps_mix: bool = False  # whether those are the mixes that attention residuals give them, and not the running sum
    has_logits: bool = False  # of its own, and not by the model's head
    block: Block | None = None
    # The rest is EAGLE-3's.
    norms_each_tap: bool = False
    norms_all_taps: bool = False
    norms_residual: bool = False
    norms_output: bool = False  # before the next draft reads it

    @property
    def name(self) -> str:
        return "DSpark head" if self.block else "EAGLE-3 head" if self.taps else "MTP layer"


@dataclass(frozen=True)
class Config:
    family: str
    vocab: int
    hidden: int
    max_context: int
    norm_eps: float
    tied_head: bool
    layers: tuple[LayerKind, ...]
    unused_layers: range  # on disk, but not run: those for drafting, and any that were cut off
    rope: Rope | None
    attention: GroupedQuery | Latent
    indexer: Indexer | None
    mlp_width: int
    routing: Routing | None
    embedding_scale: float
    residual_scale: float
    logit_scale: float
    delta: Delta | None = None  # of the recurrent layers
    residual: Streams | Blocks | None = None  # None: one running sum
    gate_limit: float | None = None  # as in the kernels' Activation, like the next
    gate_bounds: tuple[float, float] | None = None
    mtp: Head | None = None  # that the checkpoint should have
    head: Head | None = None  # that is run
