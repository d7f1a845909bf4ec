"""Programs that are written for one device, and run on every device of a mesh.

Each array that such a program keeps or returns is its devices' own arrays, end to end along the first axis. So a fused,
reordered or padded matrix needs no meaning as a whole, and XLA is never asked to move one.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from .mesh import Mesh
from .split import EVERY_AXIS

GPU_OPTIONS: dict[str, Any] = {
    # The pool fills memory on purpose. XLA would take that for pressure, and repeat work and collectives to save some.
    "xla_disable_hlo_passes": "rematerialization",
    "xla_enable_command_buffers_during_profiling": True,  # or a trace would show a step without its CUDA graphs
    "xla_gpu_allow_ragged_all_to_all_nccl_send_recv_fallback": True,  # XLA's own kernel does not reach other hosts
}
_IN_GRAPHS = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE,COLLECTIVES"
if jax.__version_info__ >= (0, 12):
    _IN_GRAPHS += ",COLLECTIVES_KERNEL"
else:  # XLA's own all-reduce cannot enter a graph. So NCCL does them, and outside graphs too, to give the same sums.
    GPU_OPTIONS["xla_gpu_experimental_use_collective_kernels"] = ""
# These make a whole program one CUDA graph. By itself, XLA leaves loops and collectives to the host.
GRAPH_OPTIONS: dict[str, Any] = {
    "xla_gpu_enable_command_buffer": _IN_GRAPHS,
    "xla_gpu_command_buffer_unroll_loops": True,  # those of a known length; others become conditional nodes
    "xla_gpu_graph_min_graph_size": 2,
}


class Devices:
    def __init__(self, devices: Sequence[Any], dp: int = 1) -> None:
        """`devices` are in the mesh's order."""
        self.all = list(devices)
        self._mesh = jax.sharding.Mesh(np.array(self.all).reshape(dp, -1), EVERY_AXIS)
        self.each = NamedSharding(self._mesh, PartitionSpec(EVERY_AXIS))
        self.same = NamedSharding(self._mesh, PartitionSpec())  # of what the host uploads
        # For an argument that a device must be given, but does not read. They are shared, so never donate them.
        self.zeros = functools.cache(lambda device, shape, dtype: jax.device_put(np.zeros(shape, dtype), device))

    @functools.cached_property
    def local(self) -> dict[int, Any]:
        """This host's devices, by their numbers in the mesh."""
        return {number: each for number, each in enumerate(self.all) if each.process_index == jax.process_index()}

    def shapes(self, tree: Any) -> Any:
        """From the shapes of one device's arrays, those of the whole."""

        def whole(leaf: Any) -> jax.ShapeDtypeStruct:
            shape = len(self.all) * leaf.shape[0], *leaf.shape[1:]
            return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=self.each)

        return jax.tree.map(whole, tree)

    def upload(self, arrays: Iterable[Any]) -> jax.Array:
        """Sends each of this host's devices an array of its own."""
        return self.join(jax.device_put(list(arrays), list(self.local.values())))

    def adopt(self, array: jax.Array) -> jax.Array:
        """What this host's devices have of another array, as their part of the whole. Nothing is copied."""
        return self.join([shard.data for shard in array.addressable_shards if shard.device in self.local.values()])

    def jit(
        self,
        function: Callable[..., Any],
        *,
        donated: int = 0,
        uploaded: Sequence[bool] | None = None,
        graph: bool = False,
    ) -> Any:
        """The first few arguments are donated. Those marked in `uploaded` reach every device whole."""
        shardings = self.each if uploaded is None else tuple(self.same if flag else self.each for flag in uploaded)
        if len(self.all) > 1:
            specs = jax.tree.map(lambda sharding: sharding.spec, shardings)
            function = jax.shard_map(
                function, mesh=self._mesh, in_specs=specs, out_specs=self.each.spec, check_vma=False
            )
        options = None if self.all[0].platform == "cpu" else GPU_OPTIONS | (GRAPH_OPTIONS if graph else {})
        arguments = {"in_shardings": shardings, "out_shardings": self.each, "donate_argnums": tuple(range(donated))}
        return jax.jit(function, compiler_options=options, **arguments)

    def join(self, arrays: Sequence[jax.Array]) -> jax.Array:
        """One for each of this host's devices."""
        shape = len(self.all) * len(arrays[0]), *arrays[0].shape[1:]
        return jax.make_array_from_single_device_arrays(shape, self.each, arrays)


def devices_of_stages(devices: Sequence[Any], mesh: Mesh) -> list[Devices]:
    """The last stage has the first of them, so that the leader can read what it draws."""
    size = len(devices) // mesh.pp
    return [Devices(devices[first : first + size], mesh.dp) for first in reversed(range(0, len(devices), size))]
