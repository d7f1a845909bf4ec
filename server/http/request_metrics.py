"""Counts of whole requests, on a server and on a router. No client can make the number of series grow without end."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, Metric

from .record import Record

METHODS = ("GET", "HEAD", "POST", "DELETE", "OPTIONS")
# These start at 0, or Prometheus would not see the first of each as a rise.
ERRORS = (400, 401, 403, 404, 408, 413, 429, 499, 500, 503)
MOST_ACCOUNTS = 1000
TOKENS = {
    "prompt": "Prompt tokens of an account's requests",
    "cached": "Those that were found in the cache",
    "generation": "Tokens generated for them",
}


class RequestMetrics:
    def __init__(self, by_account: bool) -> None:
        self._by_account, self._accounts = by_account, dict[str, Counter[str]]()
        self._requests, self._errors = Counter[tuple[str, str, str]](), Counter[int](dict.fromkeys(ERRORS, 0))

    def count(self, record: Record, account: str | None) -> None:
        own = record.summary
        if record.is_http:
            method = record.method if record.method in METHODS else "other"
            self._requests[record.handler or "none", method, f"{record.status // 100}xx"] += 1
            if record.outcome >= 400:
                self._errors[record.outcome] += 1
        if self._by_account and own.first_token_seconds is not None:
            account = account or "anonymous"
            if account not in self._accounts and len(self._accounts) >= MOST_ACCOUNTS:
                account = "others/"  # no account's name has a slash
            tokens = self._accounts.setdefault(account, Counter())
            tokens["prompt"] += own.prompt_tokens or 0
            tokens["cached"] += own.cached_tokens or 0
            tokens["generation"] += (own.output_tokens or 0) - record.more.get("replayed_tokens", 0)

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily("http_requests", "Responses", labels=["handler", "method", "status"])
        for labels, count in self._requests.items():
            requests.add_metric(labels, count)
        errors = CounterMetricFamily("ascua:http_errors", "Errors, in streams too", labels=["status"])
        for status, count in self._errors.items():
            errors.add_metric([str(status)], count)
        yield from (requests, errors)
        for kind, meaning in TOKENS.items() if self._by_account else ():
            family = CounterMetricFamily(f"ascua:account_{kind}_tokens", meaning, labels=["account"])
            for account, tokens in self._accounts.items():
                family.add_metric([account], tokens[kind])
            yield family
