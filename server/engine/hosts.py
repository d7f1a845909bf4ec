"""The hosts of one replica. Host 0 leads: it alone decides, and the others run its plans."""

import logging
import os
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import jax

from ...sharding.cluster import find_cluster, read_secret
from .options import Options
from .plan import StepPlan

log = logging.getLogger(__name__)

DISMISSED, DRAIN = "dismissed", "drain"


def give_up(reason: str) -> NoReturn:
    """Ends the process from any thread: the main one may be stuck in a collective."""
    log.error("Stopping: %s", reason)
    os._exit(1)


class Hosts:
    """A host on its own is a replica too, and all of this then does nothing."""

    def __init__(self, options: Options, on_loss: Callable[[str], Any] = give_up) -> None:
        self._channel, self._silence_seconds = None, options.host_timeout
        self.address = "127.0.0.1"
        cluster = find_cluster(options.coordinator, options.hosts, options.host_index, {})
        self.count, self.index = (cluster.hosts, cluster.host_index) if cluster else (1, 0)
        if cluster:
            from ...sharding.channel import Channel  # a bare GPU machine need not have ZeroMQ

            secret = read_secret(os.environ)
            log.info("Host %d of %d, meeting the others at %s", self.index, self.count, cluster.coordinator)
            self._channel = Channel(cluster, secret, options.join_timeout, options.host_timeout, on_loss)

    def start_jax(self) -> None:
        if self._channel:
            from ...sharding.distributed import start_jax

            self.address = start_jax(self._channel, self._silence_seconds)

    def exchange(self, value: Any) -> list[Any]:
        """Every host's value, once all have given theirs."""
        return self._channel.exchange(value) if self._channel else [value]

    def agree(self, settings: Mapping[str, Any]) -> None:
        """Raises on every host if any has other settings than the leader."""
        leader, *followers = self.exchange({name: str(value) for name, value in settings.items()})
        differences = [
            f"{name}: {value[:200]} on host 0, but {str(theirs.get(name))[:200]} on host {index}"
            for index, theirs in enumerate(followers, 1)
            for name, value in leader.items()
            if theirs.get(name) != value
        ]
        if differences:
            self.leave()
            raise ValueError(f"the hosts differ in {'; and in '.join(differences[:8])}")

    def send_plan(self, plan: StepPlan) -> None:
        if self._channel:
            self._channel.send(plan.for_followers())

    def follow(self, start: Callable[[StepPlan], Callable[[], Any]], wants_drain: Callable[[], bool]) -> None:
        """Runs the leader's plans until it has no more."""
        assert self._channel
        running, steps, has_asked = None, 0, False
        while (message := self._channel.receive(0.1, StepPlan | str)) != DISMISSED:
            previous, running = running, start(message) if message else None
            steps += bool(message)
            if previous:
                previous()  # or a step that failed here would leave the others waiting for ever
            if wants_drain() and not has_asked:
                has_asked = True
                self._channel.send(DRAIN)
        if running:
            running()
        log.info("Dismissed by the leader after %d steps", steps)
        self.disband()

    def is_drain_wanted(self) -> bool:
        """Whether a follower has just been told to stop. It cannot, until the leader has finished."""
        return bool(self._channel) and self._channel.receive(0, str) == DRAIN

    def dismiss(self) -> None:
        """The leader's last word."""
        if self._channel:
            self._channel.send(DISMISSED)
        self.disband()

    def disband(self) -> None:
        """Every host calls it, after its last step."""
        if self._channel:
            self.exchange(None)
            self.leave()
            jax.distributed.shutdown()

    def leave(self) -> None:
        if self._channel:
            self._channel.close()
            self._channel = None
