"""The transports that pages could take, over loopback, a block at a time.

python -m ascua.bench.transports
"""

import itertools
import timeit
from collections.abc import Callable

import jax
import numpy as np
import zmq
from jax.experimental import transfer

from ..server.engine.connectors.blocks import checksum
from ..server.engine.planner.memory import BLOCK_BYTES
from .support.processes import spread

BLOCK = np.random.default_rng(0).integers(256, size=BLOCK_BYTES, dtype=np.uint8)


def by_zeromq(*, encrypted: bool = False, checked: bool = False) -> Callable[[], object]:
    sender, receiver = (zmq.Context.instance().socket(zmq.PAIR) for _ in range(2))
    if encrypted:
        receiver.curve_serverkey, sender.curve_secretkey = zmq.curve_keypair()
        receiver.curve_publickey, receiver.curve_secretkey = zmq.curve_keypair()
        sender.curve_server = True
    receiver.connect(f"tcp://127.0.0.1:{sender.bind_to_random_port('tcp://127.0.0.1')}")

    def move() -> bool:
        sender.send(BLOCK.data, copy=False)
        frame = receiver.recv(copy=False)
        return not checked or checksum([BLOCK]) == checksum([frame.buffer])

    return move


def by_jax() -> Callable[[], object]:
    block, ids = jax.device_put(BLOCK), itertools.count()
    client, address = jax.devices()[0].client, "127.0.0.1:0"
    sender, receiver = (transfer.start_transfer_server(client, address, [address]) for _ in range(2))
    connection, shape = (
        receiver.connect(sender.address()),
        jax.ShapeDtypeStruct(BLOCK.shape, BLOCK.dtype, sharding=block.sharding),
    )

    def move() -> object:
        sender.await_pull(id := next(ids), [block])
        return receiver, jax.block_until_ready(connection.pull(id, [shape]))

    return move


def rates_of(move: Callable[[], object]) -> list[float]:
    """In GB/s, once it is warm."""
    return [BLOCK_BYTES / seconds / 1e9 for seconds in timeit.repeat(move, number=1, repeat=12)[2:]]


def main() -> None:
    ways = {"ZeroMQ": by_zeromq(), "with checksums": by_zeromq(checked=True), "with CURVE": by_zeromq(encrypted=True)}
    for name, move in (ways | {"jax.experimental.transfer": by_jax()}).items():
        print(f"{name}, GB/s:", spread(rates_of(move)))


if __name__ == "__main__":
    main()
