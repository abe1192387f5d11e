"""The process's chunk buffers.

No one waits for a buffer. Their number is bounded by who can hold one: a connection, a disk
reader, a slot among the recent chunks, or one of a limited number of waiting reads.
"""

import mmap
from contextlib import suppress

from modelcache.snapshot.digests import CHUNK_SIZE

_free: list[memoryview] = []
_slabs: list[mmap.mmap] = []


class Chunk:
    """An aligned buffer on loan, returned when the last reference to this object goes."""

    __slots__ = ("__weakref__", "buffer")

    def __init__(self) -> None:
        try:
            self.buffer = _free.pop()
        except IndexError:
            # Two in one huge page, which makes direct I/O much cheaper.
            slab = mmap.mmap(-1, 2 * CHUNK_SIZE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with suppress(OSError):
                slab.madvise(mmap.MADV_HUGEPAGE)
            _slabs.append(slab)
            _free.append(memoryview(slab)[CHUNK_SIZE:])
            self.buffer = memoryview(slab)[:CHUNK_SIZE]

    def __del__(self, free: list[memoryview] = _free) -> None:
        free.append(self.buffer)


def allocated_bytes() -> int:
    return len(_slabs) * 2 * CHUNK_SIZE
