"""What a chat format must do."""

from abc import ABC, abstractmethod
from typing import Protocol

from ..constraints import Constraints
from ..conversation import Conversation
from ..images.layout import Layout
from ..parameters import Signature
from ..parser import Parser, Start
from ..text import Detokenizer


class CheckSize(Protocol):
    def __call__(self, characters: int, pieces: int = 0) -> None:
        """Refuses a prompt that is too long, before the rest of it is made."""


class ChatFormat(ABC):
    markers: dict[int, str]  # by token
    call_tokens: list[int]  # those that only calls have, which can be banned
    end_token: int | None = None  # of a turn, if the format fixes one

    @property
    def tokens(self) -> dict[str, int]:
        """By marker."""
        return {marker: token for token, marker in self.markers.items()}

    @abstractmethod
    def encode(self, conversation: Conversation, check: CheckSize, layout: Layout) -> list[int]:
        """No text of the caller's becomes a marker, or an image's placeholder."""

    @abstractmethod
    def start(self, conversation: Conversation, last_token: int) -> tuple[Start, str]:
        """Where the reply begins, and as much of its answer as the prompt has."""

    @abstractmethod
    def parser(self, text: Detokenizer, start: Start, tools: dict[str, Signature]) -> Parser:
        """With no tools, no call is read."""

    @abstractmethod
    def constraints(self, can_end: bool) -> Constraints: ...
