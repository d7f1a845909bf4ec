"""Gives each of a prompt's pictures its tokens."""

import dataclasses
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..errors import InvalidRequest
from ..tokenizer import Tokenizer
from .files import Unreadable, size_of
from .picture import MAX_PICTURES, MAX_PROMPT_PIXELS, Picture
from .processors import Processor
from .tiles import Placed


class Unfetched(Exception):
    """The request is to be read again, with the files of these pictures, which are those that have URLs."""

    def __init__(self, pictures: list[Picture]) -> None:
        super().__init__(pictures)
        self.pictures = pictures


@dataclass
class Layout:
    """Of one prompt. A format lists its `pictures`, and writes one placeholder for each."""

    tokenizer: Tokenizer
    sight: Processor | str  # or why no image can be read
    fetched: Mapping[str, bytes] | None  # by URL. None in the server's own process, where no file is opened
    pictures: list[Picture] = field(default_factory=list)
    placed: list[Placed] = field(default_factory=list)

    @property
    def blindness(self) -> str:
        return self.sight if isinstance(self.sight, str) else ""

    @property
    def processor(self) -> Processor:
        assert isinstance(self.sight, Processor)
        return self.sight

    def expand(self, tokens: list[int]) -> list[int]:
        if not (pictures := self.pictures):
            return tokens
        if len(pictures) > MAX_PICTURES:
            raise pictures[MAX_PICTURES].refusal(f"is over the limit of {MAX_PICTURES} images in a request")
        if (count := tokens.count(self.processor.placeholder)) != len(pictures):
            message = f"The model's chat template shows {count} images, but messages has {len(pictures)}."
            raise InvalidRequest(message, "messages")
        remote = [picture for picture in pictures if picture.url]
        if self.fetched is None or any(picture.url not in self.fetched for picture in remote):
            raise Unfetched(remote)
        expanded, done, pixels = list[int](), 0, 0
        for picture in pictures:
            at = tokens.index(self.processor.placeholder, done)
            expanded += tokens[done:at]
            expanded += self._place(
                picture, self.fetched[picture.url] if picture.url else picture.file(), len(expanded)
            )
            done, pixels = at + 1, pixels + self.placed[-1].pixels
            if pixels > MAX_PROMPT_PIXELS:
                raise picture.refusal(f"takes the request's images over the limit of {MAX_PROMPT_PIXELS} pixels in all")
        return expanded + tokens[done:]

    def cut(self, kept: range) -> range:
        """The part of `kept` that has no picture in part. The pictures outside it are dropped."""
        for span in (each.span for each in self.placed):
            kept = range(span.stop if kept.start in span[1:] else kept.start, kept.stop)
            kept = range(kept.start, span.start if kept.stop in span else kept.stop)
        self.placed = [
            dataclasses.replace(each, span=range(each.span.start - kept.start, each.span.stop - kept.start))
            for each in self.placed
            if each.span.start in kept
        ]
        return kept

    def _place(self, picture: Picture, file: bytes, start: int) -> list[int]:
        processor = self.processor
        try:
            size = size_of(file)
        except Unreadable as error:
            raise picture.refusal(str(error)) from None
        first, *others = map(self.tokenizer.encode, processor.markup(size))
        tokens, offsets = list(first), list[int]()
        for tile, after in zip(processor.tile_sizes(size), others, strict=True):
            offsets.append(len(tokens))
            tokens += [processor.placeholder] * processor.tokens(tile) + after
        span, checksum = range(start, start + len(tokens)), hashlib.sha256(file).digest()
        self.placed.append(Placed(Picture(file, picture.param), checksum, size, processor, span, tuple(offsets)))
        return tokens
