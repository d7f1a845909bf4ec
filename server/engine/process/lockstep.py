"""For trials, in which every host runs a scheduler of its own, and so needs every result."""

from collections.abc import Callable

import jax
import numpy as np

from ..hosts import Hosts
from ..plan import Ranked, StepPlan, StepResult
from ..runner.pipeline import Pipeline
from ..runner.runner import Runner


class Lockstep:
    """A device. In a pipeline only the leader is sure to have results, so it sends them to the others."""

    def __init__(self, runner: Runner | Pipeline, hosts: Hosts) -> None:
        self._runner, self._hosts = runner, hosts

    def start(self, plan: StepPlan) -> Callable[[], StepResult]:
        wait = self._runner.start(plan)
        return lambda: self.share(wait())

    def share(self, result: StepResult) -> StepResult:
        if self._runner.limits.stages == 1 or self._hosts.count == 1:
            return result
        own = None if self._hosts.index else jax.tree.map(np.ndarray.tolist, result[:4])
        tags_match, sampled, ranked, scored = self._hosts.exchange(own)[0]
        return result._replace(
            tags_match=tags_match and np.array(tags_match),
            sampled=sampled and np.array(sampled),
            ranked=ranked and Ranked._make(map(np.array, ranked)),
            scored=[Ranked._make(map(np.array, each)) for each in scored],
        )
