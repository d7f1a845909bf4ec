"""Runs a decoder's steps with no engine, so that a test says where every state comes from and goes."""

import json
import random
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ascua.checkpoints.describe import describe_decoder, shard_decoder
from ascua.checkpoints.folder import read_config
from ascua.checkpoints.load import fill_decoder
from ascua.checkpoints.opening import open_checkpoint
from ascua.kernels import cpu
from ascua.kernels.batch import Batch, StateBatch
from ascua.sharding.devices import Devices
from ascua.sharding.mesh import Mesh, parse_axes
from ascua.sharding.rules import RULES
from ascua.tests.support.oracle import recorded

TOKENS, SLOTS, STATES, PAGES, TENTATIVE = 32, 4, 8, 4, 5  # PAGES of each slot


class Chunk(NamedTuple):
    slot: int
    first: int
    tokens: list
    folded: int
    source: int
    sure: int
    target: int
    snapshot_at: int = 0
    snapshot: int = -1
    may_write: bool = True


class Stepper:
    def __init__(self, folder, mesh=None, kernels=None, dtype="float32", layers=None, most_replayed=None):
        mesh, kernels, config = mesh or Mesh(), kernels or cpu.kernels(), read_config(folder, layers)
        checkpoint, devices = open_checkpoint(folder, config), Devices(jax.devices()[: mesh.devices], mesh.dp)
        decoder = shard_decoder(describe_decoder(checkpoint, config, {}, dtype, dtype), mesh, RULES, kernels)
        fill_decoder(decoder, checkpoint, kernels, devices, lambda share: None)
        graph, self._weights = nnx.split(decoder)

        def step(pool, weights, tokens, starts, columns, table):
            if mesh.dp > 1:  # the first rank's results are read, and the others have other tokens
                tokens = (tokens + jax.lax.axis_index("dp")) % config.vocab
            own, (lengths, slots, *states, may_write) = nnx.merge(graph, weights), columns
            batch = Batch(starts, lengths, slots, table, TOKENS, StateBatch(*states, most_replayed))
            hidden, pool, *_ = own(tokens, batch, pool, kernels, may_write > 0)
            return pool, jax.nn.log_softmax(own.logits(hidden, starts[-1], kernels))

        def unwritten():
            """NaN wherever nothing may be read before it is written. A matrix's padding is always zeros."""
            pool, dim = decoder.cache.empty(SLOTS * PAGES, STATES, SLOTS, TENTATIVE), config.delta.dim
            matrices = pool.states.matrices.at[..., :dim, :dim].set(jnp.nan)
            pool = jax.tree.map(lambda leaf: leaf + jnp.nan, pool)
            return pool._replace(states=pool.states._replace(matrices=matrices))

        self._step = devices.jit(step, donated=1, uploaded=[False, False, True, True, True, True])
        self.pool, self.table = devices.jit(unwritten)(), np.arange(SLOTS * PAGES, dtype=np.int32).reshape(SLOTS, -1)

    def step(self, chunks):
        """Each chunk's log-probabilities, [its rows, vocabulary]."""
        tokens, columns = np.zeros(TOKENS, np.int32), np.zeros((9, SLOTS), np.int32)
        starts = np.cumsum([0, *(len(chunk.tokens) for chunk in chunks), *[0] * (SLOTS - len(chunks))], dtype=np.int32)
        for index, chunk in enumerate(chunks):
            tokens[starts[index] : starts[index + 1]] = chunk.tokens
            columns[:, index] = chunk.first + len(chunk.tokens), chunk.slot, *chunk[3:]
        self.pool, logprobs = self._step(self.pool, self._weights, tokens, starts, columns, self.table.copy())
        return np.split(np.asarray(logprobs), starts[1:])[: len(chunks)]


class Request:
    """Feeds a text in chunks of random sizes, with drafts that are right up to some point."""

    def __init__(self, text, slot, rng, start=0, source=None, **snapshot):
        self.text, self.slot, self.rng, self.snapshot = text, slot, rng, snapshot
        self.done = self.folded = start
        self.source, self.rows = slot if source is None else source, []

    def chunk(self, room):
        rng, left = self.rng, len(self.text) - self.done
        sure = min(rng.choice([0, 0, 0, 1, 2, 3, room]), room - TENTATIVE, left)
        drafts = rng.randint(not sure, TENTATIVE)
        self._kept = min(sure + rng.randint(0, drafts), left)
        tokens = self.text[self.done : self.done + self._kept] + rng.choices(range(256), k=sure + drafts - self._kept)
        where = self.folded, self.source, self.done + sure, self.slot
        return Chunk(self.slot, self.done, tokens, *where, **self.snapshot, may_write=rng.random() > 0.1)

    def commit(self, chunk, logprobs):
        if chunk.may_write:
            self.rows += list(logprobs[: self._kept])
            self.done, self.folded, self.source = self.done + self._kept, chunk.sure, chunk.target


def feed(stepper, requests, rng):
    """Side by side, in a new order each step."""
    while running := [request for request in requests if request.done < len(request.text)]:
        rng.shuffle(running)
        chunks = [request.chunk(TOKENS // len(running)) for request in running]
        for request, chunk, logprobs in zip(running, chunks, stepper.step(chunks), strict=True):
            request.commit(chunk, logprobs)


def text_of(run):
    return run["prompt"] + run["continuation"][:-1]


def error_of(rows, run):
    """The worst, in the next token's log-probability and the best one's. `rows` are the text's last."""
    rows, last = np.array(rows), slice(-len(rows), None)
    own = rows[np.arange(len(rows)), (run["prompt"] + run["continuation"])[last]]
    return float(np.abs([own - run["logprobs"][last], rows.max(axis=1) - run["best"][last]]).max())


def error_in_any_chunks(stepper, name, seed=0):
    rng, runs = random.Random(seed), recorded(name)["runs"]
    requests = [Request(text_of(run), slot, rng) for slot, run in enumerate(runs, 1)]
    feed(stepper, requests, rng)
    return float(np.max([error_of(request.rows, run) for request, run in zip(requests, runs, strict=True)]))


if __name__ == "__main__":  # a process of its own, as JAX fixes its devices when it starts
    jax.config.update("jax_num_cpu_devices", 4)
    folder, name, mesh = sys.argv[1:]
    print(json.dumps(error_in_any_chunks(Stepper(Path(folder), Mesh(**parse_axes(mesh))), name)))
