"""All that lives on a device between steps, and how a program that advances it is declared."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from ....model.step import Pool
from ....model.vision.tower import Workspace
from .tables import Tables


class DeviceState(NamedTuple):
    weights: list[jax.Array]  # the decoder's leaves: walking a module on every call would cost milliseconds
    pool: Pool
    token_ids: jax.Array  # [pages, page size], for drafts. They never travel, as whoever loads a page has its tokens
    tables: Tables
    history: jax.Array  # [slots, vocab], as sampling.adjust reads it; stale unless the request has a penalty
    workspace: Workspace | None = None  # with a tower, like the next
    seen: jax.Array | None = None  # [tokens, hidden]: the embeddings of the latest images


class Signature(NamedTuple):
    """A program takes its size if it is `sized`, then these parts of the state, and then its caller's arguments.

    Those that it updates are donated, and it returns them before its result.
    """

    updates: tuple[str, ...]
    reads: tuple[str, ...]
    sized: bool
    of_model: bool  # the others are the same for every model of a vocabulary, and are kept on disk apart

    def call(self, function: Callable[..., Any], state: dict[str, Any], arguments: tuple[Any, ...]) -> Any:
        """Puts what it updates back into `state`."""
        result = function(*[state[name] for name in self.updates + self.reads], *arguments)
        if not self.updates:
            return result
        state.update(zip(self.updates, result, strict=False))
        return result[-1]


SIGNATURES: dict[str, Signature] = {}


def program[F: Callable[..., Any]](
    updates: str = "", reads: str = "", *, sized: bool = False, of_model: bool = False
) -> Callable[[F], F]:
    def declare(method: F) -> F:
        SIGNATURES[method.__name__] = Signature(tuple(updates.split()), tuple(reads.split()), sized, of_model)
        return method

    return declare
