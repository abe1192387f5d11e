"""Blob content: read any range of it, or make all of it local."""

import logging
import threading
import time
from collections.abc import Iterable
from functools import partial
from queue import Empty, SimpleQueue

from modelcache.cache.blob import STORED, TABLE, Answer, Blob, Read
from modelcache.cache.blobs import Blobs
from modelcache.cache.cas import Cas
from modelcache.cache.catalog import Catalog
from modelcache.cache.checker import Checker
from modelcache.cache.chunks import Chunks
from modelcache.cache.events import Events
from modelcache.cache.fetch import Fetcher
from modelcache.cache.index import Index
from modelcache.cache.ledger import Item
from modelcache.cache.scheduler import Scheduler
from modelcache.cache.speculation import Place, Speculation
from modelcache.cache.statistics import Statistics
from modelcache.cache.write_through import WriteThrough
from modelcache.errors import ModelcacheError, NoRoom, Unavailable
from modelcache.snapshot.digests import CHUNK_SIZE, BlobSpec
from modelcache.sources.buffers import Chunk
from modelcache.sources.registry import Registry
from modelcache.threads import Pool
from modelcache.tiers import Budget

log = logging.getLogger(__name__)

_MIN_PEEK_CHUNKS = 4
_MAX_UNFINISHED = 256


class Content:
    def __init__(
        self,
        cas: Cas,
        registry: Registry,
        catalog: Catalog,
        index: Index,
        events: Events,
        budget: Budget,
        read_timeout: float,
        readahead: int,
    ) -> None:
        self._cas = cas
        self._events = events
        self._window = 2 * budget.connections
        # One page fault makes the kernel ask for this much, so only more is real reading.
        self._peek_chunks = max(readahead // CHUNK_SIZE, _MIN_PEEK_CHUNKS)
        self.statistics = statistics = Statistics()
        self.chunks = chunks = Chunks(budget.recent_chunks)
        self.scheduler = scheduler = Scheduler(
            budget,
            chunks,
            statistics,
            read_timeout,
            lambda run: fetcher.fetch(run),
            self._failed,
            self._ready,
        )
        self.blobs = blobs = Blobs(cas, statistics, scheduler.lock, budget.metadata_bytes // 4)
        self.checker = Checker(cas, blobs, statistics)
        self.write_through = WriteThrough(cas, registry, catalog, statistics)
        self.readers = Pool("read", budget.disk_readers)
        self._speculation = Speculation(
            index, cas.limit, partial(self.fill, verify=False), self._fetch_table
        )
        self._loading = [threading.Lock() for _ in range(61)]
        fetcher = Fetcher(
            cas, blobs, registry, scheduler, statistics, events, self._resume, self._advance
        )
        cas.busy, cas.on_evicted = scheduler.busy_digests, self._evicted

    def opened(self, spec: BlobSpec, place: Place) -> None:
        """Note a use of the blob, and start on what its reader is sure to need."""
        self._cas.ledger.touch(spec.blob, spec.table)
        blob = self.blobs.get(spec, look_again=True)
        if blob.complete:
            self.statistics.open_hits += 1
            return
        self.statistics.open_misses += 1
        blob.snapshot = place.snapshot
        if spec.table:
            self._fetch_table(spec)
            self._advance(blob)
        else:
            self._speculation.opened_small(place)

    def _fetch_table(self, spec: BlobSpec) -> None:
        if (blob := self.blobs.get(spec)).needs_table:
            self.scheduler.demand(blob, TABLE)

    def read(self, spec: BlobSpec, offset: int, length: int, place: Place, answer: Answer) -> None:
        """Answer with at most a chunk's worth of verified bytes, now or from another thread.

        This waits on the local disk and never on a source.
        """
        length = min(length, spec.size - offset)
        if length <= 0:
            return answer([])
        self.checker.last_read_at = time.monotonic()
        read = Read(self.blobs.get(spec), offset, length, answer)
        if not read.blob.complete:
            self._notice_real_reading(read, place)
        return self._serve(read)

    def _notice_real_reading(self, read: Read, place: Place) -> None:
        blob = read.blob
        with self.scheduler.lock:
            blob.snapshot = place.snapshot
            blob.note_read(read.indexes[0])
            missed = [index for index in read.indexes if blob.chunks[index] != STORED]
            if blob.hot or not missed or time.monotonic() < blob.no_room_until or blob.refusal:
                return
            if read.length == CHUNK_SIZE and missed[0] < self._peek_chunks:
                missed = self._demand_first_window(blob)
            blob.misses.update(missed)
            past_a_peek = len(blob.misses) > self._peek_chunks
            if not (past_a_peek or blob.wanted or len(blob.misses) == blob.spec.chunks):
                return
            self.scheduler.want(blob, hot=True)
        # A peek at a small shard reads all of it, and must not fetch more than that of the others.
        max_size = None if past_a_peek else self._peek_chunks * CHUNK_SIZE
        self._speculation.reading(place, max_size)

    def _demand_first_window(self, blob: Blob) -> list[int]:
        """The kernel would take several round trips to ask for what one page fault gets."""
        window = range(min(self._peek_chunks, blob.spec.chunks))
        missing = [index for index in window if blob.chunks[index] != STORED]
        for index in missing:
            if index not in blob.misses:
                self.scheduler.demand(blob, index)
        return missing

    def _serve(self, read: Read) -> None:
        try:
            chunks: list[Chunk] = []
            while len(chunks) < len(read.indexes):
                if read.blob.refusal:
                    raise read.blob.refusal.with_traceback(None)
                if self.scheduler.park(read):
                    return
                loaded = (self._load(read, index) for index in read.indexes)
                chunks = [chunk for chunk in loaded if chunk]
        except Exception as error:
            if not isinstance(error, ModelcacheError):
                log.exception("reading blob %s failed", read.blob.spec.blob)
            self.statistics.read_errors += 1
            read.answer(error if isinstance(error, ModelcacheError) else Unavailable(repr(error)))
        else:
            self._answer(read, chunks)

    def _answer(self, read: Read, chunks: list[Chunk]) -> None:
        start = read.offset % CHUNK_SIZE
        parts = [chunks[0].buffer[start : start + read.length]]
        if len(chunks) > 1:
            parts.append(chunks[1].buffer[: read.length - len(parts[0])])
        if read.parked_at:
            self.statistics.waited(read.waited())
        else:
            self.statistics.cache_bytes += read.length
        read.answer(parts)

    def _in_memory(self, read: Read, index: int) -> Chunk | None:
        return read.held.get(index) or self.chunks.recall(read.blob.spec, index)

    def _load(self, read: Read, index: int) -> Chunk | None:
        # Neighbouring reads share a chunk, and one of them loads it for both.
        with self._loading[(id(read.blob) + index) % len(self._loading)]:
            chunk = self._in_memory(read, index)
            if chunk is None and (chunk := self.blobs.read(read.blob, index)):
                whole_chunk = len(read.indexes) == 1 and read.length == CHUNK_SIZE
                if not whole_chunk:
                    self.chunks.remember(read.blob.spec, index, chunk)
        if chunk is None and read.blob.damaged:
            self.scheduler.want(read.blob)
        return chunk

    def _resume(self, reads: list[Read]) -> None:
        """Answer straight from the fetch buffers where that is possible."""
        for read in reads:
            found = (self._in_memory(read, index) for index in read.indexes)
            chunks = [chunk for chunk in found if chunk]
            if len(chunks) == len(read.indexes):
                self._answer(read, chunks)
            else:
                self.readers.submit(self._serve, read)

    def _ready(self, blob: Blob, reads: list[Read]) -> None:
        for read in reads:
            self.readers.submit(self._serve, read)
        self.readers.submit(self._advance, blob)

    def _advance(self, blob: Blob) -> None:
        """Take a blob's next step towards its final name, if it is ready for one."""
        if blob.refusal:
            self.scheduler.settle(blob, blob.refusal)
            return
        with self.scheduler.lock:
            if blob.finishing or blob.needs_table or not blob.all_stored:
                return
            if not blob.whole:
                blob.finishing = True
                self.scheduler.want(blob)
                self.checker.finish_soon(blob, self._finished)
                return
            from_origin, blob.from_origin = blob.from_origin, False
            bad_volumes, blob.bad_volumes = blob.bad_volumes, set()
        if from_origin or bad_volumes:
            self.write_through.submit(blob.spec, blob.snapshot, bad_volumes)
        self._events.completed(blob.snapshot)
        self.scheduler.settle(blob, None)

    def _finished(self, blob: Blob, error: ModelcacheError | None) -> None:
        blob.finishing = False
        if error:
            self.scheduler.fail(blob, [], error)
        else:
            self._advance(blob)

    def _failed(self, blob: Blob, error: ModelcacheError) -> None:
        if not isinstance(error, NoRoom):
            log.error("cannot fetch blob %s: %s", blob.spec.blob, error)
            self._events.failed(blob.snapshot, error)

    def _evicted(self, items: list[Item]) -> None:
        self.statistics.evictions += len(items)
        digests = [item.blob for item in items]
        self.blobs.let_go(set(digests))
        self._events.evicted(digests)

    def fill(self, specs: Iterable[BlobSpec], snapshot: str, verify: bool = True) -> None:
        """Block until these blobs are whole in the CAS. Raises the first failure."""
        outcomes: SimpleQueue[ModelcacheError | None] = SimpleQueue()
        fetching: list[Blob] = []
        unfinished = 0

        def collect() -> int:
            try:
                error = outcomes.get(timeout=0.02)
            except Empty:
                return 0
            if error:
                raise error.bare()
            return 1

        for spec in specs:
            while len(fetching) >= self._window or unfinished >= _MAX_UNFINISHED:
                unfinished -= collect()
                # A blob that only awaits its whole check leaves room for the next.
                fetching = [blob for blob in fetching if not (blob.whole or blob.finishing)]
            if spec.size:
                blob = self.blobs.get(spec, look_again=True)
                if blob.refusal:
                    raise blob.refusal.with_traceback(None)
                blob.snapshot = snapshot
                if verify and blob.complete and not spec.table:
                    self.blobs.read(blob, 0)  # a small blob has no stamp to vouch for it
                if self.scheduler.want(blob, watcher=outcomes.put):
                    fetching.append(blob)
                    unfinished += 1
                    self._advance(blob)
        while unfinished:
            unfinished -= collect()

    def close(self) -> None:
        parts = (self.scheduler, self._speculation, self.readers, self.checker, self.write_through)
        for part in parts:
            part.close()
