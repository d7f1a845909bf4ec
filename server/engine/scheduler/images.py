"""Which image the tower works on, for how much of a step, and which images' embeddings the devices keep.

The whole mesh encodes one image at a time, and every rank may read the result. Only a prompt that is about to compute
an image's tokens asks for it, so pages from a cache or another pool spare the work.
"""

import math
from array import array
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..messages import Image, Stats
from ..plan import Encode, ImageLimits
from ..sequence import Sequence


@dataclass
class _Job:
    key: bytes
    image: Image
    rows: np.ndarray  # that its embeddings will have
    limits: ImageLimits
    done: int = 0  # blocks, of all sweeps
    saved: float = 0  # of steps whose share was too small for a block

    @property
    def patches(self) -> int:
        return self.image.tokens * self.limits.merge**2

    @property
    def place(self) -> tuple[int, int]:
        """The next sweep, and its next block."""
        return divmod(self.done, -(-self.patches // self.limits.block))

    @property
    def cost(self) -> float:
        return self.limits.cost(self.limits.sweeps[self.place[0]][0], self.patches)

    def advance(self) -> Encode:
        limits, image, (number, block) = self.limits, self.image, self.place
        sweep, layer = limits.sweeps[number]
        tokens = np.arange(limits.block_tokens) + block * limits.block_tokens
        order = [block, layer, image.height // limits.patch, image.width // limits.patch]
        if sweep == "merge":
            order += np.where(tokens < image.tokens, self.rows.take(tokens, mode="clip"), limits.kept).tolist()
        self.done, self.saved = self.done + 1, 0
        return Encode(sweep, np.array(order, np.int32), self._cut(tokens) if sweep == "embed" else b"")

    def _cut(self, tokens: np.ndarray) -> bytes:
        """Their patches, one after another. Past the image's end they start over."""
        patch, merge = self.limits.patch, self.limits.merge
        across = self.image.width // (patch * merge)
        pixels = np.frombuffer(self.image.pixels, np.uint8).reshape(-1, merge, patch, across, merge, 3 * patch)
        return pixels.transpose(0, 3, 1, 4, 2, 5)[np.divmod(tokens % self.image.tokens, across)].tobytes()


class ImageEncoder:
    def __init__(self, limits: ImageLimits, step_tokens: int, totals: Stats) -> None:
        self._limits, self._step_tokens, self._totals = limits, step_tokens, totals
        self._free = np.arange(limits.kept, dtype=np.int32)
        self._kept: OrderedDict[bytes, np.ndarray] = OrderedDict()  # each image's rows, the least recently used first
        self._job: _Job | None = None
        # Of the step that is being planned.
        self._encodes: list[Encode] = []
        self._pinned: set[bytes] = set()
        self._is_claimed = False  # by requests that come before any others

    def schedule(self, prompts: list[Sequence], tokens: int, *, may_wait: bool) -> int:
        """Encodes for one lane's prompts, the oldest first, as much as so many tokens would cost. Gives how many.

        If that is less than a block, it does one all the same, unless it `may_wait` and save up for it.
        """
        spent, job = 0.0, None
        while not self._is_claimed and (lacking := self._find_lacking(prompts)):
            if not (job := self._job if self._job and self._job.key in lacking else self._start(*lacking.popitem())):
                break
            if spent + job.cost > tokens + job.saved and (spent or may_wait):
                job.saved += tokens * (not spent)
                break
            spent += job.cost
            self._encodes.append(job.advance())
            if job.place[0] == len(self._limits.sweeps):
                self._kept[job.key], self._job = job.rows, None
                self._totals.encoded_images += 1
        self._is_claimed = self._is_claimed or bool(self._find_lacking(prompts))
        return min(math.ceil(spent), tokens)

    def count_ready(self, sequence: Sequence) -> int:
        """The tokens that it can compute before it needs the tower."""
        lacking = (image.start for key, image in _ahead(sequence, sequence.computed) if key not in self._kept)
        return max(min(next(lacking, sequence.length), sequence.length) - sequence.computed, 0)

    def substitute(self, sequence: Sequence, tokens: array[int], count: int) -> None:
        """`tokens` end with so many that it has just been given. Each placeholder becomes ~row."""
        start, end = sequence.computed - count, sequence.computed
        for key, image in _ahead(sequence, start):
            if image.start >= end:
                break
            first, last, at = max(start, image.start), min(end, image.start + image.tokens), len(tokens) - end
            rows = ~self._use(key)[first - image.start : last - image.start]
            tokens[at + first : at + last] = array("i", rows.tobytes())

    def forget(self) -> None:
        """Between steps. A prompt that is halfway through an image has it encoded again."""
        self._free = np.concatenate([self._free, *self._kept.values()])
        self._kept.clear()

    def end_step(self) -> tuple[Encode, ...]:
        encodes, self._encodes, self._pinned, self._is_claimed = self._encodes, [], set(), False
        return tuple(encodes)

    def _find_lacking(self, prompts: list[Sequence]) -> dict[bytes, Image]:
        """Each one's next image that is not kept, if a step could reach it. The oldest prompt's comes last.

        It pins those before. They need nothing more to be used, so whoever waits for their rows will get them.
        """
        lacking = {}
        for sequence in prompts:
            for key, image in _ahead(sequence, sequence.computed):
                if image.start >= min(sequence.computed + self._step_tokens, sequence.length):
                    break
                if key not in self._kept:
                    lacking.setdefault(key, image)
                    break
                self._use(key)
        return dict(reversed(lacking.items()))

    def _use(self, key: bytes) -> np.ndarray:
        self._pinned.add(key)
        self._kept.move_to_end(key)
        return self._kept[key]

    def _start(self, key: bytes, image: Image) -> _Job | None:
        """In place of any other job, which nobody waits for who may not be made to."""
        if self._job:
            self._free, self._job = np.concatenate([self._free, self._job.rows]), None
        if sum(len(self._kept[each]) for each in self._pinned) + image.tokens > self._limits.kept:
            return None
        while len(self._free) < image.tokens:  # the pinned were used last
            self._free = np.concatenate([self._free, self._kept.popitem(last=False)[1]])
        rows, self._free = np.split(self._free, [image.tokens])
        self._job = _Job(key, image, rows, self._limits)
        return self._job


def _ahead(sequence: Sequence, position: int) -> Iterator[tuple[bytes, Image]]:
    """Its images that end after there. A scope has keys of its own, or a quick answer would tell of another's."""
    request = sequence.request
    return ((request.scope + each.digest, each) for each in request.images if each.start + each.tokens > position)
