"""Chunk buffers, and the few verified chunks that are kept in memory.

No one waits for a buffer. Their number is bounded by who can hold one: a connection, a disk
reader, a slot among the recent chunks, or one of a limited number of waiting reads.
"""

import threading

from cachetools import LRUCache

from modelcache.snapshot.digests import CHUNK_SIZE, BlobSpec
from modelcache.sources.direct_io import chunk_buffers


class Chunk:
    """A buffer on loan, returned when the last reference to this object goes."""

    __slots__ = ("__weakref__", "_free", "buffer")

    def __init__(self, buffer: memoryview, free: list[memoryview]) -> None:
        self.buffer = buffer
        self._free = free

    def __del__(self) -> None:
        self._free.append(self.buffer)


class Chunks:
    def __init__(self, recent: int) -> None:
        self._free: list[memoryview] = []
        self._recent: LRUCache[tuple[BlobSpec, int], Chunk] = LRUCache(recent)
        self._lock = threading.Lock()
        self.allocated_bytes = 0

    def borrow(self) -> Chunk:
        try:
            buffer = self._free.pop()
        except IndexError:
            buffer, spare = chunk_buffers()
            self._free.append(spare)
            self.allocated_bytes += 2 * CHUNK_SIZE
        return Chunk(buffer, self._free)

    def remember(self, spec: BlobSpec, index: int, chunk: Chunk) -> None:
        with self._lock:
            self._recent[spec, index] = chunk

    def recall(self, spec: BlobSpec, index: int) -> Chunk | None:
        with self._lock:
            return self._recent.get((spec, index))
