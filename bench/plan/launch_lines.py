"""The commands that start a layout, on hosts named host0, host1 and so on."""

import shlex
from typing import Any

from ...server.engine.options import DRAFTERS, Options, flag

Json = dict[str, Any]

FIRST_PORT, COORDINATOR_PORT = 8001, 29500
CHOSEN = ("mesh", "dispatch", "max_running", "max_step_tokens", "role", "speculate", "draft_tokens")


def launch_lines(model: str, servers: list[Json], per_host: int, given: Json, drafter: str) -> list[Json]:
    """`given` has the engine's flags as the user gave them, and `drafter` is --speculate's value for any drafts."""
    kept = {name: value for name, value in given.items() if name not in CHOSEN and value != getattr(Options, name)}
    replicas = [each for each in sorted(servers, key=lambda each: -each["gpus"]) for _ in range(each["count"])]
    lines, routes, first = [], [], 0
    for each in replicas:
        (host, place), hosts = divmod(first, per_host), -(-each["gpus"] // per_host)
        flags, first = kept | _flags(each, drafter), first + each["gpus"]
        if len(replicas) > 1:
            flags |= {"host": f"host{host}", "port": FIRST_PORT + place}
            routes += flag(each["role"].replace("both", "replica")), f"http://host{host}:{FIRST_PORT + place}"
        own = ",".join(map(str, range(place, place + each["gpus"])))
        start = [f"CUDA_VISIBLE_DEVICES={own}"] * (each["gpus"] < per_host)
        for index in range(hosts):
            cluster = {"coordinator": f"host{host}:{COORDINATOR_PORT}", "hosts": hosts, "host_index": index}
            address = {"host": f"host{host + index}"} if "host" in flags else {}
            words = _words(flags | address | (cluster if hosts > 1 else {}))
            lines.append((host + index, [*start, "ascua", "serve", model, *words]))
    lines += [(0, ["ascua", "router", *routes])] * bool(routes)
    return [{"host": f"host{host}", "command": shlex.join(words)} for host, words in lines]


def secrets_of(servers: list[Json], per_host: int) -> list[str]:
    """The variables that all those commands must share."""
    is_joined = len(servers) > 1 or servers[0]["gpus"] > per_host
    return ["ASCUA_API_KEY"] * (sum(each["count"] for each in servers) > 1) + ["ASCUA_CLUSTER_SECRET"] * is_joined


def _flags(servers: Json, drafter: str) -> Json:
    role, drafts = servers["role"], servers["drafts"]
    flags = {name: servers[name] for name in CHOSEN if name in servers and servers[name] != "both"}
    has_head = drafter == "mtp" or drafter not in DRAFTERS
    if not drafts or (role == "prefill" and not has_head):
        return flags | {"speculate": "off"}
    return flags | {"speculate": drafter} | ({} if role == "prefill" else {"draft_tokens": drafts})


def _words(flags: Json) -> list[str]:
    return [word for name, value in flags.items() for word in [flag(name), str(value)][: 2 - (value is True)]]
