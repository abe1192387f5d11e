"""The cache's files, and the eviction that keeps them within their bound.

Whole blobs and manifests lie where they do in any store. A blob that is being filled is a sparse
file under `partial/`, and its holes are the chunks that it lacks. After a power cut it may claim
too much, which is harmless, since every chunk is checked when it is read back.

Several processes can share a cache. They only ever write verified bytes at their true offsets, and
a file is only ever removed by unlink, so that a reader's mapping of it stays whole.
"""

import errno
import fcntl
import logging
import os
import signal
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress

from modelcache.cas.ledger import Item, Ledger, Use
from modelcache.disk import checksums
from modelcache.disk.direct import BLOCK, DirectFile, OpenFile
from modelcache.errors import Invalid, NoRoom, Unavailable
from modelcache.settings import format_size
from modelcache.snapshot import layout
from modelcache.snapshot.digests import CHUNK_SIZE, BlobSpec, is_digest
from modelcache.sources import DirectoryStore
from modelcache.threads import map_ahead

log = logging.getLogger(__name__)

_PARTIAL, _CHECKSUMS = "partial/", "checksums/"
# Left free for the state and for others, whatever the cache size allows.
_HEADROOM_SHARE, _MAX_HEADROOM = 0.02, 1 << 30
_ABANDONED_SECONDS = 3600
_RECONCILE_SECONDS = 3600
_ARRIVAL_SECONDS = 60
_PUT_PATIENCE_SECONDS = 1
_MANY = 16
# What the ledger takes for an item, and for each file of a snapshot, with its indexes.
_ITEM_ROW_BYTES, NEED_ROW_BYTES = 640, 200


def cost_of(size: int) -> int:
    """The disk that a file of this size takes: its blocks, directory, checksums and record."""
    notes = checksums.position_of(size) + BLOCK if size > CHUNK_SIZE else 0
    return -(-size // BLOCK) * BLOCK + BLOCK + notes + _ITEM_ROW_BYTES


class Cas:
    def __init__(self, root: str, limit: int, ledger: Ledger) -> None:
        self.root = root
        self.limit = limit
        self.ledger = ledger
        self.fault: str | None = None
        """Why the disk last refused a write, until it takes one."""
        self.spare: list[Callable[[], Iterable[str]]] = []
        """Each gives digests that are in use, which eviction leaves alone."""
        self.on_evicting: list[Callable[[], None]] = []
        self.on_doubting: Callable[[str], None] = lambda blob: None
        """Is called before we look whether the kernel still uses a blob that it was lent."""
        self.on_damage: Callable[[], None] = lambda: None
        self.on_evicted: list[Callable[[list[Item]], None]] = []
        self._store = DirectoryStore(root)
        self._room = threading.Lock()
        marker = self._store.read_marker()
        if marker and marker.role != "cas":
            raise Invalid(
                f"{root} is a store with the role {marker.role!r}, and eviction would delete its "
                "blobs; give another --cache-dir"
            )
        self._make_directories()

    def _make_directories(self) -> None:
        try:
            os.makedirs(self.root, mode=0o700, exist_ok=True)
            for directory in (_PARTIAL, _CHECKSUMS):
                os.makedirs(f"{self.root}/{directory}", exist_ok=True)
            if not self._store.stat(layout.MARKER):
                self._store.write(layout.MARKER, layout.encode_marker("cas"))
        except (OSError, Unavailable) as error:
            self.note_fault(error)

    def note_fault(self, error: Exception) -> None:
        if not self.fault:
            log.warning("cannot write the cache (%s); serving from memory meanwhile", error)
        self.fault = str(error)

    def path(self, name: str) -> str:
        """Where the item of this name lies."""
        if name.endswith(".json"):
            return f"{self.root}/{layout.SNAPSHOTS}{name}"
        return f"{self.root}/{_PARTIAL + name if '-' in name else layout.blob_key(name)}"

    def checksums_path(self, blob: str) -> str:
        return f"{self.root}/{_CHECKSUMS}{blob}"

    def open_named(self, blob: str, size: int) -> DirectFile | None:
        with suppress(OSError):
            file = DirectFile(self.path(blob), size)
            if os.fstat(file.fd).st_size == size:
                return file
        return None

    def has_a_file_for(self, spec: BlobSpec) -> bool:
        """In this order, a blob that is getting its final name cannot be missed."""
        return os.access(self.path(spec.key), os.F_OK) or os.access(self.path(spec.blob), os.F_OK)

    def open_blob(self, spec: BlobSpec) -> tuple[DirectFile | None, bool]:
        """A blob's file, and whether it has its final name, which it may get at any moment."""
        if not (file := self.open_named(spec.blob, spec.size)):
            with suppress(OSError):
                return DirectFile(self.path(spec.key), spec.size), False
            file = self.open_named(spec.blob, spec.size)
        return file, file is not None

    def put(self, name: str, pieces: Iterable[bytes], cost: int, use: Use) -> bool:
        """Store a chunk table or a manifest that is already verified, if there is room."""
        item, staged = Item(name, name[:64], cost), f"{name[:64]}-{uuid.uuid4().hex}.new"
        if not self.reserve([(item, 0, use)], patience=_PUT_PATIENCE_SECONDS):
            return False
        try:
            with open(self.path(staged), "wb") as file:
                file.writelines(pieces)
                file.flush()
                os.fdatasync(file.fileno())
                size = file.tell()
            self.rename(staged, name)
        except OSError as error:
            self.note_fault(error)
            self.remove([staged, name])
            return False
        self.ledger.progress([(size, name)])
        return True

    def rename(self, old: str, new: str) -> None:
        source, target = self.path(old), self.path(new)
        for attempts_left in (2, 1, 0):  # an eviction may remove the directory in between
            try:
                os.makedirs(os.path.dirname(target), exist_ok=True)
                os.rename(source, target)
                break
            except FileNotFoundError:
                if not attempts_left:
                    raise
        self.fault = None

    def remove(self, names: Collection[str]) -> None:
        if len(names) < _MANY:
            removals: Iterable[None] = map(self._unlink, names)
        else:  # each may wait for the disk to discard its blocks
            removals = map_ahead("remove", self._unlink, names, _MANY)
        deque(removals, maxlen=0)
        self.ledger.forget(names)

    def _unlink(self, name: str) -> None:
        with suppress(OSError):
            os.unlink(path := self.path(name))
            if is_digest(name):
                os.rmdir(directory := os.path.dirname(path))
                os.rmdir(os.path.dirname(directory))
        with suppress(OSError):
            os.unlink(self.checksums_path(name[:64]))

    def free_bytes(self) -> int:
        """What can be added without evicting anything."""
        if not os.path.exists(f"{self.root}/{_CHECKSUMS}"):  # the cache was wiped
            self._make_directories()
        disk = os.statvfs(self.root)
        if disk.f_flag & os.ST_RDONLY:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), self.root)
        headroom = min(disk.f_blocks * disk.f_frsize * _HEADROOM_SHARE, _MAX_HEADROOM)
        on_disk = int(disk.f_bavail * disk.f_frsize - headroom)
        return min(self.limit - self.ledger.used_bytes(), on_disk)

    def in_use(self) -> set[str]:
        return {digest for source in self.spare for digest in source()}

    def reserve(
        self, items: Sequence[tuple[Item, int, Use]], urgent: bool = False, patience: float = -1
    ) -> bool:
        """Count files at these costs, evicting others for them. False if they cannot all fit.

        Only what is `urgent` evicts its own family, or fetching ahead would undo its own work.
        `patience` limits the wait for another thread, which may be freeing a huge file.
        """
        if not self._room.acquire(timeout=patience):
            return False
        try:
            growth = self.ledger.growth_from(item for item, _, _ in items)
            if growth > self.limit:
                return False
            if (needed := growth - self.free_bytes()) > 0 and growth:
                spared = {item.blob for item, _, _ in items}
                victims = self._victims(needed, spared, items[0][2], urgent)
                if sum(victim.cost for victim in victims) < needed:
                    return False
                self._drop(victims)
            self.ledger.add(items)
        except (OSError, Unavailable) as error:
            self.note_fault(error)
            return False
        finally:
            self._room.release()
        return True

    def require_room_for(self, snapshot: str, name: str) -> None:
        """Raise `NoRoom` unless all of a snapshot fits beside what is held or in use."""
        missing, owed = self.ledger.lacking(snapshot)
        try:
            room = self.free_bytes() + self.ledger.evictable_bytes(snapshot, self.in_use()) - owed
        except OSError:
            room = 0
        if missing > max(room, 0):
            raise NoRoom(
                f"{name} needs {format_size(missing)} more, and the cache of "
                f"{format_size(self.limit)} can free {format_size(max(room, 0))}; "
                "unpin something, free its disk or raise --cache-size"
            )

    def _victims(self, needed: int, spared: set[str], use: Use, urgent: bool) -> list[Item]:
        """The first items that add up to `needed` bytes, or else all that may go."""
        victims, may_go = [], self._test_of_disuse(spared | {use.snapshot})
        for item in filter(may_go, self.ledger.candidates(use.family, urgent)):
            victims.append(item)
            if (needed := needed - item.cost) <= 0:
                break
        return victims

    def _test_of_disuse(self, spared: set[str]) -> Callable[[Item], bool]:
        for let_go in self.on_evicting:
            let_go()
        spared = spared | self.in_use()
        return lambda item: not (item.blob in spared or (item.lent and self._is_mapped(item)))

    def _is_mapped(self, item: Item) -> bool:
        """No one tells us of a passthrough mapping, but it makes the kernel refuse a lease."""
        self.on_doubting(item.blob)
        try:
            file = OpenFile(self.path(item.name))
            fcntl.fcntl(file.fd, fcntl.F_SETSIG, signal.SIGURG)  # the default would kill us
            fcntl.fcntl(file.fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        except OSError as error:
            return error.errno == errno.EAGAIN
        return False

    def evict(self, items: Iterable[Item], even_if_open: bool = False) -> int:
        """Remove those that are not in use. Returns the bytes freed."""
        may_go = None if even_if_open else self._test_of_disuse(set())
        self._drop(victims := list(filter(may_go, items)))
        return sum(item.cost for item in victims)

    def _drop(self, items: list[Item]) -> None:
        self.remove([item.name for item in items])
        for tell in self.on_evicted if items else ():
            tell(items)

    def reconcile_if_due(self) -> None:
        """Bring the ledger in line with the disk, and the disk within the limit."""
        is_due = abs(time.time() - self.ledger.reconciled_at) > _RECONCILE_SECONDS
        if is_due or self._lost(self.ledger.oldest_and_newest()):
            self.reconcile()

    def _lost(self, items: Iterable[Item]) -> list[Item]:
        lost = [item for item in items if not os.path.exists(self.path(item.name))]
        # Room is reserved before a file is made, by other processes too. It may be there by now.
        coming = self.in_use() | self.ledger.awaited(_ARRIVAL_SECONDS) if lost else ()
        return [i for i in lost if i.blob not in coming and not os.path.exists(self.path(i.name))]

    def reconcile(self) -> None:
        self._make_directories()
        with suppress(Unavailable):
            self.ledger.add([])  # with a ledger that takes no writes, there is no point
            self._drop(self._lost(self.ledger.items()))
            for prefix in (layout.BLOBS, _PARTIAL, layout.SNAPSHOTS):
                for entry in self._store.walk(prefix):
                    self._adopt(entry.key.rpartition("/")[2], entry.modified)
            for blob in self._store.children(_CHECKSUMS):
                if not (self.ledger.done_of([blob])[blob] or blob in self.in_use()):
                    self._store.delete(_CHECKSUMS + blob)
            self.ledger.reconciled_at = time.time()
        with self._room:
            if (excess := self.ledger.used_bytes() - self.limit) > 0:
                self._drop(self._victims(excess, set(), Use(), urgent=False))

    def _adopt(self, name: str, modified: float) -> None:
        if name.endswith(".new"):
            if time.time() - modified > _ABANDONED_SECONDS:
                self.remove([name])
        elif is_digest(name[:64]) and not self.ledger.cost_of(name):
            with self._room, suppress(OSError):
                status = os.stat(self.path(name))
                partial = "-" in name
                size = min(status.st_size, status.st_blocks * 512) if partial else status.st_size
                item = Item(name, name[:64], cost_of(size))
                self.ledger.add_aged([(item, 0 if partial else size, modified)])
