"""Makes reads wait for their chunks, and gives the backlog's runs to fetchers until they come.

It also decides what a failure means, and issues again what has stalled. It does no I/O, and one
lock covers all of it.
"""

import logging
import threading
import time
from collections.abc import Callable
from weakref import WeakSet

from modelcache.cache.backlog import Backlog
from modelcache.cache.blob import CLAIMED, MISSING, STORED, TABLE, Blob, Read, Watcher
from modelcache.cache.chunks import Chunks
from modelcache.cache.run import Run
from modelcache.cache.statistics import Statistics
from modelcache.errors import Corrupt, ModelcacheError, NoRoom, Throttled, Unavailable
from modelcache.sources.buffers import Chunk
from modelcache.sources.retry import MISMATCH_ATTEMPTS, backoff
from modelcache.sources.source import HUNG_SECONDS
from modelcache.threads import spawn
from modelcache.tiers import Budget

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.05
_NO_ROOM_SECONDS = 2
_PAGE_SIZE = 4096
_FAIL_FAST_SECONDS = 2
# In multiples of the time after which a request that a reader waits for is issued again.
_RIVAL_LATENESS, _UNWAITED_LATENESS = 3, 8


class Scheduler:
    def __init__(
        self,
        budget: Budget,
        chunks: Chunks,
        statistics: Statistics,
        read_timeout: float,
        fetch: Callable[[Run], ModelcacheError | None],
        on_failure: Callable[[Blob, ModelcacheError], None],
        on_ready: Callable[[Blob, list[Read]], None],
    ) -> None:
        """`on_ready` gets what became ready with no run to say so. It must not block."""
        self._connections = budget.connections
        self._chunks = chunks
        self._statistics = statistics
        self._read_timeout = read_timeout
        self._fetch = fetch
        self._on_failure = on_failure
        self._on_ready = on_ready
        self.backlog = Backlog(budget.connections)
        self.pace = self.backlog.pace
        self.lock = threading.RLock()
        self._work = threading.Condition(self.lock)
        self._table_news = threading.Condition(self.lock)
        self._any_active = threading.Event()
        self._active: set[Blob] = set()
        self._threads = self._idle = 0
        self._held: WeakSet[Chunk] = WeakSet()
        self._max_held = budget.recent_chunks // 2
        self._closed = False
        spawn("fill-watchdog", self._watch)

    @property
    def connections_in_use(self) -> int:
        return len(self.backlog.runs)

    def busy_digests(self) -> set[str]:
        with self.lock:
            return {d for blob in self._active for d in (blob.spec.blob, blob.spec.table) if d}

    def park(self, read: Read) -> bool:
        """Make a read wait for its chunks, unless all are in memory or on disk."""
        blob = read.blob
        with self.lock:
            for index in read.indexes:
                if index not in read.held:
                    if blob.chunks[index] == STORED:
                        if blob.needs_table:
                            read.waiting.add(TABLE)
                    elif not self._chunks.recall(blob.spec, index):
                        read.waiting.add(index)
            if not read.waiting:
                return False
            now = time.monotonic()
            # The kernel retries a failed readahead page by page, and each would wait in full.
            if read.length <= _PAGE_SIZE and now - blob.timed_out_at < _FAIL_FAST_SECONDS:
                raise self._timeout(blob)
            read.parked_at = read.parked_at or now
            for index in read.waiting:
                blob.waiters.setdefault(index, []).append(read)
                self.demand(blob, index)
            return True

    def demand(self, blob: Blob, index: int) -> None:
        with self.lock:
            self._activate(blob)
            if blob.chunks[index] == MISSING:
                self.backlog.demand(blob, index)
                self._wake()

    def want(self, blob: Blob, hot: bool = False, watcher: Watcher | None = None) -> bool:
        """Fetch all of a blob. False if it is complete already; else the watcher will be told."""
        with self.lock:
            if blob.complete and not (watcher and blob.needs_table):
                return False
            blob.hot |= hot
            if watcher:
                blob.watchers.append(watcher)
            self.backlog.want(blob)
            self._activate(blob)
            self._wake()
            return True

    def settle(self, blob: Blob, error: ModelcacheError | None) -> None:
        """A blob is complete, or cannot be completed now."""
        with self.lock:
            self.backlog.give_up(blob)
            blob.misses.clear()
            if isinstance(error, NoRoom):
                blob.no_room_until = time.monotonic() + _NO_ROOM_SECONDS
            watchers, blob.watchers = blob.watchers, []
            self._retire(blob)
        for watcher in watchers:
            watcher(error)

    def arrived(self, run: Run, index: int, chunk: Chunk | None, stored: bool) -> list[Read]:
        """Record a verified chunk, or the table. Returns the reads that now lack nothing."""
        blob = run.blob
        with self.lock:
            run.next = index + 1
            run.progress_at = blob.progress_at = time.monotonic()
            blob.failures, blob.failing_since, blob.timed_out_at = 0, None, 0
            blob.mismatches.pop(index, None)
            if stored:
                blob.chunks[index] = STORED
            elif not run.superseded and blob.chunks[index] == CLAIMED:
                blob.chunks[index] = MISSING
            blob.demand.pop(index, None)
            if index == TABLE:
                self._table_news.notify_all()
                self._wake()
            return self.offer(blob, index, chunk)

    def wait_for_table(self, blob: Blob) -> None:
        """Until it has come, or no request for it is left."""
        with self.lock:
            while self.backlog.is_fetching_table(blob):
                self._table_news.wait(_TICK_SECONDS)

    def offer(self, blob: Blob, index: int, chunk: Chunk | None) -> list[Read]:
        with self.lock:
            waiters = blob.waiters.pop(index, [])
            stored = blob.chunks[index] == STORED
            due = blob.hot and 0 < index - blob.last_read <= self._chunks.lead
            if chunk and (waiters or due or not stored):
                self._chunks.remember(blob.spec, index, chunk)
            for read in waiters:
                read.waiting.discard(index)
                # Some reads keep what the disk could not, so that some always get to finish.
                if chunk and read.waiting and not stored and len(self._held) < self._max_held:
                    read.held[index] = chunk
                    self._held.add(chunk)
            return [read for read in waiters if not read.waiting]

    def close(self) -> None:
        with self.lock:
            self._closed = True
            self._work.notify_all()
            self._any_active.set()

    def _activate(self, blob: Blob) -> None:
        if blob not in self._active:
            self._active.add(blob)
            blob.progress_at = time.monotonic()
            self._any_active.set()

    def _retire(self, blob: Blob) -> None:
        if not (blob.waiters or blob.demand or blob.wanted or blob.running):
            self._active.discard(blob)
            self.backlog.forget(blob)
            blob.failing_since = None

    def _wake(self) -> None:
        """Wake one fetcher. Each wakes the next for as long as there is work."""
        if not self.backlog.may_have_more:
            return
        if self._idle:
            self._idle -= 1
            self._work.notify()
        elif self._threads < self._connections:
            self._threads += 1
            spawn("fetch", self._fetch_runs)

    def _fetch_runs(self) -> None:
        while run := self._take():
            try:
                error = self._fetch(run)
            except Exception as bug:
                if not self._closed:
                    log.exception("fetching blob %s failed", run.blob.spec.blob)
                error = Unavailable(repr(bug))
            self._end(run, error)
            if run.orphaned:
                return
            del run, error

    def _take(self) -> Run | None:
        with self.lock:
            while not self._closed:
                if run := self.backlog.start_run():
                    self._wake()
                    return run
                self._idle += 1
                self._work.wait()
            return None

    def _release(self, run: Run) -> None:
        """Give up a run's claims, so that others can take them."""
        blob = run.blob
        for index in range(run.next, run.end) if not run.superseded else ():
            if blob.chunks[index] == CLAIMED:
                blob.chunks[index] = MISSING
                if index in blob.waiters:
                    self.demand(blob, index)
        run.superseded = True

    def _end(self, run: Run, error: ModelcacheError | None) -> None:
        blob, failed = run.blob, []
        with self.lock:
            if run not in self.backlog.runs:  # the watchdog has ended it
                return
            self.backlog.end_run(run)
            final = error is not None and not run.superseded and self._is_final(run, error)
            self._release(run)
            if final and not isinstance(error, NoRoom):
                failed = self._unpark(blob, lambda read: run.next in (TABLE, *read.waiting))
                for index in list(blob.demand) if run.next == TABLE else [run.next]:
                    blob.demand.pop(index, None)
            elif error is None and blob.width:
                blob.width = blob.width + 1 if blob.width < self._connections else None
            self._retire(blob)
        if error and final:
            self.fail(blob, failed, error)

    def _is_final(self, run: Run, error: ModelcacheError) -> bool:
        """Either give up on the run's next chunk, or set when to try it again."""
        blob, now = run.blob, time.monotonic()
        blob.error = str(error)
        if isinstance(error, Corrupt):
            blob.mismatches[run.next] = blob.mismatches.get(run.next, 0) + 1
            if blob.mismatches[run.next] >= MISMATCH_ATTEMPTS:
                del blob.mismatches[run.next]
                blob.failures = 0  # the source answers, so its other chunks need not wait
                return True
        elif not isinstance(error, Unavailable):
            return True
        self._statistics.retries += 1
        blob.failing_since = blob.failing_since or now
        if now >= blob.retry_at:  # runs that fail together count once
            blob.retry_at = now + backoff(blob.failures)
            blob.failures += 1
            if isinstance(error, Throttled):
                blob.width = max((blob.width or blob.running) // 2, 1)
        return False

    def _unpark(self, blob: Blob, chosen: Callable[[Read], bool]) -> list[Read]:
        reads = {read for waiters in blob.waiters.values() for read in waiters if chosen(read)}
        for read in reads:
            for index in read.waiting:
                blob.waiters[index].remove(read)
                if not blob.waiters[index]:
                    del blob.waiters[index]
                    blob.demand.pop(index, None)
        return list(reads)

    def fail(self, blob: Blob, reads: list[Read], error: ModelcacheError) -> None:
        try:
            self._on_failure(blob, error)
        except Exception:  # a reader's answer must not depend on it
            log.exception("reporting the failure of blob %s failed", blob.spec.blob)
        self.settle(blob, error)
        for read in reads:
            self._statistics.read_errors += 1
            read.answer(error)

    def _timeout(self, blob: Blob) -> Unavailable:
        cause = blob.error or "no source answers"
        return Unavailable(f"no progress for {self._read_timeout:g} s: {cause}")

    def _watch(self) -> None:
        while self._any_active.wait() and not self._closed:
            time.sleep(_TICK_SECONDS)
            with self.lock:
                for run in list(self.backlog.runs):
                    self._rescue(run)
                for blob in list(self._active):
                    self._notice_outside_help(blob)
                    self._retire(blob)
                expired = [(blob, self._expire(blob)) for blob in list(self._active)]
                if self._active:
                    self._wake()  # a pause between retries may be over
                else:
                    self._any_active.clear()
            for blob, reads in expired:
                if reads is not None:
                    self.fail(blob, reads, self._timeout(blob))
            del expired

    def _notice_outside_help(self, blob: Blob) -> None:
        """Chunks and tables also come from other processes, and from blobs that share a file."""
        ready = []
        for index in list(blob.waiters):
            if not blob.needs_table if index == TABLE else blob.chunks[index] == STORED:
                blob.demand.pop(index, None)
                ready += self.offer(blob, index, None)
        unattended = blob.wanted and not (blob.running or blob.finishing or blob.needs_table)
        if ready or (unattended and blob.all_stored):
            self._on_ready(blob, ready)

    def _rescue(self, run: Run) -> None:
        """Issue again a request that has stopped, without waiting for it to fail."""
        if (source := run.source) is None:  # read once: the run's thread sets it with no lock
            return
        silence = time.monotonic() - run.progress_at
        if source.can_hang:
            if silence > HUNG_SECONDS:
                run.orphaned = True
                self._threads -= 1
                self._release(run)
                self._end(run, None)
        elif silence > self.pace.straggler_seconds and not run.superseded:
            self._race(run, lateness=silence / self.pace.straggler_seconds)

    def _race(self, run: Run, lateness: float) -> None:
        """The oldest request for a chunk is never cut off, so a link that is just slow works."""
        blob = run.blob
        waited_for = any(run.next == TABLE or run.next <= i < run.end for i in blob.waiters)
        racing = [other for other in self.backlog.runs if other.superseded]
        is_rival = any(other.blob is blob and other.next == run.next for other in racing)
        if waited_for:
            is_late = not is_rival or lateness > _RIVAL_LATENESS
        else:
            is_late = blob.wanted and lateness > _UNWAITED_LATENESS
        spare = self.backlog.spare
        if is_late and len(racing) < (spare if is_rival else spare // 2):
            self._statistics.retries += 1
            run.dropped = is_rival
            self._release(run)

    def _expire(self, blob: Blob) -> list[Read] | None:
        """The reads that have waited too long, if the blob has."""
        now = time.monotonic()
        if now - blob.progress_at < self._read_timeout:
            return None
        reads = self._unpark(blob, lambda read: read.waited() >= self._read_timeout)
        if reads:
            blob.timed_out_at = now
        elif not blob.failing_since or now - blob.failing_since < self._read_timeout:
            return None
        blob.failing_since = None
        blob.demand = {index: None for index in blob.demand if index in blob.waiters}
        return reads
