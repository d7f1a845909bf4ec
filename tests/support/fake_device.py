"""A device made of NumPy, whose next token depends on every token that it finds in the pages."""

import itertools
import random
import zlib
from collections import Counter

import numpy as np

from ascua.server.engine import plan as columns
from ascua.server.engine.plan import (
    BROKEN_COLUMN,
    DRAFTS,
    KEPT,
    LENGTH_COLUMN,
    NONCE_COLUMN,
    PAGES_COLUMN,
    TAG_COLUMN,
    TOKEN,
    Limits,
    Ranked,
    StepResult,
)
from ascua.server.engine.process.core import EngineCore
from ascua.server.engine.scheduler.scheduler import Scheduler

VOCAB, QUEUE_SECONDS = 50, 600
PENALTY_COLUMN = columns.FLOAT_COLUMNS.index("presence_penalty")
BIASED_COLUMN = len(columns.FLOAT_COLUMNS) + columns.INT_COLUMNS.index("biased")


def next_token(context, penalty=0, mask=-1):
    """None if the mask allows nothing."""
    first = zlib.crc32(bytes(context)) + penalty
    return next((token % VOCAB for token in range(first, first + VOCAB) if mask >> token % VOCAB & 1), None)


def mask_after(output):
    """The one grammar: it forbids about a quarter of the tokens."""
    rng = random.Random(bytes(output))
    return rng.getrandbits(VOCAB) | rng.getrandbits(VOCAB) | 2


class FakeStates:
    """A recurrent state is the list of the tokens that it has folded in."""

    def __init__(self, limits):
        self.limits, self.tokens, self.logs, self.tags = limits, {}, {}, np.zeros((limits.states, 2), int)

    def begin_step(self):
        self._read, self._written, self._replayed = set(), set(), 0

    def run(self, row, slot, new, end, sure):
        """Gives all that the last row sees."""
        folded, source, name, snapshot, at = row[columns.FOLDED_COLUMN : columns.SNAPSHOT_AT_COLUMN + 1]
        replayed = end - len(new) - folded
        assert not folded or (self.tags[source].tolist() == [name, folded] and source not in self._written)
        seen = (self.tokens[source] if folded else []) + self.logs.get(slot, [])[:replayed] + new
        self._read |= {source} if folded else set()
        self._replayed += max(replayed - 1, 0)
        assert self._replayed <= self.limits.replayed_drafts
        if folded < at <= sure:
            assert snapshot not in self._read | self._written
            self._written.add(snapshot)
            self.tokens[snapshot], self.tags[snapshot, 1] = seen[:at], self.tags[snapshot, 1] + at
        self.tokens[slot], self.logs[slot], self.tags[slot] = seen[:sure], seen[sure:], (row[NONCE_COLUMN], sure)
        row[columns.FOLDED_COLUMN :][:3] = sure, slot, row[NONCE_COLUMN]
        return seen

    def put(self, order, tokens):
        self.tokens[order[0]], self.tags[order[0]] = tokens, order[1:]

    def take(self, order):
        assert self.tags[order[0]].tolist() == order[1:].tolist()
        return self.tokens[order[0]]


class FakeDevice:
    """Runs a plan only when its result is asked for, so a plan that is changed after sending gives wrong tokens.

    Its drafts are the model's own tokens, of which it spoils the share `wrong`.
    """

    def __init__(self, limits):
        self.limits, self.plans, self.exported, self.wrong, self._masks = limits, [], {}, 0.2, {}
        self.snapshot_of = lambda move: []
        self.on_save = lambda key, pages: None  # with each page's tokens
        self.tables = np.zeros((limits.ranks, limits.slots + 1, PAGES_COLUMN + 2 * limits.pages), int)
        self.tags = np.zeros((limits.ranks, limits.pages), int)
        self.pool = np.zeros((limits.ranks, limits.pages, limits.page_size), int)
        self.history = np.zeros((limits.ranks, limits.slots + 1, VOCAB), int)
        self.states = [FakeStates(limits) for _ in range(limits.ranks)]

    def start(self, plan):
        self.plans.append(plan)
        return lambda: self.run(plan)

    def awaits_masks(self):
        return True

    def sample(self, masks):
        self._masks[id(self.plans[-1])] = masks

    def run(self, plan):
        limits, masks = self.limits, self._masks.pop(id(plan)) if plan.is_masked else None
        sampled = np.full((limits.ranks, plan.rows, DRAFTS + max(limits.drafts, 1)), -1)
        positions = np.zeros((limits.ranks, plan.bucket))
        tags_match = np.ones((limits.ranks, min(plan.bucket, limits.slots)), bool)
        for move in plan.saves:
            if move.is_snapshot:
                self.on_save(move.key, [self.states[move.rank].take(move.upload[move.rank])])
                continue
            pages, tags = move.upload[move.rank, :, : move.count]
            assert not np.any((self.tags[move.rank, pages] - tags) % 2**32)
            self.on_save(move.key, self.pool[move.rank, pages].tolist())
        for rank in range(limits.ranks):
            step, size = limits.unpack(plan.upload[rank], plan.bucket), 0
            for block in plan.spilled_writes:
                self._write(rank, block[rank])
            for block in plan.histories:
                self.history[rank, block[rank, 0]] = block[rank, 1:]
            for move in (move for move in plan.imports if move.rank == rank):
                if move.is_snapshot:
                    self.states[rank].put(move.upload[rank], self.snapshot_of(move))
                else:
                    self._import(rank, move.upload[rank])
            self._write(rank, step.writes)
            self.states[rank].begin_step()
            for index in np.flatnonzero(np.diff(step.token_starts) + np.diff(step.row_starts)):
                slot, rows = step.slots[index], slice(*step.row_starts[index : index + 2])
                new, end = step.tokens[slice(*step.token_starts[index : index + 2])].tolist(), step.chunk_ends[index]
                drafts = []
                if not new:
                    length, offered, last, *drafts = self.tables[rank, slot, LENGTH_COLUMN : columns.TOKENS_COLUMN]
                    room = self.tables[rank, slot, columns.LONGEST_COLUMN] - length - 1
                    drafts = drafts[: max(min(rows.stop - rows.start - 1, offered, room), 0)]
                    new, end = [last, *drafts], length + len(drafts)
                tags_match[rank, index] = self._check(rank, slot, np.arange(limits.pages_for(end)))
                pages, offsets = self._places(rank, slot, np.arange(end))
                first = max(end - len(new), self.tables[rank, slot, columns.WRITTEN_COLUMN])
                self.pool[rank, pages[first:], offsets[first:]] = new[len(new) - max(end - first, 0) :]
                if limits.states:
                    tentative = rows.stop > rows.start if step.chunk_ends[index] else len(new)
                    seen = self.states[rank].run(self.tables[rank, slot], slot, new, end, end - tentative)
                    assert seen == self.pool[rank, pages, offsets].tolist()
                positions[rank, size : (size := size + len(new))] = range(end - len(new), end)
                if rows.stop > rows.start:
                    own = (
                        [-1] * len(new)
                        if masks is None
                        else [int.from_bytes(row, "little") for row in masks[rank, rows]]
                    )
                    context = self.pool[rank, pages, offsets].tolist()[: end - len(drafts)]
                    self._sample(rank, slot, context, drafts, own, sampled[rank, rows])
            for slot, place, stamp in step.stamps[step.stamps[:, 0] < limits.slots]:
                self._stamp(rank, slot, place, stamp)
        for move in plan.exports:
            if move.is_snapshot:
                self.exported[move.key, "snapshot"] = self.states[move.rank].take(move.upload[move.rank])
                continue
            slot, places = move.upload[move.rank, 0], np.arange(move.first, move.first + move.count)
            assert self._check(move.rank, slot, places)
            pages = self.tables[move.rank, slot, PAGES_COLUMN + 2 * places]
            self.exported.setdefault(move.key, []).extend(self.pool[move.rank, pages].ravel().tolist())
        # A prompt token's "log-probability" is the position of the row that predicted it.
        scores = [np.take_along_axis(positions, block[..., 0], 1) for block in plan.scored]
        return StepResult(
            tags_match, sampled, None, [Ranked(each, each[..., None], each[..., None]) for each in scores]
        )

    def _sample(self, rank, slot, context, drafts, masks, sampled):
        row, history, kept = self.tables[rank, slot], self.history[rank, slot], []
        stops = row[columns.TOKENS_COLUMN :][slice(*row[BIASED_COLUMN : BIASED_COLUMN + 2])]
        for draft, mask in zip([*drafts, None], masks, strict=False):
            token = next_token(context + kept, int(history @ np.arange(VOCAB)) if row[PENALTY_COLUMN] else 0, mask)
            if token is None or len(context + kept) >= row[columns.LONGEST_COLUMN]:
                break
            kept.append(token)
            history[token] += 2
            if token != draft or token in stops:
                break
        guessed, rng = (context := context + kept).copy(), random.Random(len(context))
        for _ in range(sampled.shape[1] - DRAFTS):
            guessed.append(rng.randrange(VOCAB) if rng.random() < self.wrong else next_token(guessed))
        offered, guesses = rng.choice([0, 1, 4, 32, 32, 32]) * bool(self.limits.drafts), guessed[len(context) :]
        sampled[: len(kept), TOKEN], sampled[0, KEPT:] = kept, [len(kept), offered, *guesses]
        if self.limits.stages == 1:  # or it stands for an earlier stage too, which sees no token
            row[LENGTH_COLUMN:][: 3 + len(guesses)] = len(context), offered, context[-1], *guesses

    def _write(self, rank, writes):
        writes = writes[(writes[:, 1] <= TAG_COLUMN) | (writes[:, 0] < self.limits.slots)]
        assert len({(slot, column) for slot, column, _ in writes.tolist()}) == len(writes)  # a GPU has no order
        for slot, column, value in writes:
            if column == TAG_COLUMN:
                self.tags[rank, slot] = value
            elif column < TAG_COLUMN:
                self.states[rank].tags[slot, columns.NAME_COLUMN - column] = value
            else:
                self.tables[rank, slot, column] = value

    def _import(self, rank, order):
        (slot, first, count), size = order[:3], self.limits.block_pages
        for place, stamp, tokens in zip(
            range(first, first + count), order[3:], order[3 + size :].reshape(size, -1), strict=False
        ):
            self.pool[rank, self.tables[rank, slot, PAGES_COLUMN + 2 * place]] = tokens
            self._stamp(rank, slot, place, stamp)

    def _places(self, rank, slot, positions):
        places, offsets = np.divmod(positions, self.limits.page_size)
        return self.tables[rank, slot, PAGES_COLUMN + 2 * places], offsets

    def _stamp(self, rank, slot, place, stamp):
        self.tags[rank, self.tables[rank, slot, PAGES_COLUMN + 2 * place]] += stamp
        self.tables[rank, slot, PAGES_COLUMN + 2 * place + 1] += stamp

    def _check(self, rank, slot, places):
        row = self.tables[rank, slot]
        pages, expected = row[PAGES_COLUMN:].reshape(-1, 2)[places].T
        row[BROKEN_COLUMN] += np.any((self.tags[rank, pages] + row[NONCE_COLUMN] + places - expected) % 2**32)
        return not row[BROKEN_COLUMN]


class FakeMatchers:
    """Answers each query with the chance `promptness`, whenever the engine looks."""

    def __init__(self, core, promptness=1.0):
        self.promptness, self.outputs, self._core, self._pending, self._rng = promptness, {}, core, {}, random.Random(0)
        core.ask_for_masks, core.scheduler.connector.poll = self._ask, self._then(core.scheduler.connector.poll)
        core.scheduler.count_awaited_masks = self._then(core.scheduler.count_awaited_masks)

    def _ask(self, queries):
        for id, _, tokens, drafts in queries:
            assert drafts is None or id not in self._pending
            output = self.outputs[id] = self.outputs.get(id, []) + tokens
            if drafts is None:
                del self.outputs[id]
            else:
                masks = (mask_after(output + drafts[:count]) for count in range(1 + len(drafts)))
                self._pending[id] = b"".join(mask.to_bytes(8, "little") for mask in masks)

    def _then(self, call):
        def answer_first():
            for id in [id for id in self._pending if self._rng.random() < self.promptness]:
                self._core.scheduler.set_masks(id, self._pending.pop(id))
            return call()

        return answer_first


def make_core(clock=lambda: 0.0, reuse_prefixes=True, seconds_of=np.ones_like, **changes):
    sizes = {"vocab": VOCAB, "page_size": 4, "pages": 40, "slots": 4, "max_context": 160, "step_tokens": 16}
    limits = Limits(**sizes | changes)
    step_seconds = seconds_of(np.arange(limits.step_tokens + 1.0))
    scheduler = Scheduler(limits, QUEUE_SECONDS, clock, reuse_prefixes=reuse_prefixes, step_seconds=step_seconds)
    return EngineCore(scheduler, FakeDevice(limits))


def expected(request):
    prompt, output = list(request.prompt), []
    while len(output) < request.max_tokens and not set(output) & set(request.stop_tokens):
        penalty = sum(set(prompt)) + 2 * sum(output) if request.presence_penalty else 0
        output.append(next_token(prompt + output, penalty, mask_after(output) if request.grammar else -1))
    return output


def drain(core):
    outputs = []
    while core.is_busy:
        outputs += (each for output in core.step() for each in output.one_by_one())
    return outputs


def audit(core):
    """Every slot and page is free, cached or held, and held by just those who think so."""
    limits = core.scheduler.limits
    for rank in core.scheduler.ranks:
        pool, running = rank.cache.pool, [*rank.live.running, *rank.queued.running]
        held = Counter(number for sequence in running for number, _ in sequence.pages)
        assert held == {number: users for number, users in enumerate(pool._users) if users}
        assert sorted([*held, *itertools.chain(*pool._free), *pool._idle]) == list(range(limits.pages))
        if snapshots := rank.cache.snapshots:
            owned = Counter(page[0] for each in running for page in (each.states.held, each.states.taking) if page)
            assert owned == {number: users for number, users in enumerate(snapshots.pool._users) if users}
        assert sorted([*rank.cache.free_slots, *(sequence.slot for sequence in running)]) == list(range(limits.slots))
        for sequence in running:
            assert all((number - place) % limits.cp == 0 for place, (number, _) in enumerate(sequence.pages))
        assert pool._idle_on == [sum(n % limits.cp == device for n in pool._idle) for device in range(limits.cp)]
        for sequence in running:  # only tokens that were kept are named, and only named pages are shared
            assert sequence.stamped <= len(sequence.digests) <= sequence.length // limits.page_size
            assert all(held[number] == 1 for number, _ in sequence.pages[sequence.stamped :])


def assert_idle(core):
    stats = core.scheduler.stats()
    assert (stats.running, stats.waiting, stats.used_pages) == (0, 0, 0)
    audit(core)
