"""Recorded traffic, in Mooncake's format or WEKA's: when requests came, their lengths, and what they shared."""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from ..support.files import read_json_lines

MOST_TOKENS, MOST_REQUESTS, MOST_BLOCKS = 2**24, 10**6, 2**26  # in a prompt or a reply; and in the file
MOONCAKE_BLOCK = 512
FORMATS = 'it needs "timestamp", "input_length", "output_length" and "hash_ids", or "block_size" and "requests"'

_Tokens = Annotated[int, msgspec.Meta(ge=0, le=MOST_TOKENS)]
_Time = Annotated[float, msgspec.Meta(ge=0, le=1e15)]


class _Arrival(msgspec.Struct):
    timestamp: _Time  # in milliseconds
    input_length: _Tokens
    output_length: _Tokens
    hash_ids: list[int]


class _Turn(msgspec.Struct, rename={"input": "in", "output": "out"}):
    """A request, or a sub-agent with its own."""

    t: _Time
    input: _Tokens | None = None
    output: _Tokens | None = None
    api_time: _Time | None = None
    think_time: _Time | None = None
    hash_ids: list[int] | None = None
    hash_runs: list[tuple[int, _Tokens]] | None = None  # each a first id and a count
    requests: list["_Turn"] | None = None


class _Conversation(msgspec.Struct):
    block_size: Annotated[int, msgspec.Meta(ge=1, le=MOST_TOKENS)]
    requests: list[_Turn]
    hash_id_scope: Literal["local", "global"] = "local"


@dataclass(frozen=True, eq=False)
class TraceRequest:
    session: int | None
    after: int | None  # the place in the trace of the request whose reply it waits for
    pause: float  # in seconds, from that reply's end or else from the trace's start
    input_tokens: int
    output_tokens: int
    block_tokens: float
    prefixes: np.ndarray  # uint64: for each block of the prompt, a name of all its text up to that block's end

    def names_at(self, ends: np.ndarray, salt: int) -> np.ndarray:
        """Of its first so many tokens, for each of `ends`. Prompts have equal names as far as they are alike."""
        blocks = ((ends - 1) // self.block_tokens).astype(int).clip(0, len(self.prefixes) - 1)
        return _mix(_mix(self.prefixes[blocks] ^ np.uint64(salt)) + ends.astype(np.uint64))


def read_trace(path: Path) -> list[TraceRequest]:
    if not (trace := list(read_json_lines(path, _Reader().read_record))):
        raise ValueError(f"{path} has no requests")
    start = min(each.pause for each in trace if each.after is None)
    return [replace(each, pause=each.pause - start) if each.after is None else each for each in trace]


def scale_trace(
    trace: list[TraceRequest],
    time: float = 1,
    length: float = 1,
    max_pause: float | None = None,
    context: int | None = None,
) -> list[TraceRequest]:
    """The limits apply after the factors. A prompt loses its end to leave its reply up to half of the context."""

    def scaled(request: TraceRequest) -> TraceRequest:
        pause, most = request.pause * time, context or MOST_TOKENS
        if max_pause is not None and request.after is not None:
            pause = min(pause, max_pause)
        prompt, output = (max(1, round(tokens * length)) for tokens in (request.input_tokens, request.output_tokens))
        prompt = min(prompt, most - min(output, most // 2))
        output = min(output, most - prompt)
        block = request.block_tokens * length
        return replace(request, pause=pause, input_tokens=prompt, output_tokens=output, block_tokens=block)

    return list(map(scaled, trace))


def find_followers(trace: Sequence[TraceRequest]) -> defaultdict[int | None, list[int]]:
    """By place, the requests that wait for each one's reply, soonest first. Under None are those that wait for none."""
    followers = defaultdict[int | None, list[int]](list)
    for place in sorted(range(len(trace)), key=lambda place: trace[place].pause):
        followers[trace[place].after].append(place)
    return followers


def count_reusable(requests: Iterable[TraceRequest]) -> Iterator[int]:
    """For each prompt, the tokens that it begins with in common with some earlier one."""
    longest: dict[int, int] = {}  # for each block, the furthest that a prompt has reached in it or past it
    for request in requests:
        size, tokens = request.block_tokens, request.input_tokens
        names = request.prefixes[: math.ceil(tokens / size)]
        known = bisect.bisect_left(names, True, key=lambda name: int(name) not in longest)
        yield min(tokens, round(known * size), longest[int(names[known - 1])]) if known else 0
        for name in names[max(known - 1, 0) :].tolist():  # only the last known block can have been cut short
            longest[name] = max(longest.get(name, 0), tokens)


class _Reader:
    def __init__(self) -> None:
        self._requests = self._blocks = 0
        self._sessions = itertools.count(1)

    def read_record(self, record: Any) -> Iterator[TraceRequest]:
        if not (isinstance(record, dict) and record.keys() & {"requests", "timestamp", "input_length"}):
            raise ValueError(FORMATS)
        if "requests" in record:
            conversation = msgspec.convert(record, _Conversation, strict=False)
            scope = next(self._sessions) if conversation.hash_id_scope == "local" else 0
            yield from self._read_session(conversation.requests, conversation.block_size, scope, None, None)
        else:
            each = msgspec.convert(record, _Arrival, strict=False)
            turn = _Turn(each.timestamp / 1000, each.input_length, each.output_length, hash_ids=each.hash_ids)
            yield self._read_request(turn, MOONCAKE_BLOCK, 0, None, None, turn.t)

    def _read_session(
        self, turns: list[_Turn], block: int, scope: int, after: int | None, delay: float | None
    ) -> Iterator[TraceRequest]:
        """A sub-agent begins `delay` after its parent's last reply, whichever clock its own times are on."""
        session, ended = next(self._sessions), 0 if delay is None or not turns else turns[0].t - delay
        for place, turn in enumerate(turns):
            pause = max(turn.t - ended, 0)
            if turn.requests is not None:
                yield from self._read_session(turn.requests, block, scope, after, pause)
                continue
            if place and turn.think_time is not None:
                pause = turn.think_time
            try:
                yield self._read_request(turn, block, scope, session, after, pause)
            except ValueError as error:
                raise ValueError(f"the request at t={turn.t:g}: {error}") from None
            after, ended = self._requests - 1, turn.t + (turn.api_time or 0)

    def _read_request(
        self, turn: _Turn, block: int, scope: int, session: int | None, after: int | None, pause: float
    ) -> TraceRequest:
        if turn.input is None or turn.output is None or (turn.hash_ids is None) == (turn.hash_runs is None):
            raise ValueError('it needs "in", "out", and either "hash_ids" or "hash_runs"')
        given = len(turn.hash_ids or ()) + sum(count for _, count in turn.hash_runs or ())
        whole, needed = turn.input // block, max(1, math.ceil(turn.input / block))
        if not whole <= given <= needed:
            raise ValueError(
                f"{turn.input} tokens are {turn.input / block:g} blocks of {block}, but it has {given} ids"
            )
        self._requests, self._blocks = self._requests + 1, self._blocks + needed
        if self._requests > MOST_REQUESTS or self._blocks > MOST_BLOCKS:
            raise ValueError(f"a trace may have {MOST_REQUESTS:,} requests and {MOST_BLOCKS:,} blocks; give a sample")
        ids = [np.array([each % 2**64 for each in turn.hash_ids or ()], np.uint64)]
        ids += [np.uint64(first % 2**64) + np.arange(count, dtype=np.uint64) for first, count in turn.hash_runs or ()]
        ids += [_mix(np.full(needed - given, self._requests, np.uint64))]  # a last block without an id is like no other
        places = _mix(np.arange(needed, dtype=np.uint64) + np.uint64(scope << 32))
        prefixes = np.cumsum(_mix(np.concatenate(ids) + places))
        return TraceRequest(session, after, pause, turn.input, turn.output, block, prefixes)


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64, since a trace has millions of blocks and hashlib takes them one at a time."""
    values = values + 0x9E3779B97F4A7C15
    values = (values ^ values >> 30) * 0xBF58476D1CE4E5B9
    values = (values ^ values >> 27) * 0x94D049BB133111EB
    return values ^ values >> 31
