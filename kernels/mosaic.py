"""What the Hopper kernels share: their launch, shared-memory rings, gathers, ragged stores and bit tricks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import llvm

SMS = 132  # of an H100 SXM or an H200
SHARED_BYTES = 226 * 1024  # for one block's buffers; the last KiB is left to barriers and alignment
WGMMA_ROWS = 64
ROW_MAJOR_ELEMENTS = 128 * 8  # in one tile of `row_major`

# An e4m3 number whose sign and other seven bits are moved to these places is a bfloat16 that is FP8_GAIN times too
# small, subnormals included. The conversion instructions would go through float16 and float32, at twice the cost.
FP8_SIGN, FP8_MAGNITUDE, FP8_GAIN = 0x8000, 0x07F0, 2.0**120
BYTE_GAIN = 2.0**133  # likewise, the bits of a number below 256 are a bfloat16 that is this many times too small

Ref = Any  # Pallas gives its references no public type
Layout = Any
Interpret = Any  # plgpu.InterpretGPUParams, or None to compile
Index = jax.Array | int
_Tiling: Any = plgpu.TilingTransform  # pyright takes these two for abstract classes
_Swizzle: Any = plgpu.SwizzleTransform
_ACCESS: Any = {"write": False} if hasattr(plgpu.RefType, "write") else {}  # jax 0.11 does not ask
READ_ONLY = plgpu.RefType(**_ACCESS)  # an argument of inline code


def launch(
    body: Callable[..., None],
    name: str,
    blocks: int,
    warpgroups: int,
    *,
    interpret: Interpret,
    cluster: int = 1,
    sums_rows: bool = False,
    **options: Any,
) -> Callable[..., Any]:
    """A kernel whose body finds its place with `block_index` and `warpgroup_index`.

    It is launched, and sets up its barriers, while the kernel before it still runs. Its body waits for that one.
    With `sums_rows` it may sum across warps, but has one warpgroup and no index for it.
    """

    def run(*refs: Any) -> None:
        if not interpret:
            plgpu.griddepcontrol_wait()
            plgpu.griddepcontrol_launch_dependents()
        body(*refs)

    params = plgpu.CompilerParams(
        lowering_semantics=plgpu.LoweringSemantics.Lane,  # layouts are as written, not inferred
        reduction_scratch_bytes=2048 * sums_rows,  # or no reduction crosses warps
        approx_math=True,
    )
    mesh: dict[str, Any] = {"grid": (blocks // cluster,), "grid_names": ("grid",)}
    mesh |= {} if sums_rows else {"num_threads": warpgroups, "thread_name": "warpgroup"}
    mesh |= {"cluster": (cluster,), "cluster_names": ("cluster",)} if cluster > 1 else {}
    return plgpu.kernel(run, kernel_name=name, compiler_params=params, interpret=interpret, **mesh, **options)


def block_index(cluster: int = 1) -> jax.Array:
    """The blocks of a cluster are neighbours."""
    return lax.axis_index("grid") * cluster + lax.axis_index("cluster") if cluster > 1 else lax.axis_index("grid")


def cluster_barrier(warpgroups: int, count: int) -> Any:
    """Barriers at which so many warpgroups of each block of the cluster arrive."""
    return plgpu.ClusterBarrier(collective_axes=("cluster",), num_arrivals=warpgroups, num_barriers=count)


warpgroup_index = functools.partial(lax.axis_index, "warpgroup")


def divide(dividend: Index, divisor: Index) -> tuple[jax.Array, jax.Array]:
    """divmod without its corrections for negative numbers."""
    return lax.div(dividend, divisor), lax.rem(dividend, divisor)


def operand_buffer(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Shared memory that wgmma and ldmatrix read without bank conflicts. Copies must start at a multiple of 8 rows."""
    itemsize = jnp.dtype(dtype).itemsize
    swizzle = min(shape[-1] * itemsize, 128)
    if swizzle == 16:
        return plgpu.SMEM(shape, dtype)
    return plgpu.SMEM(shape, dtype, transforms=(_Tiling((8, swizzle // itemsize)), _Swizzle(swizzle)))


def result_buffer(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Shared memory for `store_rows`. It is not tiled, so that a copy may start at any row."""
    can_swizzle = shape[-1] * jnp.dtype(dtype).itemsize == 128
    return plgpu.SMEM(shape, dtype, transforms=(_Swizzle(128),) if can_swizzle else ())


def load(source: Ref, layout: Layout) -> jax.Array:
    """It may meet bank conflicts, or read global memory."""
    return plgpu.load(source, layout=layout, optimized=False)


def store(target: Ref, values: jax.Array, conflict_free: bool) -> None:
    """With `conflict_free`, a store that would meet bank conflicts does not compile."""
    if conflict_free or not hasattr(plgpu, "store"):  # jax 0.11 has none, and checks only tiled buffers
        target[...] = values
    else:
        plgpu.store(target, values, optimized=False)


def store_rows(
    copies: Sequence[tuple[Ref, Ref]], source_row: Index, target_row: Index, count: jax.Array, multiple: int = 1
) -> None:
    """Starts to copy `count` rows from shared to global memory, for each (source, target).

    The size of a TMA copy is fixed at compile time, so there is one for each bit that is set in `count`. It and both
    first rows are multiples of `multiple`, which is a power of two.
    """

    def copy(size: int) -> None:
        offset = count & -(2 * size)
        source_rows, target_rows = (aligned(row + offset, size, multiple) for row in (source_row, target_row))
        for source, target in copies:
            plgpu.copy_smem_to_gmem(source.at[source_rows], target.at[target_rows])

    plgpu.commit_smem()
    for bit in range(multiple.bit_length() - 1, copies[0][0].shape[0].bit_length()):
        pl.when(count & (1 << bit) != 0)(functools.partial(copy, 1 << bit))


def aligned(first: jax.Array, count: int, multiple: int) -> pl.Slice:
    return pl.ds(pl.multiple_of(first, multiple) if multiple > 1 else first, count)


class Ring(NamedTuple):
    """Hands buffers round from one producer to its consumers. Each of them counts steps from 0 and skips none."""

    filled: Ref  # a barrier for each stage
    freed: Ref

    @classmethod
    def allocate(cls, stages: int, writes: int, consumers: int) -> "Ring":
        """A stage is filled by `writes` copies or calls of `publish`."""
        return cls(*(plgpu.Barrier(num_arrivals=count, num_barriers=stages) for count in (writes, consumers)))

    def stage(self, step: Index) -> jax.Array:
        return lax.rem(step, self.filled.shape[0])

    def claim(self, step: Index) -> jax.Array:
        """Waits until the stage may be overwritten."""
        stage = self.stage(step)
        pl.when(step >= self.filled.shape[0])(lambda: plgpu.barrier_wait(self.freed.at[stage]))
        return stage

    def fill(self, step: Index, copies: Sequence[tuple[Ref, Ref]]) -> None:
        """Starts to copy each (source in global memory, target in this step's stage) once the stage is free."""
        barrier = self.filled.at[self.claim(step)]
        plgpu.commit_smem()  # orders the consumers' ordinary loads before the TMA's writes
        for source, target in copies:
            plgpu.copy_gmem_to_smem(source, target, barrier)

    def publish(self, step: Index) -> None:
        plgpu.barrier_arrive(self.filled.at[self.stage(step)])

    def wait(self, step: Index) -> jax.Array:
        stage = self.stage(step)
        plgpu.barrier_wait(self.filled.at[stage])
        return stage

    def release(self, step: Index) -> None:
        plgpu.barrier_arrive(self.freed.at[self.stage(step)])


def row_major(columns: int) -> Layout:
    """Gives each thread 8 neighbouring elements of rows that are 64 or 128 wide, for 16-byte accesses."""
    rows = ROW_MAJOR_ELEMENTS // columns
    tiling = plgpu.Tiling(((rows, columns), (rows // 4, columns), (8,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)


def full(shape: tuple[int, ...], value: float, layout: Layout) -> jax.Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def spread(values: jax.Array, shape: tuple[int, ...], layout: Layout) -> jax.Array:
    """One value for each row, repeated along it."""
    return plgpu.layout_cast(lax.broadcast_in_dim(values, shape, (0,)), layout)


def across(values: jax.Array, shape: tuple[int, ...], layout: Layout) -> jax.Array:
    """One value for each column, repeated down it."""
    return plgpu.layout_cast(lax.broadcast_in_dim(values, shape, (1,)), layout)


def multiply_add(start: jax.Array, left: jax.Array | Ref, right: Ref) -> Any:
    """start + left @ right. It waits for every wgmma of this warpgroup, so their operands may then be overwritten."""

    def accumulate(total: Ref) -> None:
        # One instruction must fit in the registers that a thread had at launch, however many it has taken since.
        width = min(total.shape[1], 128)
        for column in range(0, total.shape[1], width):
            plgpu.wgmma(total.at[:, column : column + width], left, right.at[:, column : column + width])

    return pl.run_state(accumulate)(plgpu.ACC.init(start))


GATHERED = row_major(64)
PLACES = GATHERED.reduce(1)
_BAND = ROW_MAJOR_ELEMENTS // 64  # rows, of which each thread has a part of exactly one


def gather(table: Ref, places: jax.Array, interpret: Interpret) -> jax.Array:
    """table[places] from global memory, by plain loads. Rows come in the layout GATHERED, and numbers in PLACES."""
    if interpret:
        return table[...].at[places].get(mode="fill", wrap_negative_indices=False)

    def load_band(place: jax.Array) -> jax.Array:
        if len(table.shape) == 1:
            return plgpu.layout_cast(jnp.full(_BAND, table[place]), PLACES)
        row = plgpu.load(table.at[place], layout=GATHERED.reduce(0), optimized=False)
        return plgpu.layout_cast(lax.broadcast_in_dim(row, (_BAND, len(row)), (1,)), GATHERED)

    return jnp.concatenate([load_band(place) for place in _own_places(places)])


def prefetch(table: Ref, places: jax.Array, interpret: Interpret) -> None:
    """Starts to bring the rows table[places] into L2, 64 bytes for each request."""
    if interpret:
        return
    row_bytes = int(np.prod(table.shape[1:])) * table.dtype.itemsize

    def prefetch_row(_: Any, row: Any) -> None:
        i8, i32 = (ir.IntegerType.get_signless(width) for width in (8, 32))
        span = min(row_bytes, 8 * 64)  # eight threads share a row
        offset = arith.remui(arith.muli(mgpu.thread_idx(), mgpu.c(64, i32)), mgpu.c(span, i32))
        address = mgpu.utils.getelementptr(mgpu.utils.memref_ptr(row), [offset], i8)
        for skip in range(0, row_bytes, span):
            mgpu.utils.inline_ptx(f"prefetch.L2 [$0 + {skip}];", address)

    for place in _own_places(places):
        plgpu.inline_mgpu(arg_types=(READ_ONLY,))(prefetch_row)(table.at[pl.ds(place, 1)])


def _own_places(places: jax.Array) -> list[jax.Array]:
    """The place of this thread's row in each band, as a scalar.

    Pallas indexes only by scalars, which it takes to be equal in all threads. But each thread works out its own
    address, so with these a band of different rows loads as if it were one row.
    """
    scalar = plgpu.ShapeDtypeStruct((), jnp.dtype(jnp.int32), plgpu.Layout.WG_SPLAT(()))

    def own_place(_: Any, band: Any) -> Any:
        (register,) = band.registers.flat
        return mgpu.FragmentedArray.splat(vector.extract(register, [], [0]), (), is_signed=True)

    inline = plgpu.inline_mgpu(arg_types=(PLACES,), return_type=scalar)(own_place)
    return [inline(places[row : row + _BAND]) for row in range(0, len(places), _BAND)]


# Pallas has no bitcast between widths, and without one each function below takes three or four instructions for a
# register where one will do. As with `gather`, the interpreter runs an equivalent in their place.


def shift_pairs(halves: jax.Array, bits: int, layout: Layout, interpret: Interpret) -> jax.Array:
    """Shifts uint16 values left, or right if `bits` is negative. The caller masks what crosses between neighbours."""
    if bits == 0:
        return halves
    if interpret:
        words = lax.bitcast_convert_type(halves.reshape(len(halves), -1, 2), jnp.uint32)
        return lax.bitcast_convert_type(words << bits if bits > 0 else words >> -bits, jnp.uint16).reshape(halves.shape)
    shift = arith.shli if bits > 0 else arith.shrui
    return _map_words(halves, layout, lambda word: [shift(word, mgpu.c(abs(bits), word.type))])


def sign_extend(octets: jax.Array, layout: Layout, interpret: Interpret) -> jax.Array:
    """uint8 values as uint16, each with its top bit copied through the high byte."""
    if interpret:
        return octets.astype(jnp.int8).astype(jnp.uint16)
    # Each digit picks a byte, from the right. With 8 added it picks eight copies of that byte's top bit.
    picks = (0x9180, 0xB3A2)
    return _map_words(octets, layout, lambda word: [mgpu.utils.prmt(word, word, mgpu.c(p, word.type)) for p in picks])


def scale_bytes(
    octets: jax.Array, factors: jax.Array, offsets: jax.Array, layout: Layout, interpret: Interpret
) -> jax.Array:
    """octets / BYTE_GAIN * factors + offsets in bfloat16, rounded once, for uint16 values below 256."""
    if interpret:  # a CPU takes subnormal numbers for 0
        units = lax.optimization_barrier(factors.astype(jnp.float32) / FP8_GAIN) * (FP8_GAIN / BYTE_GAIN)
        return (octets * units + offsets).astype(jnp.bfloat16)
    result = plgpu.ShapeDtypeStruct(octets.shape, jnp.dtype(jnp.bfloat16), layout)
    inline = plgpu.inline_mgpu(arg_types=(layout,) * 3, return_type=result)
    fused = inline(lambda _, first, *others: first._pointwise(llvm.intr_fma, *others))  # math.fma widens
    return fused(lax.bitcast_convert_type(octets, jnp.bfloat16), factors, offsets)


def as_fp8(halves: jax.Array, interpret: Interpret) -> jax.Array:
    """[64, N] uint16 in the layout WGMMA as [64, 2N] e4m3 in WGMMA_8BIT. Every thread already has its own bytes."""
    shape = len(halves), 2 * halves.shape[1]
    if interpret:
        return lax.bitcast_convert_type(halves, jnp.float8_e4m3fn).reshape(shape)

    def rename(_: Any, fragments: Any) -> Any:
        four = ir.VectorType.get((4,), ir.Float8E4M3FNType.get())
        registers = np.empty(fragments.registers.shape, object)
        for index, register in np.ndenumerate(fragments.registers):
            registers[index] = vector.bitcast(four, register)
        return mgpu.FragmentedArray(_registers=registers, _layout=mgpu.WGMMA_LAYOUT_8BIT, _is_signed=None)

    result = plgpu.ShapeDtypeStruct(shape, jnp.dtype(jnp.float8_e4m3fn), plgpu.Layout.WGMMA_8BIT)
    return plgpu.inline_mgpu(arg_types=(plgpu.Layout.WGMMA,), return_type=result)(rename)(halves)


def _map_words(array: jax.Array, layout: Layout, emit: Callable[[Any], list[Any]]) -> jax.Array:
    """A uint16 array of the same shape, made of the 32-bit words that `emit` returns for each word of this one."""

    def map_register(register: Any) -> Any:
        i16, i32 = (ir.IntegerType.get_signless(width) for width in (16, 32))
        (length,) = register.type.shape
        count = length * array.dtype.itemsize // 4
        words = vector.bitcast(ir.VectorType.get((count,), i32), register)
        results = [result for index in range(count) for result in emit(vector.extract(words, [], [index]))]
        joined = vector.from_elements(ir.VectorType.get((len(results),), i32), results)
        return vector.bitcast(ir.VectorType.get((length,), i16), joined)

    inline = plgpu.inline_mgpu(
        arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct(array.shape, jnp.dtype(jnp.uint16), layout)
    )
    return inline(lambda _, fragments: fragments._pointwise(map_register, restrict_bitwidth=False))(array)
