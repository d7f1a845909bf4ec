"""Starts `jax.distributed` among hosts that a channel has already brought together."""

import os
import socket

import jax
import jax.extend.backend

from .channel import LOOPBACK, Channel


def start_jax(channel: Channel, silence_seconds: float) -> str:
    """Before JAX has looked at a device. Gives the address that other hosts reach this one at."""
    cluster, family = channel.cluster, socket.AF_INET6 if channel.cluster.is_ipv6 else socket.AF_INET
    with socket.create_server(("", 0), family=family) as spare:
        port = spare.getsockname()[1]
    port = channel.exchange(port)[0]
    # It would share out tuning, and so wait for ever for a host that found the program in its cache.
    os.environ["XLA_FLAGS"] = f"--xla_gpu_shard_autotuning=false {os.environ.get('XLA_FLAGS', '')}"
    _bypass_proxy(cluster.leader.strip("[]"))
    jax.config.update("jax_enable_preemption_service", False)  # or it takes SIGTERM for itself
    # gloo pairs messages by their program's fingerprint, which would cover the path and stack that each host traced in.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    jax.distributed.initialize(
        f"{cluster.leader}:{port}",
        cluster.hosts,
        cluster.host_index,
        cluster_detection_method="deactivate",  # under Slurm it would take only the first GPU
        coordinator_bind_address=f"{LOOPBACK.get(cluster.leader, '[::]')}:{port}",
        heartbeat_timeout_seconds=max(100, int(2 * silence_seconds)),  # the channel speaks first, and more clearly
        shutdown_timeout_seconds=max(1, int(silence_seconds)),
    )
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((cluster.leader.strip("[]"), cluster.port))  # sends nothing, but finds the route
        address = probe.getsockname()[0]
    # A leader's own name may mean loopback to itself, so it takes the address that host 1 knows it by.
    seen = socket.getaddrinfo(cluster.leader.strip("[]"), None, family)[0][4][0]
    seen = channel.exchange(seen)[1]
    _use_gloo_at(address := address if cluster.host_index else seen)
    return address


def _bypass_proxy(host: str) -> None:
    """gRPC would ask `https_proxy` for the coordinator, and wait. Downloads still use the proxy."""
    others = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy")  # noqa: SIM112  # as gRPC reads them
    os.environ["no_grpc_proxy"] = f"{others},{host}" if others else host  # noqa: SIM112


def _use_gloo_at(address: str) -> None:
    """For CPUs. JAX has no setting for this, and offers its peers whatever the host's name resolves to."""
    from jax._src import distributed, xla_bridge
    from jaxlib import _jax  # pyright: ignore[reportAttributeAccessIssue]

    def make_client() -> object:
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(distributed.global_state.client, address))

    jax.extend.backend.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)  # pyright: ignore
