"""Faults that a scheduler could have, done on purpose to one that drives a real device."""

import dataclasses
import itertools
import json
import sys

import jax.numpy as jnp

import ascua
from ascua.server.engine.messages import Request
from ascua.server.engine.plan import PAGES_COLUMN
from ascua.server.engine.process.core import EngineCore
from ascua.server.engine.runner.programs import Programs
from ascua.server.engine.scheduler.scheduler import Scheduler
from ascua.tests.support.fake_device import drain
from ascua.tests.support.tiny import random_prompt

VICTIM, BYSTANDER, NEWCOMER, EARLIER, RETRY = range(5)


def request(id, length=140):
    return Request(
        id=id, prompt=random_prompt(length, id), max_tokens=30, temperature=0, logprobs=0, session=b"one rank"
    )


def edit_next_step(rank, edit):
    def take_updates():
        del rank.cache.take_updates
        updates = rank.cache.take_updates()
        given = [*itertools.batched(updates.writes, 3), *(row for table in updates.tables for row in table.tolist())]
        edit(writes := {(slot, column): value for slot, column, value in given})
        updates.tables = []
        updates.writes = [number for place, value in writes.items() for number in (*place, value)]
        return updates

    rank.cache.take_updates = take_updates


def entry(sequence, place):
    return sequence.slot, PAGES_COLUMN + 2 * place


def freed_in_use(rank, victim):
    rank.cache.pool.release(victim.pages[2:])


def handed_out_twice(rank, victim):
    rank.cache.pool._free[0].append(victim.pages[2][0])


def swapped_entries(rank, victim):
    (first, _), _, (last, _) = victim.pages
    edit_next_step(rank, lambda writes: writes.update({entry(victim, 0): last, entry(victim, 2): first}))


def anothers_entry(rank, victim):
    bystander = next(sequence for sequence in rank.live.running if sequence is not victim)
    edit_next_step(rank, lambda writes: writes.update({entry(victim, 2): bystander.pages[2][0]}))


def stale_entry(rank, victim):
    """The slot keeps its last request's entry and expected tag, which are still true of that cached page."""

    def lose_writes(writes):
        slot, column = entry(victim, 1)
        del writes[slot, column], writes[slot, column + 1]

    edit_next_step(rank, lose_writes)


def wrong_hit(rank, victim):
    cached = rank.cache.pool._cached
    cached[victim.digests[0]] = next(iter(cached.values()))


BEFORE_ADMISSION, WHILE_DECODING = (
    [stale_entry, wrong_hit],
    [freed_in_use, handed_out_twice, swapped_entries, anothers_entry],
)
FAULTS = {fault.__name__: fault for fault in BEFORE_ADMISSION + WHILE_DECODING}


def run(device, fault):
    """Each request's log-probabilities and finish, the last two being second tries; and the scheduler's counts."""
    core = EngineCore(scheduler := Scheduler(device.limits, 600), device)
    scheduler.submit(request(EARLIER))
    drain(core)
    rank, outputs = scheduler.ranks[scheduler.submit(request(VICTIM), request(BYSTANDER))[0]], []
    victim, bystander = scheduler.sequences[VICTIM], scheduler.sequences[BYSTANDER]
    if fault in BEFORE_ADMISSION:
        fault(rank, victim)
    while not bystander.output:
        outputs += core.step()
    if fault in WHILE_DECODING:
        fault(rank, victim)
    scheduler.submit(request(NEWCOMER, 40))
    outputs += drain(core)
    scheduler.submit(request(EARLIER), dataclasses.replace(request(VICTIM), id=RETRY))
    outputs += drain(core)
    results = [
        [each.logprob.logprob if each.logprob else each.finish for each in outputs if each.id == id] for id in range(5)
    ]
    return results, vars(scheduler.stats())


def run_all(folder, checks=True, **options):
    guard = Programs._guard
    if not checks:
        Programs._guard = lambda self, tables, step, batch: (tables, jnp.ones(len(step.slots), bool))
    try:
        device = ascua.Engine(folder, dtype="float32", **options)._core._device
    finally:
        Programs._guard = guard
    return {name: run(device, fault) for name, fault in ({"none": None} | FAULTS).items()}


if __name__ == "__main__":
    print(json.dumps(run_all(sys.argv[1], **json.loads(sys.argv[2])), default=vars))
