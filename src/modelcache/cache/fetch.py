"""Carries out a run: from each source in turn, receive a chunk, verify it, store it, serve it."""

import os
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import BinaryIO

from blake3 import blake3

from modelcache.cache.blob import CLAIMED, STORED, TABLE, Blob, Read
from modelcache.cache.blobs import Blobs
from modelcache.cache.cas import Cas
from modelcache.cache.events import Events
from modelcache.cache.run import Run
from modelcache.cache.scheduler import Scheduler
from modelcache.cache.statistics import Statistics
from modelcache.errors import Corrupt, ModelcacheError, NoRoom, NotFound, Unavailable
from modelcache.snapshot.digests import CHUNK_SIZE, DIGEST_SIZE
from modelcache.snapshot.layout import blob_key
from modelcache.sources.buffers import Chunk
from modelcache.sources.direct_io import DirectFile
from modelcache.sources.registry import Registry
from modelcache.sources.source import Operation, Source

_PROGRESS_SECONDS = 0.1
_ABSENCE_SECONDS = 1


@dataclass
class Fetcher:
    cas: Cas
    blobs: Blobs
    registry: Registry
    scheduler: Scheduler
    statistics: Statistics
    events: Events
    resume: Callable[[list[Read]], None]
    progressed: Callable[[Blob], None]

    def fetch(self, run: Run) -> ModelcacheError | None:
        """Returns why the run's next chunk could not be had, if one could not."""
        blob = run.blob
        if run.start == TABLE:
            transfer: _Transfer = _TableTransfer(self, run)
        elif (digests := blob.digests(run.start, run.end)) is None and run.end - run.start > 1:
            return None  # the table was dropped, and will be fetched first
        else:
            keep = not blob.spec.table or self.blobs.make_room(blob, for_all=run.speculative)
            if run.speculative and not keep:
                return _no_room(blob)
            transfer = _ChunkTransfer(self, run, digests, keep)
        try:
            return self._try_sources(run, transfer)
        except NoRoom:
            return _no_room(blob)
        finally:
            if blob.spec.table and not blob.whole and run.next > max(run.start, 0):
                self._record_progress(blob)
            self.progressed(blob)

    def _record_progress(self, blob: Blob) -> None:
        now = time.monotonic()
        if now - blob.recorded_at > _PROGRESS_SECONDS or not blob.has(CLAIMED):
            blob.recorded_at = now
            done = min(blob.count(STORED) * CHUNK_SIZE, blob.spec.size)
            self.cas.ledger.progress(blob.spec.key, done)

    def _try_sources(self, run: Run, transfer: "_Transfer") -> ModelcacheError | None:
        failures: dict[Source, ModelcacheError] = {}
        sources, now = self.registry.fill_order(), time.monotonic()
        absent_until = run.blob.absent_until if run.start != TABLE else {}
        # One that has just lacked the blob goes last, or every run would wait to hear that again.
        for source in sorted(sources, key=lambda source: absent_until.get(source.id, 0) > now):
            try:
                with source.reading(urgent=not run.speculative) as operation:
                    run.source, run.progress_at = source, time.monotonic()
                    transfer.receive_from(source, operation)
                transfer.finish()
                return None
            except _Superseded:
                return None
            except Corrupt as error:
                self.statistics.corrupt_chunks += 1
                if source.kind == "volume" and source.id not in run.blob.bad_volumes:
                    run.blob.bad_volumes.add(source.id)
                    self.scheduler.want(run.blob)  # only a whole copy can repair it
                failures[source] = error.bare()
            except (NotFound, Unavailable) as error:
                failures[source] = error.bare()
                if isinstance(error, NotFound):
                    absent_until[source.id] = now + _ABSENCE_SECONDS
            finally:
                run.source = None
            if run.next >= run.end or run.superseded:
                return None
        errors = [failures[source] for source in sources]
        if not self.registry.active("origin"):
            errors.append(Unavailable("no origin is in use"))
        # While any source has not answered, a good copy may yet turn up.
        for kind in (Unavailable, Corrupt):
            for failure in reversed(errors):
                if isinstance(failure, kind):
                    return failure
        return errors[-1]


def _no_room(blob: Blob) -> NoRoom:
    return NoRoom(f"the cache has no room for blob {blob.spec.blob} of {blob.spec.size} bytes")


class _Superseded(Exception):
    pass


class _Transfer:
    """Receives from a store on behalf of one run."""

    _source: Source
    _operation: Operation

    def __init__(self, fetcher: Fetcher, run: Run) -> None:
        self._fetcher = fetcher
        self._run = run

    @property
    def abandoned(self) -> bool:
        return self._run.superseded and not self._run.may_still_win

    def receive_from(self, source: Source, operation: Operation) -> None:
        self._source, self._operation = source, operation

    def finish(self) -> None:
        """Called once the source has been let go."""


class _ChunkTransfer(_Transfer):
    def __init__(self, fetcher: Fetcher, run: Run, digests: bytes | None, keep: bool) -> None:
        """Only a run of one chunk can start without its digests."""
        super().__init__(fetcher, run)
        self._digests = digests
        self._unchecked: tuple[Chunk, int] | None = None
        self._keep = keep
        self._arrivals: list[float] = []

    def receive_from(self, source: Source, operation: Operation) -> None:
        super().receive_from(source, operation)
        run, spec = self._run, self._run.blob.spec
        offset, began = run.next * CHUNK_SIZE, time.monotonic()
        times = self._arrivals
        times.clear()
        length = min(run.end * CHUNK_SIZE, spec.size) - offset
        source.store.stream(blob_key(spec.blob), offset, length, self)
        if len(times) > 1 and not source.can_hang:
            between = (times[-1] - times[0]) / (len(times) - 1)
            self._fetcher.scheduler.pace.observe(times[0] - began, between)

    def filled(self, chunk: Chunk, length: int) -> None:
        self._arrivals.append(time.monotonic())
        self._count(length)
        if self._digests is None:
            self._unchecked = chunk, length
        else:
            self._accept(chunk, length, self._digests)

    def finish(self) -> None:
        if self._unchecked:
            run, (chunk, length) = self._run, self._unchecked
            run.source = self._unchecked = None
            self._fetcher.scheduler.wait_for_table(run.blob)
            if digests := run.blob.digests(run.start, run.end):
                self._accept(chunk, length, digests)

    def _accept(self, chunk: Chunk, length: int, digests: bytes) -> None:
        fetcher, run = self._fetcher, self._run
        blob, index = run.blob, run.next
        expected = digests[(index - run.start) * DIGEST_SIZE :][:DIGEST_SIZE]
        if blake3(chunk.buffer[:length]).digest() != expected:
            fetcher.blobs.recheck_table(blob)
            raise Corrupt(
                f"chunk {index} of blob {blob.spec.blob} in {self._source.store.location} does not "
                "match its snapshot; run `modelcache verify`, then publish with --repair"
            )
        blob.from_origin |= self._source.kind == "origin"
        # What follows waits on our own disk, which says nothing about the source.
        run.source, self._operation.watched = None, False
        if blob.spec.table:
            file = fetcher.blobs.write(blob, index, chunk) if self._keep else None
        else:
            fetcher.resume(fetcher.scheduler.offer(blob, index, chunk))
            file = fetcher.blobs.put_small(blob, chunk)
        with fetcher.scheduler.lock:
            stored = file is not None and file is blob.file
            ready = fetcher.scheduler.arrived(run, index, chunk, stored)
        fetcher.resume(ready)
        if file is None and run.speculative:
            raise _no_room(blob)
        if run.next < run.end:
            if run.superseded:
                raise _Superseded
            self._operation.progressed()
            run.source, self._operation.watched = self._source, self._source.can_hang

    def _count(self, length: int) -> None:
        statistics, from_origin = self._fetcher.statistics, self._source.kind == "origin"
        if from_origin:
            statistics.network_bytes += length
        elif self._source.kind == "volume":
            statistics.volume_bytes += length
        self._fetcher.events.fetched(self._run.blob.snapshot, length if from_origin else 0)


class _TableTransfer(_Transfer):
    """A table is checked as a whole, so it waits in a nameless file until it has all arrived."""

    def _new_spool(self, size: int) -> BinaryIO:
        cas = self._fetcher.cas
        with suppress(OSError):
            if size > CHUNK_SIZE and cas.free_disk() > size:
                return tempfile.TemporaryFile(dir=cas.root, buffering=0)
        return open(os.memfd_create("chunk-table"), "wb", buffering=0)

    def receive_from(self, source: Source, operation: Operation) -> None:
        super().receive_from(source, operation)
        fetcher, blob = self._fetcher, self._run.blob
        digest, size = str(blob.spec.table), blob.spec.table_size
        self._hasher = blake3()
        with self._new_spool(size) as self._spool:
            source.store.stream(blob_key(digest), 0, size, self)
            table = DirectFile(f"/proc/self/fd/{self._spool.fileno()}")
        if self._hasher.hexdigest() != digest:
            if self._run.superseded:  # it may have been cut short
                raise _Superseded
            raise Corrupt(f"chunk table {digest} in {source.store.location} is damaged")
        self._run.source, operation.watched = None, False
        table.use_page_cache()
        blob.table = table
        fetcher.resume(fetcher.scheduler.arrived(self._run, TABLE, None, stored=False))
        blob.from_origin |= source.kind == "origin"
        if fetcher.cas.put(digest, size, table.chunks()):
            fetcher.blobs.load_table(blob, replace=True)

    def filled(self, chunk: Chunk, length: int) -> None:
        self._run.progress_at = time.monotonic()
        self._operation.progressed()
        self._hasher.update(chunk.buffer[:length])
        self._spool.write(chunk.buffer[:length])
