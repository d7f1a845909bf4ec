"""From the options and the model to the leader's tiers."""

import hashlib
import logging
import os
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp

from ....checkpoints.stored import Checkpoint, fingerprint_of_each_kind, identity, linears
from ....kernels.pages import PAGE_SIZE
from ....model.cache import CacheSpec
from ....model.decoder import Decoder
from ....model.recurrence import States
from ..kv_cache.prefix import DIGEST_BYTES
from ..options import Options, flag
from ..planner.memory import size_of
from ..runner.pipeline import Pipeline
from ..runner.runner import Runner
from ..scheduler.scheduler import Scheduler
from .connector import DISK, HOST, STORE, Tiers
from .index import Index
from .mooncake import MooncakeStore
from .stores import CHECKSUM_BYTES, DiskStore, MemoryStore, Store
from .threads import Job, ThreadCarrier, key_of

log = logging.getLogger(__name__)

LAYOUT_VERSION = 1  # a change to what a saved page's bytes mean takes a new one
GB = 10**9
DISK_SHARE = 0.5  # of the room that the disk has, unless --disk-cache-gb is given


def namespace_of(checkpoint: Checkpoint, whole: Decoder) -> bytes:
    """All that decides a page's bytes but its digest, which covers the account, the salt and the tokens."""
    storages = sorted({(each.source.role, each.storage) for each in linears(whole)})
    page = [(leaf.shape, leaf.dtype.name) for leaf in jax.tree.leaves([whole.cache.shapes(1), _snapshot(whole.cache)])]
    model = identity(checkpoint, whole.config), repr(whole.config.head), fingerprint_of_each_kind(checkpoint)
    facts = LAYOUT_VERSION, model, storages, jnp.dtype(whole.dtype).name, page
    return hashlib.blake2b(repr(facts).encode(), digest_size=DIGEST_BYTES).digest()


def _snapshot(cache: CacheSpec) -> States | None:
    return cache.state and cache.state.block()


class Stores:
    """Opened before the model is, so that a wrong flag is refused at once."""

    def __init__(self, options: Options) -> None:
        self._stores: dict[str, Store] = {}
        self._capacities: dict[str, int] = {}
        self._found: dict[bytes, int] = {}
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if options.host_cache_gb:
            self._stores[HOST], self._capacities[HOST] = MemoryStore(), int(options.host_cache_gb * GB)
        shared = MooncakeStore(options.kv_store) if options.kv_store else None
        if (wanted := self._capacities.get(HOST, 0) + (shared.lent if shared else 0)) > memory:
            asked = " and ".join(flag(name) for name in ("host_cache_gb", "kv_store") if getattr(options, name))
            raise ValueError(f"{asked} would take {wanted / GB:g} GB, but this host has {memory / GB:.1f}")
        if options.disk_cache:
            self._stores[DISK] = disk = DiskStore(Path(options.disk_cache).expanduser())
            self._capacities[DISK] = int((options.disk_cache_gb or 0) * GB or DISK_SHARE * disk.room)
            self._found = disk.found
        if shared:
            self._stores[STORE] = shared
            try:
                shared.join()
            except OSError as error:
                log.warning("Serving without --kv-store until it answers: %s", error)

    def suit(self, checkpoint: Checkpoint, whole: Decoder) -> None:
        """To a model whose weights are not loaded yet."""
        self._namespace = namespace_of(checkpoint, whole)
        self._page_bytes = size = size_of(whole.cache.shapes(1)) + CHECKSUM_BYTES
        self._snapshot_bytes = size_of(_snapshot(whole.cache)) + CHECKSUM_BYTES
        for name, capacity in self._capacities.items():
            if capacity < size:
                raise ValueError(f"--{name}-cache-gb is less than one page, which is {size / GB:.2g} GB")
            if capacity < self._snapshot_bytes:
                raise ValueError(
                    f"--{name}-cache-gb is less than one state, which is {self._snapshot_bytes / GB:.2g} GB"
                )
            log.info("The %s tier: %d tokens in %.3g GB", name, capacity // size * PAGE_SIZE, capacity / GB)

    def connect(self, scheduler: Scheduler, runner: Runner | Pipeline, defer: Callable[[Job], None]) -> None:
        """`defer` hands a call to the scheduler's thread."""
        cache, limits, namespace = runner.cache.whole, runner.limits, self._namespace
        indexes = {name: Index(self._capacities[name]) if name != STORE else None for name in self._stores}
        shapes = cache.shapes(limits.block_pages), _snapshot(cache)
        carrier = ThreadCarrier(self._stores, namespace, shapes, runner.devices.all[0], defer)
        if disk := indexes.get(DISK):
            digests = {key_of(key, namespace): size for key, size in self._found.items()}
            carrier.delete(DISK, [evicted for item in digests.items() for evicted in disk.add(*item)])
            self._found.clear()
        runner.blocks = runner.blocks._replace(
            load=lambda move: runner.on_first_device(carrier.take(move)), save=carrier.put
        )
        scheduler.connect(Tiers(scheduler, indexes, self._page_bytes, carrier, self._snapshot_bytes))
