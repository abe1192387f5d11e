"""The few verified chunks that are kept in memory."""

import threading

from cachetools import LRUCache

from modelcache.snapshot.digests import BlobSpec
from modelcache.sources.buffers import Chunk


class Chunks:
    def __init__(self, recent: int) -> None:
        self._recent: LRUCache[tuple[BlobSpec, int], Chunk] = LRUCache(recent)
        self._lock = threading.Lock()
        self.lead = recent // 2
        """How far ahead of a reader a chunk can be and still be here when it is asked for."""

    def remember(self, spec: BlobSpec, index: int, chunk: Chunk) -> None:
        with self._lock:
            self._recent[spec, index] = chunk

    def recall(self, spec: BlobSpec, index: int) -> Chunk | None:
        with self._lock:
            return self._recent.get((spec, index))
