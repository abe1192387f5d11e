"""Memory that is ready to use, for the timed parts.

Some VMs return free pages to their host within seconds, and pay 1 to 2 s/GB to get them back:
more than the reads that we time. Freeing a few GiB just before a run is not enough, as the host
takes them while the run lasts, which hurts the slower contestant most. So we hold touched pages
and free them at the pace at which the machine uses memory up.
"""

import mmap
import threading
from contextlib import contextmanager

_MIB = 1 << 20
_CAPACITY = 5 << 30
_STEP = 32 * _MIB
_HEADROOM = 256 * _MIB
_MADV_POPULATE_WRITE = 23


def _bytes_in_use():
    # MemFree would not do: it leaves out the gigabytes that can wait on per-CPU free lists.
    with open("/proc/meminfo") as lines:
        fields = map(str.split, lines)
        return sum(int(f[1]) << 10 for f in fields if f[0] in ("Cached:", "AnonPages:", "Slab:"))


class Reserve:
    def __init__(self):
        self._memory = mmap.mmap(-1, _CAPACITY, flags=mmap.MAP_PRIVATE)
        self._memory.madvise(mmap.MADV_HUGEPAGE)
        self._held = self._wanted = 0

    def refill(self, size=0):
        """Hold enough to read `size` bytes. It is quick just after a sample has freed its pages."""
        # rclone has each byte in memory twice, in its cache file and in its mount.
        self._wanted = max(self._wanted, min(2 * size + 4 * _HEADROOM * bool(size), _CAPACITY))
        while self._held + _STEP <= self._wanted:
            self._memory.madvise(_MADV_POPULATE_WRITE, self._held, _STEP)
            self._held += _STEP

    def _release_until(self, in_use):
        for _ in range(min(_bytes_in_use() - in_use, self._held) // _STEP):
            self._held -= _STEP
            self._memory.madvise(mmap.MADV_DONTNEED, self._held, _STEP)

    @contextmanager
    def lent(self, size):
        self.refill(size)
        in_use, done = _bytes_in_use() - _HEADROOM, threading.Event()

        def keep_pace():
            while not done.wait(0.01):
                self._release_until(in_use)

        self._release_until(in_use)
        pacer = threading.Thread(target=keep_pace)
        pacer.start()
        try:
            yield
        finally:
            done.set()
            pacer.join()


RESERVE = Reserve()
