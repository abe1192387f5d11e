"""A blob's state on this node. It belongs to the content, never to a file handle."""

import os
import threading
import time
from collections.abc import Callable

from modelcache.errors import ModelcacheError
from modelcache.snapshot.digests import CHUNK_SIZE, DIGEST_SIZE, BlobSpec
from modelcache.sources.buffers import Chunk
from modelcache.sources.direct_io import DirectFile

MISSING, CLAIMED, STORED = 0, 1, 2
TABLE = -1
"""The index under which a blob's chunk table is waited for and fetched, like one more chunk."""

# Threads reorder a reader's requests a little. One tensor's faults make three readahead windows.
_NEAR_CHUNKS, _STEADY_READS = 8, 64

Answer = Callable[[list[memoryview] | ModelcacheError], None]
"""Gets the bytes, which are valid during the call only, or the reason that there are none."""

Watcher = Callable[[ModelcacheError | None], None]


class Blob:
    def __init__(self, spec: BlobSpec) -> None:
        self.spec = spec
        self.disk_lock = threading.Lock()
        """Held to change which files the blob has. Taken before the scheduler's lock."""
        self.located = False
        self.file: DirectFile | None = None
        self.whole = False
        self.damaged = False
        """A chunk of the whole file failed its check. It is replaced once a good copy turns up."""
        self.reserved = 0
        self.table: DirectFile | None = None
        """Read from disk a digest at a time, so that memory does not grow with the blob."""

        # All below is under the scheduler's lock.
        self.chunks = bytearray(spec.chunks + 1)
        self.waiters: dict[int, list[Read]] = {}
        self.demand: dict[int, None] = {}
        """The missing chunks that readers wait for, oldest first."""
        self.misses: set[int] = set()
        self.cursor = 0
        """Where speculation goes on from."""
        self.last_read = 0
        self._streak = 0
        self.snapshot = ""
        self.wanted = False
        self.hot = False
        self.watchers: list[Watcher] = []
        self.running = 0
        self.width: int | None = None
        """A limit on `running`, after the source asked us to slow down."""
        self.progress_at = 0.0
        self.failures = 0
        self.failing_since: float | None = None
        self.retry_at = 0.0
        self.mismatches: dict[int, int] = {}
        self.error: str | None = None
        """The last failure, as text: its traceback would keep files and buffers alive."""
        self.timed_out_at = 0.0
        self.refusal: ModelcacheError | None = None
        self.no_room_until = 0.0
        self.finishing = False
        self.from_origin = False
        self.bad_volumes: set[int] = set()
        self.absent_until: dict[int, float] = {}
        """By source id."""
        self.recorded_at = 0.0

    @property
    def needs_table(self) -> bool:
        return self.table is None and self.spec.table is not None

    @property
    def all_stored(self) -> bool:
        return not (self.has(MISSING) or self.has(CLAIMED))

    @property
    def complete(self) -> bool:
        return self.whole and not self.damaged

    def has(self, state: int) -> bool:
        """Fifty times as fast as `count`, which matters for each run of a huge blob."""
        return self.chunks.find(state, 0, TABLE) >= 0

    def count(self, state: int) -> int:
        return self.chunks.count(state, 0, TABLE)

    def note_read(self, index: int) -> None:
        """Speculation follows only a reader that keeps going.

        One that jumps would wait behind a long run each time, for chunks that demand gets at once.
        """
        self._streak = self._streak + 1 if abs(index - self.last_read) <= _NEAR_CHUNKS else 0
        self.last_read = index
        if not self.hot or self._streak > _STEADY_READS:
            self.cursor = index

    def next_missing(self) -> int | None:
        index = self.chunks.find(MISSING, self.cursor, TABLE)
        if index < 0:
            index = self.chunks.find(MISSING, 0, self.cursor)
        return index if index >= 0 else None

    def digests(self, start: int, end: int) -> bytes | None:
        """The digests of these chunks, end to end, if the table is at hand."""
        if self.spec.table is None:
            return bytes.fromhex(self.spec.blob)
        if table := self.table:
            try:
                return os.pread(table.fd, (end - start) * DIGEST_SIZE, start * DIGEST_SIZE)
            except OSError:
                self.table = None
        return None


class Read:
    """One reader's request, which is at most a chunk long."""

    __slots__ = ("answer", "blob", "held", "indexes", "length", "offset", "parked_at", "waiting")

    def __init__(self, blob: Blob, offset: int, length: int, answer: Answer) -> None:
        self.blob = blob
        self.offset = offset
        self.length = length
        self.answer = answer
        self.indexes = range(offset // CHUNK_SIZE, (offset + length - 1) // CHUNK_SIZE + 1)
        self.held: dict[int, Chunk] = {}
        self.waiting: set[int] = set()
        self.parked_at: float | None = None

    def waited(self) -> float:
        return time.monotonic() - self.parked_at if self.parked_at else 0
