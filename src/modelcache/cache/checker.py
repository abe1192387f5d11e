"""Whole-file checks, and the trust that passthrough rests on.

The kernel reads a passthrough file without us, so no chunk of it is verified on the way. A blob
earns that by matching its digest in this boot, and keeps it for as long as its inode, size and
ctime stay the same. From there it is as safe as any local file, and a slow scrub looks for rot.
"""

import errno
import logging
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from modelcache.cache.blob import Blob
from modelcache.cache.blobs import Blobs
from modelcache.cache.cas import Cas
from modelcache.cache.ledger import Item
from modelcache.cache.statistics import Statistics
from modelcache.errors import Corrupt, ModelcacheError, NoRoom, Unavailable
from modelcache.snapshot.digests import BlobSpec
from modelcache.sources.direct_io import DirectFile
from modelcache.threads import Pool

log = logging.getLogger(__name__)

# A check takes CPU from readers, so it waits for a lull in their reads, but not for ever.
_LULL_SECONDS = 0.05
_MAX_DELAY_SECONDS = 10
_SCRUB_BYTES_PER_SECOND = 32 << 20


class Checker:
    def __init__(self, cas: Cas, blobs: Blobs, statistics: Statistics) -> None:
        self._cas = cas
        self._blobs = blobs
        self._statistics = statistics
        self._boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self._pool = Pool("check", 2)
        self._queued: set[BlobSpec] = set()
        self.last_read_at = 0.0
        self.on_trusted: Callable[[BlobSpec], None] = lambda _: None

    def _stamp(self, status: os.stat_result) -> str:
        return f"{self._boot}:{status.st_ino}:{status.st_size}:{status.st_ctime_ns}"

    def trusted(self, spec: BlobSpec) -> tuple[DirectFile, str] | None:
        """The blob's file and its stamp, if it is unchanged since it was checked."""
        file = self._cas.open_whole(spec.blob, spec.size)
        if file and (stamp := self._stamp(os.fstat(file.fd))) == self._cas.ledger.stamp_of(
            spec.blob
        ):
            return file, stamp
        return None

    def _yielding(self) -> Callable[[int], None]:
        deadline = time.monotonic() + _MAX_DELAY_SECONDS

        def pause(_: int) -> None:
            while (now := time.monotonic()) < min(self.last_read_at + _LULL_SECONDS, deadline):
                time.sleep(self.last_read_at + _LULL_SECONDS - now)

        return pause

    def finish_soon(self, blob: Blob, then: Callable[[Blob, ModelcacheError | None], None]) -> None:
        """Check a blob whose every chunk is on disk, and give it its final name."""
        pause = self._yielding()

        def finish() -> None:
            error: ModelcacheError | None = None
            try:
                self._finish(blob, pause)
            except ModelcacheError as failure:
                error = failure
            except Exception as bug:  # with no error, it would be tried again at once, for ever
                error = Unavailable(repr(bug))
                raise
            finally:
                then(blob, error)

        self._pool.submit(finish)

    def _finish(self, blob: Blob, pause: Callable[[int], None]) -> None:
        spec, file = blob.spec, blob.file
        if file is None or blob.whole:
            return
        try:
            self._check_and_install(blob, file, pause)
        except FileNotFoundError:  # evicted, wiped or moved away meanwhile
            self._blobs.start_again(blob, file)
        except OSError as error:
            self._cas.note_fault(error)
            raise NoRoom(f"cannot store blob {spec.blob}: {error.strerror}") from None

    def _check_and_install(
        self, blob: Blob, file: DirectFile, pause: Callable[[int], None]
    ) -> None:
        spec = blob.spec
        if os.fstat(file.fd).st_size > spec.size:  # no chunk covers the excess
            os.ftruncate(file.fd, spec.size)
        modified = os.fstat(file.fd).st_mtime_ns
        if (digest := self._blobs.digest_of(file, pause)) != spec.blob:
            # Reading each chunk marks the bad ones, which are then fetched again.
            sound = sum(self._blobs.read(blob, index) is not None for index in range(spec.chunks))
            if sound == spec.chunks and digest is None:
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            if sound == spec.chunks and os.fstat(file.fd).st_mtime_ns == modified:
                blob.refusal = Corrupt(f"chunk table {spec.table} is not that of blob {spec.blob}")
                self._cas.remove(spec.key)
                raise blob.refusal
            return
        self._cas.install(spec, file)
        if (status := os.fstat(file.fd)).st_mtime_ns == modified:
            self._trust(spec, self._stamp(status))
        self._blobs.locate(blob)

    def _trust(self, spec: BlobSpec, stamp: str) -> None:
        self._cas.ledger.record(Item(spec.blob, spec.blob, spec.size), done=spec.size)
        self._cas.ledger.stamp(spec.blob, stamp)
        self.on_trusted(spec)

    def check_soon(self, spec: BlobSpec) -> None:
        def check() -> None:
            try:
                if not self.trusted(spec):
                    self.check(spec, pause)
            finally:
                self._queued.discard(spec)

        if spec not in self._queued:
            self._queued.add(spec)
            pause = self._yielding()
            self._pool.submit(check)

    def check(self, spec: BlobSpec, pause: Callable[[int], None] | None = None) -> None:
        """Trust a whole blob, or remove it."""
        file = self._cas.open_whole(spec.blob, spec.size)
        if file is None:
            self._cas.ledger.stamp(spec.blob, None)
            return
        stamp = self._stamp(os.fstat(file.fd))
        if self._blobs.digest_of(file, pause) == spec.blob:
            self._trust(spec, stamp)
        elif os.fstat(file.fd).st_nlink:
            log.error("blob %s in the cache is damaged, and is dropped", spec.blob)
            self._statistics.corrupt_chunks += 1
            self._cas.remove(spec.blob)
            self._blobs.let_go([spec.blob])

    def scrub(self, interval: float, stop: threading.Event) -> None:
        """Slowly check again each trusted blob that has gone `interval` seconds without."""

        def pause(length: int) -> None:
            stop.wait(length / _SCRUB_BYTES_PER_SECOND)

        due = time.time() - interval
        while not stop.is_set() and (item := self._cas.ledger.longest_unchecked(due)):
            self.check(BlobSpec(item.blob, item.bytes), pause)

    def close(self) -> None:
        self._pool.close()
