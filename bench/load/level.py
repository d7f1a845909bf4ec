"""The figures for one number of clients."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from .reply import Reply


@dataclass(frozen=True)
class Spread:
    mean: float
    p50: float
    p90: float
    p95: float
    p99: float
    max: float


@dataclass(frozen=True)
class Level:
    """Only `requests` and `failures` count the requests that failed."""

    concurrency: int
    seconds: float
    requests: int
    failures: dict[str, int]  # by reason
    short_replies: int
    prompt_tokens: int
    cached_tokens: int | None  # of those, if the server says
    output_tokens: int
    requests_per_second: float
    prompt_tokens_per_second: float
    output_tokens_per_second: float
    first_token_ms: Spread | None
    between_tokens_ms: Spread | None  # the tokens of one event share the wait for it
    between_events_ms: Spread | None
    request_ms: Spread | None
    client_cpu: float  # the share of one core that the clients took
    tokens_per_step: float | None = None  # with drafts, if the server's metrics say
    best_cached_tokens: int | None = None  # of a trace: what a cache without limit could have served


def summarise(replies: list[Reply], concurrency: int, cpu_seconds: float) -> Level:
    seconds = max(reply.ended for reply in replies) - min(reply.sent for reply in replies)
    good = [reply for reply in replies if not reply.failure]
    firsts, token_gaps, event_gaps = [], [], []
    for reply in good:
        times, counts = reply.arrivals()
        gaps, tokens = np.diff(times), np.diff(counts)
        firsts += (times[:1] - reply.sent).tolist()
        token_gaps += np.repeat(gaps / tokens, tokens).tolist()
        event_gaps += gaps.tolist()
    prompt, output = sum(reply.prompt_tokens for reply in good), sum(reply.output_tokens for reply in good)
    cached = [reply.cached_tokens for reply in good if reply.cached_tokens is not None]
    return Level(
        concurrency=concurrency,
        seconds=seconds,
        requests=len(replies),
        failures=dict(Counter(str(reply.failure) for reply in replies if reply.failure).most_common()),
        short_replies=sum(reply.output_tokens < reply.asked_tokens for reply in good),
        prompt_tokens=prompt,
        cached_tokens=sum(cached) if cached else None,
        output_tokens=output,
        requests_per_second=len(good) / seconds,
        prompt_tokens_per_second=prompt / seconds,
        output_tokens_per_second=output / seconds,
        first_token_ms=spread_ms(firsts),
        between_tokens_ms=spread_ms(token_gaps),
        between_events_ms=spread_ms(event_gaps),
        request_ms=spread_ms([reply.ended - reply.sent for reply in good]),
        client_cpu=cpu_seconds / seconds,
    )


def spread_ms(seconds: list[float]) -> Spread | None:
    values = 1000 * np.array(seconds)
    return Spread(float(values.mean()), *np.percentile(values, [50, 90, 95, 99, 100]).tolist()) if seconds else None
