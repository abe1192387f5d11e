"""Aligned buffers for direct I/O, which are reused for as long as they are needed.

No one waits for a buffer. Their number is bounded by who can hold one: a connection, a slot in a
fetcher's write queue, or a thread that reads the cache.
"""

import ctypes
import mmap
from contextlib import suppress
from typing import cast

from modelcache.snapshot.digests import CHUNK_SIZE

SMALL = 32 << 10
"""Up to this size, data is kept in ordinary memory and goes through the page cache."""

_HUGE_PAGE = 2 << 20

_free: list[memoryview] = []
_slabs = 0


def new_slab(size: int = 2 * CHUNK_SIZE) -> memoryview:
    """Room in huge pages, which make direct I/O several times cheaper."""
    whole_pages = size + -size % _HUGE_PAGE
    area = mmap.mmap(-1, whole_pages + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(area)) % _HUGE_PAGE
    with suppress(OSError):
        area.madvise(mmap.MADV_HUGEPAGE, start, whole_pages)
    return memoryview(area)[start : start + size]


class Buffer:
    """Room for up to one chunk, on loan until the last reference to this object goes."""

    __slots__ = ("_loan", "data")

    def __init__(self, size: int = CHUNK_SIZE) -> None:
        self._loan = None
        if size <= SMALL:
            self.data = memoryview(bytearray(size))
        else:
            self._loan = _borrow()
            self.data = self._loan[:size]

    @classmethod
    def over(cls, room: memoryview) -> Buffer:
        """In memory that the caller has, and goes on owning."""
        buffer = cls(0)
        buffer.data = room
        return buffer

    @property
    def whole(self) -> memoryview:
        """All of the room, since direct I/O reads in whole blocks."""
        return self.data if self._loan is None else self._loan

    def __del__(self, free: list[memoryview] = _free) -> None:
        if self._loan is not None:
            free.append(self._loan)


def _borrow() -> memoryview:
    global _slabs
    with suppress(IndexError):
        return _free.pop()
    slab = new_slab()
    _slabs += 1
    _free.append(slab[CHUNK_SIZE:])
    return slab[:CHUNK_SIZE]


def give_back(keep: int) -> None:
    """Free idle buffers until no more than `keep` remain in all. Only a whole slab can go."""
    global _slabs
    lone: dict[object, memoryview] = {}
    with suppress(IndexError):
        while 2 * (_slabs - 1) >= keep:
            half = _free.pop(0)
            if lone.pop(slab := half.obj, None) is None:
                lone[slab] = half
            else:
                cast(mmap.mmap, slab).madvise(mmap.MADV_DONTNEED)  # old views may keep it mapped
                _slabs -= 1
    _free.extend(lone.values())


def allocated_bytes() -> int:
    return _slabs * 2 * CHUNK_SIZE
