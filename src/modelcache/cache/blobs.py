"""Keeps each blob's state in step with its files in the CAS."""

import os
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from weakref import WeakValueDictionary

from blake3 import blake3
from cachetools import LRUCache

from modelcache.cache.blob import MISSING, STORED, Blob
from modelcache.cache.cas import Cas, written_chunks
from modelcache.cache.ledger import Item
from modelcache.cache.statistics import Statistics
from modelcache.snapshot.digests import CHUNK_SIZE, BlobSpec
from modelcache.sources.buffers import Chunk
from modelcache.sources.direct_io import DirectFile, allocate

# Each idle blob keeps two descriptors open.
_MAX_IDLE = 192


class Blobs:
    def __init__(
        self, cas: Cas, statistics: Statistics, lock: threading.RLock, memory: int
    ) -> None:
        self._cas = cas
        self._statistics = statistics
        self._lock = lock
        self._all: WeakValueDictionary[BlobSpec, Blob] = WeakValueDictionary()
        self._idle: LRUCache[BlobSpec, Blob] = LRUCache(
            memory, lambda blob: min(max(len(blob.chunks), memory // _MAX_IDLE), memory)
        )

    def get(self, spec: BlobSpec, look_again: bool = False) -> Blob:
        with self._lock:
            blob = self._idle.get(spec)
            if blob is None:
                blob = self._idle[spec] = self._all.setdefault(spec, Blob(spec))
        if look_again or not blob.located:
            self.locate(blob)
        return blob

    def locate(self, blob: Blob) -> None:
        """See what the disk holds now: another process may have added or removed files."""
        with blob.disk_lock:
            if blob.table and self._is_unlinked(blob.table) and blob.complete:
                blob.table = None
            if blob.whole and blob.file and self._is_current(blob.spec, blob.file):
                pass
            elif whole := self._cas.open_whole(blob.spec.blob, blob.spec.size):
                self._use(blob, whole, whole=True)
            elif not blob.file or blob.whole or self._is_unlinked(blob.file):
                self._use(blob, self._cas.open_partial(blob.spec) if blob.spec.table else None)
            self.load_table(blob)
            blob.located = True

    def start_again(self, blob: Blob, lost: DirectFile) -> None:
        """Let go of a file that is no longer in the CAS, whether or not it lives on elsewhere."""
        with blob.disk_lock:
            if blob.file is lost:
                self._use(blob, None)
        self.locate(blob)

    def _is_current(self, spec: BlobSpec, file: DirectFile) -> bool:
        with suppress(OSError):
            named = os.stat(self._cas.path(spec.blob))
            return os.path.samestat(named, os.fstat(file.fd)) and named.st_size == spec.size
        return False

    @staticmethod
    def _is_unlinked(file: DirectFile) -> bool:
        return os.fstat(file.fd).st_nlink == 0

    def _use(self, blob: Blob, file: DirectFile | None, whole: bool = False) -> None:
        stored = list(written_chunks(file, blob.spec.size)) if file and not whole else []
        with self._lock:
            blob.file, blob.whole, blob.damaged, blob.reserved = file, whole, False, 0
            blob.chunks[:] = blob.chunks.replace(bytes([STORED]), bytes([MISSING]))
            for indexes in [range(blob.spec.chunks)] if whole else stored:
                blob.chunks[indexes.start : indexes.stop] = bytes([STORED]) * len(indexes)

    def let_go(self, digests: Collection[str] | None = None) -> None:
        """Close removed files, whose space is not free until then, and look again on next use."""
        with self._lock:
            blobs = [b for b in self._all.values() if digests is None or b.spec.blob in digests]
        for blob in blobs:
            # Not waited for: its holder may be the one that is evicting.
            if blob.disk_lock.acquire(blocking=False):
                try:
                    if blob.file and self._is_unlinked(blob.file):
                        self._use(blob, None)
                        blob.located = False
                finally:
                    blob.disk_lock.release()

    def load_table(self, blob: Blob, replace: bool = False) -> None:
        """Take the chunk table from the CAS, if it is there and sound."""
        spec = blob.spec
        if spec.table and (replace or not blob.table):
            if not (file := self._cas.open_whole(spec.table, spec.table_size)):
                return
            if self.digest_of(file) == spec.table:
                file.use_page_cache()
                blob.table = file
            else:
                self._statistics.corrupt_chunks += 1
                self._cas.remove(spec.table)
                blob.table = None

    def recheck_table(self, blob: Blob) -> None:
        """After a mismatch, the table may be the one at fault."""
        if (table := blob.table) and self.digest_of(table) != blob.spec.table:
            blob.table = None
            self.load_table(blob)

    def digest_of(self, file: DirectFile, pause: Callable[[int], None] | None = None) -> str | None:
        hasher = blake3()
        with suppress(OSError):
            for piece in file.chunks_read_ahead():
                hasher.update(piece)
                if pause:
                    pause(len(piece))
            return hasher.hexdigest()
        return None

    def make_room(self, blob: Blob, for_all: bool) -> bool:
        """Reserve disk for the whole blob, or just for the chunks that are claimed."""
        spec = blob.spec
        if blob.file and self._is_unlinked(blob.file):
            self.locate(blob)
        with blob.disk_lock:
            size = spec.size
            if not for_all and blob.reserved < size:
                size = min((spec.chunks - blob.count(MISSING)) * CHUNK_SIZE, size)
            if blob.whole or (blob.file and size <= blob.reserved):
                return True
            if not self._cas.reserve(Item(spec.key, spec.blob, size)):
                return False
            try:
                blob.file = blob.file or self._cas.create_partial(spec)
                if for_all:
                    # Writes into allocated space can overlap, where writes into holes take turns.
                    allocate(blob.file.fd, size)
            except OSError as error:
                self._cas.note_fault(error)
                return False
            blob.reserved = size
            return True

    def write(self, blob: Blob, index: int, chunk: Chunk) -> DirectFile | None:
        """Put a verified chunk on disk. Returns the file that has it, if one does."""
        self._drop_damaged(blob)
        # The file may have been dropped or wiped since this chunk was asked for.
        if blob.file is None and not self.make_room(blob, for_all=False):
            return None
        with self._lock:
            file, present = blob.file, blob.whole or blob.chunks[index] == STORED
        if file and not present:
            try:
                file.write_from(chunk.buffer, index * CHUNK_SIZE, blob.spec.chunk_length(index))
            except OSError as error:
                self._cas.note_fault(error)
                return None
        return file

    def put_small(self, blob: Blob, chunk: Chunk) -> DirectFile | None:
        """Store a blob of one chunk, whose digest is that of the chunk."""
        spec = blob.spec
        if self._cas.put(spec.blob, spec.size, [chunk.buffer[: spec.size]]):
            self.locate(blob)
            return blob.file
        return None

    def _drop_damaged(self, blob: Blob) -> None:
        if blob.damaged:
            with blob.disk_lock:
                if blob.damaged:
                    self._cas.remove(blob.spec.blob)
                    self._use(blob, None)

    def read(self, blob: Blob, index: int) -> Chunk | None:
        """A chunk from disk, verified. A bad one is counted, and is missing from then on."""
        file, digest = blob.file, blob.digests(index, index + 1)
        if file is None or digest is None or blob.chunks[index] != STORED:
            return None
        chunk, length = Chunk(), blob.spec.chunk_length(index)
        with suppress(OSError):
            found = file.read_into(chunk.buffer, index * CHUNK_SIZE, length)
            if found == length and blake3(chunk.buffer[:length]).digest() == digest:
                return chunk
        self.recheck_table(blob)
        if file is blob.file and blob.digests(index, index + 1) == digest:
            self._bad(blob, index)
        return None

    def _bad(self, blob: Blob, index: int) -> None:
        with self._lock:
            if blob.chunks[index] == STORED:
                self._statistics.corrupt_chunks += 1
                blob.chunks[index] = MISSING
                blob.damaged = blob.whole
        if blob.damaged:
            self._cas.ledger.stamp(blob.spec.blob, None)
