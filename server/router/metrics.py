"""The router's Prometheus metrics. Tokens and latencies are the replicas' to report."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from .pool import Pool
from .relay import Fleet
from .replica import Outcome


@dataclass
class Metrics:
    pools: list[Pool]
    fleet: Fleet
    is_ready: bool

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("ascua:router_ready", "Whether the router takes new requests", self.is_ready)
        replicas = [replica for pool in self.pools for replica in pool.replicas.values()]
        ready = [replica for pool in self.pools for replica in pool.ready]
        for name, meaning, read in [
            ("replica_ready", "Whether it takes new requests", lambda replica: replica in ready),
            ("replica_load", "The load that placement goes by", lambda replica: replica.load),
            ("open_requests", "Requests that this router has there", lambda replica: replica.open_requests),
        ]:
            gauge = GaugeMetricFamily(f"ascua:router_{name}", meaning, labels=["replica"])
            for replica in replicas:
                gauge.add_metric([replica.address], read(replica))
            yield gauge
        attempts = CounterMetricFamily("ascua:router_attempts", "Requests sent there", labels=["replica", "outcome"])
        for replica in replicas:
            for outcome in get_args(Outcome):
                attempts.add_metric([replica.address, outcome], replica.outcomes[outcome])
        yield attempts
        meaning = "Streams that had to go on elsewhere"
        migrations = CounterMetricFamily("ascua:router_migrations", meaning, labels=["cause", "outcome"])
        for labels in itertools.product(["failure", "drain"], ["moved", "not_moved"]):
            migrations.add_metric(labels, self.fleet.migrations[labels])
        yield migrations
        meaning = "Requests given up because two replicas failed while they held them"
        yield CounterMetricFamily("ascua:router_barred_requests", meaning, self.fleet.barred)
