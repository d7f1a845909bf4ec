"""The requests that a plan is for, reduced to the few means that its estimates need."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..load.trace import count_reusable, read_trace, scale_trace


@dataclass(frozen=True)
class Workload:
    input_tokens: float
    output_tokens: float
    new_tokens: float  # of the input, those that no cache has
    prefill_context: float  # that the average one of those sees
    decode_context: float  # and the average token of a reply
    held_tokens: float  # that a stream has pages for by its end
    longest_tokens: int  # of any request

    @staticmethod
    def of_lengths(input_tokens: int, output_tokens: int, cache_hit_rate: float = 0) -> "Workload":
        inputs = np.array([input_tokens])
        return _summarise(inputs, np.array([output_tokens]), cache_hit_rate * inputs)

    @staticmethod
    def of_trace(path: Path, context: int, cache_hit_rate: float | None = None) -> "Workload":
        """Requests are cut to the `context`. Without a hit rate, a cache keeps all that they share."""
        trace = scale_trace(read_trace(path), context=context)
        inputs, outputs = np.array([(each.input_tokens, each.output_tokens) for each in trace]).T
        cached = np.array(list(count_reusable(trace))) if cache_hit_rate is None else cache_hit_rate * inputs
        return _summarise(inputs, outputs, cached)

    @property
    def cache_hit_rate(self) -> float:
        return 1 - self.new_tokens / self.input_tokens


def _summarise(inputs: np.ndarray, outputs: np.ndarray, cached: np.ndarray) -> Workload:
    """A request counts in prefill by its new tokens, and among the streams by the length of its reply."""
    new = np.maximum(inputs - cached, 1)
    return Workload(
        input_tokens=float(inputs.mean()),
        output_tokens=float(outputs.mean()),
        new_tokens=float(new.mean()),
        prefill_context=float(np.average(inputs - new / 2, weights=new)),
        decode_context=float(np.average(inputs + outputs / 2, weights=outputs)),
        held_tokens=float(np.average(inputs + outputs, weights=outputs)),
        longest_tokens=int((inputs + outputs).max()),
    )
