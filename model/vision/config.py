"""A tower's shape. A family is data here too: its matrices and norms by their published names, and their order."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Matrix:
    names: tuple[str, ...]  # of modules with the same inputs, whose outputs are joined
    inputs: int
    outputs: int  # of each
    has_bias: bool


@dataclass(frozen=True)
class Scaling:
    """LayerNorm if it is centred, and otherwise RMSNorm."""

    name: str
    width: int
    eps: float
    is_centred: bool


@dataclass(frozen=True)
class Gate:
    """A clamped SwiGLU of a row's two halves."""

    limit: float


@dataclass(frozen=True)
class Gelu:
    by_tanh: bool = False


@dataclass(frozen=True)
class Join:
    """Makes one row of a token's patches."""

    patches: int
    by_channel: bool = False  # as a convolution's weights are, and not patch after patch


Stage = Matrix | Scaling | Gate | Gelu | Join


@dataclass(frozen=True)
class Positions:
    """A learnt table, which is stretched over the image."""

    name: str
    rows: int
    columns: int
    is_bicubic: bool  # or it is bilinear


@dataclass(frozen=True, kw_only=True)
class Vision:
    placeholder: int  # the token whose embedding an image's replace
    patch: int  # pixels along a patch's side
    merge: int  # patches along a token's side
    max_patches: int  # of an image that the publisher's processor has resized and padded
    mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    deviation: tuple[float, float, float] = (0.5, 0.5, 0.5)
    frames: int = 1  # copies of a patch that the embedding takes
    embedding: Matrix
    positions: Positions | None

    layers: int
    prefix: str  # of the layers' names, before their numbers
    heads: int
    # interleaved: neighbours pair up, and turn by the column and the row in turn.
    # halves: a pair has one from each half of a head. The first pairs turn by the row, and the rest by the column.
    rope: Literal["interleaved", "halves"] | None
    norm: Scaling
    qkv: Matrix
    qk_norms: tuple[Scaling, ...] = ()
    out: Matrix
    mlp: tuple[Stage, ...]

    projector: tuple[Stage, ...]  # from the last layer's patches to tokens' embeddings

    @property
    def width(self) -> int:
        return self.embedding.outputs

    @property
    def dim(self) -> int:
        return self.out.inputs // self.heads

    @property
    def hidden(self) -> int:
        """Of the decoder."""
        return [stage.outputs for stage in self.projector if isinstance(stage, Matrix)][-1]
