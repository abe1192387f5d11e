"""The content-addressed store on local disk.

Whole blobs lie under `blobs/`, as in any store. A blob that is being filled is a sparse file
under `partial/`, and the filesystem's own record of holes is its chunk map. That map may claim
too much after a power cut, which is harmless: every chunk is verified when it is read back.

Several processes can share a CAS. They only ever write verified bytes at their true offsets, and
a file is only ever removed by unlink, so that a reader's mapping of it stays whole.
"""

import errno
import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from modelcache.cache.ledger import Item, Ledger
from modelcache.errors import Invalid, Unavailable
from modelcache.snapshot import layout
from modelcache.snapshot.digests import CHUNK_SIZE, BlobSpec, is_digest
from modelcache.sources import DirectoryStore
from modelcache.sources.direct_io import DirectFile

log = logging.getLogger(__name__)

_PARTIAL = "partial/"
# Left free for the state database and for others, whatever the cache size allows.
_HEADROOM_SHARE, _MAX_HEADROOM = 0.02, 1 << 30
_ABANDONED_SECONDS = 3600


class Cas:
    def __init__(self, root: str, limit: int, ledger: Ledger) -> None:
        self.root = root
        self.limit = limit
        self.ledger = ledger
        self.fault: str | None = None
        """Why the disk last refused a write, until it takes one."""
        self.busy: Callable[[], Collection[str]] = frozenset
        """The digests that are being filled, which eviction spares."""
        self.on_evicted: Callable[[list[Item]], None] = lambda _: None
        self._store = DirectoryStore(root)
        self._room = threading.Lock()
        marker = self._store.read_marker()
        if marker and marker.role != "cas":
            raise Invalid(
                f"{root} is a store with the role {marker.role!r}, and eviction would delete its "
                "blobs; give another --cache-dir"
            )
        self._prepare()

    def _prepare(self) -> None:
        try:
            os.makedirs(self.root, mode=0o700, exist_ok=True)
            os.makedirs(f"{self.root}/{_PARTIAL}", exist_ok=True)
            if not self._store.stat(layout.MARKER):
                self._store.write(layout.MARKER, layout.encode_marker("cas"))
        except (OSError, Unavailable) as error:
            self.note_fault(error)

    def note_fault(self, error: Exception) -> None:
        if not self.fault:
            log.warning("cannot write the cache (%s); serving from memory meanwhile", error)
        self.fault = str(error)

    def path(self, name: str) -> str:
        """Where a ledger name lies."""
        return f"{self.root}/{_PARTIAL + name if '-' in name else layout.blob_key(name)}"

    def open_whole(self, digest: str, size: int) -> DirectFile | None:
        with suppress(OSError):
            file = DirectFile(self.path(digest))
            if os.fstat(file.fd).st_size == size:
                return file
        return None

    def confirm(self, spec: BlobSpec) -> bool:
        """Whether a blob is whole on disk. If so, it counts as just used."""
        if not self.open_whole(spec.blob, spec.size):
            return False
        self.ledger.record(Item(spec.blob, spec.blob, spec.size), done=spec.size)
        self.ledger.touch(spec.blob, spec.table)
        return True

    def open_partial(self, spec: BlobSpec) -> DirectFile | None:
        with suppress(OSError):
            return DirectFile(self.path(spec.key), os.O_RDWR)
        return None

    def _create(self, name: str) -> DirectFile:
        try:
            return DirectFile(self.path(name), os.O_RDWR | os.O_CREAT)
        except FileNotFoundError:  # the cache was wiped
            self._prepare()
            return DirectFile(self.path(name), os.O_RDWR | os.O_CREAT)

    def create_partial(self, spec: BlobSpec) -> DirectFile:
        file = self._create(spec.key)
        os.ftruncate(file.fd, spec.size)
        return file

    def put(self, digest: str, size: int, pieces: Iterable[bytes | memoryview]) -> bool:
        """Store a small blob that is already verified, if there is room."""
        if not self.reserve(Item(digest, digest, size)):
            return False
        staged = f"{digest}-{uuid.uuid4().hex}.new"
        try:
            file = self._create(staged)
            with open(self.path(staged), "wb") as writer:
                writer.writelines(pieces)
            os.fdatasync(file.fd)
            self._rename(staged, digest)
        except OSError as error:
            self.note_fault(error)
            self.remove(staged)
            self.ledger.forget(digest)
            return False
        self.ledger.progress(digest, size)
        return True

    def install(self, spec: BlobSpec, file: DirectFile) -> None:
        """Give a partial file, which has matched its digest, the blob's final name."""
        os.fdatasync(file.fd)
        # By descriptor: another process may have put a new, unchecked file under the old name.
        staged = f"{spec.blob}-{uuid.uuid4().hex}.new"
        os.link(f"/proc/self/fd/{file.fd}", self.path(staged), src_dir_fd=file.fd)
        self._rename(staged, spec.blob)
        Path(self.path(staged)).unlink(missing_ok=True)  # renaming a file onto itself keeps both
        with self._room:
            self.remove(spec.key)
            self.ledger.record(Item(spec.blob, spec.blob, spec.size), done=spec.size)

    def _rename(self, name: str, digest: str) -> None:
        os.makedirs(os.path.dirname(self.path(digest)), exist_ok=True)
        os.rename(self.path(name), self.path(digest))
        self.fault = None

    def remove(self, name: str) -> None:
        with suppress(OSError):
            os.unlink(self.path(name))
        self.ledger.forget(name)

    def free_disk(self) -> int:
        try:
            disk = os.statvfs(self.root)
        except FileNotFoundError:
            self._prepare()
            disk = os.statvfs(self.root)
        if disk.f_flag & os.ST_RDONLY:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), self.root)
        headroom = min(disk.f_blocks * disk.f_frsize * _HEADROOM_SHARE, _MAX_HEADROOM)
        return int(disk.f_bavail * disk.f_frsize - headroom)

    def reserve(self, item: Item) -> bool:
        """Count a file at this size, evicting others for it. False if it cannot be made to fit."""
        with self._room:
            growth = item.bytes - self.ledger.bytes_of(item.name)
            try:
                if growth > 0 and not self._make_room(growth, item.blob):
                    return False
            except OSError as error:
                self.note_fault(error)
                return False
            if growth > 0:
                self.ledger.record(item)
            return True

    def _make_room(self, growth: int, spared: str = "") -> bool:
        needed = growth - min(self.limit - self.ledger.used_bytes(), self.free_disk())
        if needed <= 0:
            return True
        victims = self.ledger.victims(needed, {spared, *self.busy()})
        self.evict(victims)
        return bool(victims)

    def evict(self, items: list[Item]) -> None:
        for item in items:
            self.remove(item.name)
        if items:
            self.on_evicted(items)

    def looks_wiped(self) -> bool:
        """A cheap sign that files were removed behind the ledger's back."""
        return self.ledger.lost or any(map(self._is_lost, self.ledger.oldest_and_newest()))

    def _is_lost(self, item: Item) -> bool:
        return not os.path.exists(self.path(item.name)) and item.blob not in self.busy()

    def reconcile(self) -> None:
        """Bring the ledger in line with the disk, and the disk within the limit."""
        self._prepare()
        self.ledger.lost = False
        for item in self.ledger.items():
            if self._is_lost(item):
                self.ledger.forget(item.name)
        with suppress(Unavailable):
            for prefix in (layout.BLOBS, _PARTIAL):
                for entry in self._store.walk(prefix):
                    self._adopt(entry.key.rpartition("/")[2], entry.modified)
        with self._room:
            while self.ledger.used_bytes() > self.limit and (
                victims := self.ledger.victims(1, self.busy())
            ):
                self.evict(victims)

    def _adopt(self, name: str, modified: float) -> None:
        if name.endswith(".new"):
            if time.time() - modified > _ABANDONED_SECONDS:
                self.remove(name)
        elif is_digest(name[:64]) and not self.ledger.bytes_of(name):
            with self._room, suppress(OSError):
                status = os.stat(self.path(name))
                whole = is_digest(name)
                size = status.st_size if whole else min(status.st_size, status.st_blocks * 512)
                self.ledger.record(Item(name, name[:64], size), size * whole, modified)


def written_chunks(file: DirectFile, size: int) -> Iterator[range]:
    """The runs of chunks that a partial file has no hole in."""
    end = 0
    with suppress(OSError):  # ENXIO: no data from here on
        while end < size:
            start = os.lseek(file.fd, end, os.SEEK_DATA)
            end = min(os.lseek(file.fd, start, os.SEEK_HOLE), size)
            last = -(-size // CHUNK_SIZE) if end == size else end // CHUNK_SIZE
            yield range(-(-start // CHUNK_SIZE), last)
