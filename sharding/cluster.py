"""Which hosts make up a replica, from flags, Slurm or Kubernetes. Imports no JAX."""

import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass

DEFAULT_PORT = 29500
SECRET_VARIABLE = "ASCUA_CLUSTER_SECRET"


@dataclass(frozen=True)
class Cluster:
    coordinator: str  # HOST:PORT, where host 0 listens for the others
    hosts: int
    host_index: int

    def __post_init__(self) -> None:
        match = re.fullmatch(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):([0-9]{1,5})", self.coordinator)
        if not match or not 0 < int(match[2]) < 2**16:
            raise ValueError(f"--coordinator must be HOST:PORT, not {self.coordinator!r}")
        if not 0 <= self.host_index < self.hosts:
            raise ValueError(f"--host-index must be from 0 to {self.hosts - 1}, not {self.host_index}")

    @property
    def leader(self) -> str:
        return self.coordinator.rpartition(":")[0]

    @property
    def port(self) -> int:
        return int(self.coordinator.rpartition(":")[2])

    @property
    def is_ipv6(self) -> bool:
        """A name counts as IPv4 unless it has only IPv6 addresses."""
        try:
            return all(family == socket.AF_INET6 for family, *_ in socket.getaddrinfo(self.leader.strip("[]"), None))
        except OSError:  # Kubernetes names a pod only once it runs
            return False


def find_cluster(
    coordinator: str | None, hosts: int | None, host_index: int | None, variables: Mapping[str, str]
) -> Cluster | None:
    """What is given overrides what a launcher's variables say. None is a host on its own."""
    if hosts == 1 and not host_index:
        return None
    is_complete = None not in (coordinator, hosts, host_index)
    found = None if is_complete else _leader_worker_set(variables) or _slurm(variables)
    if found:
        coordinator, hosts = coordinator or found.coordinator, hosts or found.hosts
        host_index = found.host_index if host_index is None else host_index
    if coordinator is None and hosts is None and not host_index:
        return None
    if coordinator is None or hosts is None or host_index is None:
        given = {"--coordinator": coordinator, "--hosts": hosts, "--host-index": host_index}
        raise ValueError(f"a cluster also needs {' and '.join(flag for flag in given if given[flag] is None)}")
    return Cluster(coordinator, hosts, host_index)


def read_secret(variables: Mapping[str, str]) -> bytes:
    if not (secret := variables.get(SECRET_VARIABLE, "").strip()):  # a secret made from a file ends in a newline
        raise ValueError(
            f"every host, pool and their router need the same {SECRET_VARIABLE}; make one with `openssl rand -hex 32`"
        )
    return secret.encode(errors="surrogateescape")


def _leader_worker_set(variables: Mapping[str, str]) -> Cluster | None:
    if "LWS_LEADER_ADDRESS" not in variables or (hosts := _number(variables, "LWS_GROUP_SIZE")) == 1:
        return None
    return Cluster(f"{variables['LWS_LEADER_ADDRESS']}:{DEFAULT_PORT}", hosts, _number(variables, "LWS_WORKER_INDEX"))


def _slurm(variables: Mapping[str, str]) -> Cluster | None:
    """Only srun sets the step's variables, so a batch script's own shell is not taken for a cluster."""
    if "SLURM_STEP_NODELIST" not in variables:
        return None
    tasks = _number(variables, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", otherwise=1)
    if tasks == 1:
        return None
    nodes = _number(variables, "SLURM_STEP_NUM_NODES", "SLURM_NNODES", otherwise=tasks)
    if tasks != nodes:
        raise ValueError(
            f"Slurm started {tasks} tasks on {nodes} nodes, but one task takes all the GPUs of its node: "
            "use --ntasks-per-node=1, or --hosts 1 for replicas that stand alone"
        )
    first = re.sub(r"\[(\d+)[^]]*\]", r"\1", variables["SLURM_STEP_NODELIST"]).partition(",")[0]  # gpu[07-09],big
    port = 61440 + _number(variables, "SLURM_JOB_ID") % 4096  # JAX's choice, so firewalls may know it
    return Cluster(f"{first}:{port}", tasks, _number(variables, "SLURM_PROCID"))


def _number(variables: Mapping[str, str], *names: str, otherwise: int | None = None) -> int:
    name = next((name for name in names if name in variables), names[-1])
    if name not in variables and otherwise is not None:
        return otherwise
    if not variables.get(name, "").isdecimal():
        raise ValueError(f"the launcher's {name} must be a whole number, not {variables.get(name)!r}")
    return int(variables[name])
