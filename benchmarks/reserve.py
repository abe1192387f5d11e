"""Memory that is ready to use, for the timed parts.

Some VMs return free pages to their host within seconds, and pay 1 to 2 s/GB to get them back:
more than the reads that we time. So touched pages are held between samples, which keeps touching
them again cheap, and are freed just before each one.
"""

import mmap
from contextlib import contextmanager

_GIB = 1 << 30
_CAPACITY = 5 * _GIB
_MADV_POPULATE_WRITE = 23


class Reserve:
    def __init__(self):
        self._memory = mmap.mmap(-1, _CAPACITY, flags=mmap.MAP_PRIVATE)
        self._memory.madvise(mmap.MADV_HUGEPAGE)
        self._wanted = 0

    def refill(self, size=0):
        """Hold enough to read `size` bytes. It is quick just after a sample has freed its pages."""
        # rclone has each byte in memory twice, in its cache file and in its mount.
        self._wanted = max(self._wanted, min(2 * size + _GIB * bool(size), _CAPACITY))
        self._memory.madvise(_MADV_POPULATE_WRITE, 0, self._wanted)

    @contextmanager
    def lent(self, size):
        self.refill(size)
        self._memory.madvise(mmap.MADV_DONTNEED)
        yield


RESERVE = Reserve()
