"""What is waiting to be fetched, and which run to start next. The scheduler's lock covers it.

There are two kinds of work. *Demand* is a chunk that a reader waits for: it always goes first, and
some connections are kept free for it. *Speculation* is the rest of a blob that is wanted whole:
snapshots take turns, and within one the blobs being read go first.

A chunk is claimed by one run at a time, so any number of readers cause one fetch.
"""

import time
from collections import OrderedDict
from itertools import chain
from operator import attrgetter

from modelcache.cache.blob import CLAIMED, MISSING, TABLE, Blob
from modelcache.cache.pace import Pace
from modelcache.cache.run import Run

# While readers jump about, each jump needs a readahead window's worth of connections at once.
_JUMPING_SECONDS = 0.5
# A run grows by a chunk for each so many that lie between it and the reader.
_LEAD_A_CHUNK = 8


class Backlog:
    def __init__(self, connections: int) -> None:
        self._connections = connections
        self.spare = max(connections // 8, 4)
        self.pace = Pace(connections - self.spare)
        self.runs: set[Run] = set()
        self._demanded: OrderedDict[Blob, None] = OrderedDict()
        self._demanded_at = 0.0
        self._wanted: OrderedDict[str, list[Blob]] = OrderedDict()

    def demand(self, blob: Blob, index: int) -> None:
        blob.demand[index] = None
        self._demanded[blob] = None

    def want(self, blob: Blob) -> None:
        if not blob.wanted:
            blob.wanted = True
            self._wanted.setdefault(blob.snapshot, []).append(blob)

    def give_up(self, blob: Blob) -> None:
        """Stop speculating on a blob."""
        for snapshot, blobs in list(self._wanted.items()) if blob.wanted else ():
            if blob in blobs:
                blobs.remove(blob)
                if not blobs:
                    del self._wanted[snapshot]
        blob.wanted = blob.hot = False

    def forget(self, blob: Blob) -> None:
        """Let go of a blob that has no work left."""
        self._demanded.pop(blob, None)

    @property
    def may_have_more(self) -> bool:
        return bool(self._demanded or (self._wanted and self._may_speculate()))

    def start_run(self) -> Run | None:
        if run := self._next_demand() or self._next_speculation():
            blob = run.blob
            for index in range(run.start, run.end):
                if blob.chunks[index] == MISSING:
                    blob.chunks[index] = CLAIMED
                blob.demand.pop(index, None)
            if not blob.demand:
                self._demanded.pop(blob, None)
            blob.running += 1
            self.runs.add(run)
        return run

    def end_run(self, run: Run) -> None:
        self.runs.remove(run)
        run.blob.running -= 1

    def _can_start(self, blob: Blob, now: float) -> bool:
        return now >= blob.retry_at and (blob.width is None or blob.running < blob.width)

    def is_fetching_table(self, blob: Blob) -> bool:
        return blob.needs_table and any(r.blob is blob and r.start == TABLE for r in self.runs)

    def _next_demand(self) -> Run | None:
        now = time.monotonic()
        for blob in list(self._demanded):
            if not blob.needs_table:
                blob.demand.pop(TABLE, None)
            if not blob.demand:
                del self._demanded[blob]
            elif self._can_start(blob, now) and (run := self._meet_demand(blob, now)):
                self._demanded.move_to_end(blob)
                return run
        return None

    def _meet_demand(self, blob: Blob, now: float) -> Run | None:
        start, free = next(iter(blob.demand)), self._connections - len(self.runs)
        if blob.needs_table:
            if blob.chunks[TABLE] == MISSING:
                return Run(blob, TABLE, 0, speculative=False)
            # This saves a round trip. The chunk waits for the table in its connection's buffer.
            is_safe = free > self.spare and not blob.failures
            return Run(blob, start, start + 1, speculative=False) if is_safe else None
        if blob.wanted:
            self._demanded_at = now
        # Spread what is waited for over the free connections: each is slow on its own.
        backlog = sum(len(other.demand) for other in self._demanded)
        length = min(-(-backlog // (blob.width or max(free, self.spare))), self.pace.run_chunks)
        end = start + 1
        while end - start < length and end in blob.demand:
            end += 1
        return Run(blob, start, end, speculative=False)

    def _may_speculate(self) -> bool:
        width = self.pace.width
        if time.monotonic() - self._demanded_at < _JUMPING_SECONDS:
            width = min(width, self._connections * 2 // 3)
        return sum(run.speculative for run in self.runs) < width

    def _next_speculation(self) -> Run | None:
        if not self._may_speculate():
            return None
        now = time.monotonic()
        for snapshot, blobs in self._wanted.items():
            # A large tier has a thousand blobs here, most of them small and wholly claimed.
            rest = (b for b in blobs if not b.hot and (b.spec.table or b.chunks[0] == MISSING))
            hot = sorted([blob for blob in blobs if blob.hot], key=attrgetter("running"))
            for blob in chain(hot, rest):
                if self._can_start(blob, now) and (run := self._speculate(blob)):
                    self._wanted.move_to_end(snapshot)
                    return run
        return None

    def _speculate(self, blob: Blob) -> Run | None:
        if blob.needs_table:
            return Run(blob, TABLE, 0, speculative=True) if blob.chunks[TABLE] == MISSING else None
        start = blob.next_missing()
        if start is None:
            return None
        length = min(self.pace.run_chunks, blob.spec.chunks - start)
        if blob.hot and start >= blob.last_read:
            length = min(length, 2 + (start - blob.last_read) // _LEAD_A_CHUNK)
        if length > 2:  # shorter runs near the end, so that the last ones finish together
            width = self.pace.width
            length = min(length, max(-(-self._missing(enough=length * width) // width), 2))
        end = start + 1
        while end - start < length and blob.chunks[end] == MISSING:
            end += 1
        return Run(blob, start, end, speculative=True)

    def _missing(self, enough: int) -> int:
        count = sum(run.end - run.next for run in self.runs)
        for blob in chain.from_iterable(self._wanted.values()):
            if count >= enough:
                break
            count += blob.count(MISSING)
        return count
