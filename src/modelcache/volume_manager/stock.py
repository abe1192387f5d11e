"""The private store: job content that the origin lacks, and how long it stays."""

import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from modelcache.errors import Conflict, Invalid, NoRoom
from modelcache.publish.job import Cancelled
from modelcache.settings import format_size
from modelcache.snapshot import layout
from modelcache.snapshot.manifest import File, Manifest
from modelcache.sources import DirectoryStore
from modelcache.volume_manager.attempt import Attempt, Turns
from modelcache.volume_manager.item import PARTIAL, HeldStore, Item
from modelcache.volume_manager.records import Records

_KEEP_SECONDS = 7 * 86400
# The worker's database is on this disk too.
_RESERVED_BYTES = 256 << 20
_UNUSED = "NOT EXISTS (SELECT 1 FROM uses WHERE item = items.key)"


class Stock:
    def __init__(self, root: Path, keep_size: int | None) -> None:
        self._root = root
        self._claim = _claim(root)
        self._store = DirectoryStore(root)
        self._keep_size = shutil.disk_usage(root).total // 10 if keep_size is None else keep_size
        self.records = Records(root / "jobs.db")
        self.turns = Turns()
        self._sweep()

    def _sweep(self) -> None:
        """Clear up after a kill or a power cut."""
        booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        for prefix in (layout.SNAPSHOTS, layout.BLOBS, layout.TEMPORARY, PARTIAL):
            for entry in self._store.walk(prefix):
                # Partial files are not synced, so they are good only within one boot.
                torn = prefix == PARTIAL and entry.modified < booted
                if torn or not self.records.run("SELECT 1 FROM needs WHERE key = ?", entry.key):
                    self._store.delete(entry.key)
        for key in self.records.column("SELECT key FROM items WHERE manifest IS NULL"):
            self.peek(key).measure()

    def peek(self, key: str) -> Item:
        """An item as it stands. It may change or go at any moment."""
        return Item(self._root, self.records, key)

    def latest_from(self, url: str) -> tuple[Item, str] | None:
        """What the URL with this fingerprint last gave, and its ETag."""
        query = "SELECT key, etag FROM items WHERE url = ? ORDER BY used DESC LIMIT 1"
        return next(((self.peek(key), etag) for key, etag in self.records.run(query, url)), None)

    @contextmanager
    def item(self, key: str, attempt: Attempt, *, reusable: bool) -> Iterator[Item]:
        """Have an item to oneself, to make it or find it made. It then stays as long as the job."""
        with self.turns.take(key, attempt):
            with self.records.lock:
                if not self.records.job(attempt.job_uuid):
                    raise Cancelled("cancelled")
                self.records.run(
                    """INSERT INTO items (key, reusable, used) VALUES (?1, ?2, ?3)
                    ON CONFLICT DO UPDATE SET reusable = reusable OR ?2, used = ?3""",
                    *(key, reusable, time.time()),
                )
                self.records.run("INSERT OR IGNORE INTO uses VALUES (?, ?)", attempt.job_uuid, key)
            item = self.peek(key)
            try:
                yield item
            except Invalid:  # a retry would be refused too
                query = "UPDATE items SET reusable = 0 WHERE key = ? AND manifest IS NULL"
                self.records.run(query, key)
                raise
            finally:
                item.measure()

    def path_of(self, file: File) -> Path:
        return self._root / layout.blob_key(file.blob)

    def add_manifest(self, job_uuid: str, manifest: Manifest) -> str:
        store = HeldStore(self._root, self.records, f"job:{job_uuid}")
        store.write(layout.manifest_key(manifest.id), manifest.data)
        return manifest.id

    def forget_job(self, job_uuid: str) -> None:
        """The job's row goes last, so that a kill midway leaves it to be done again."""
        with self.records.lock:
            self.records.run(
                "UPDATE items SET used = ? WHERE key IN (SELECT item FROM uses WHERE job = ?)",
                *(time.time(), job_uuid),
            )
            self.records.run("DELETE FROM uses WHERE job = ?", job_uuid)
            self._let_go(f"job:{job_uuid}")
            self.records.run("DELETE FROM jobs WHERE uuid = ?", job_uuid)

    def make_room(self, size: int) -> None:
        def lacking() -> int:
            return size + _RESERVED_BYTES - shutil.disk_usage(self._root).free

        if size and lacking() > 0:
            # One job that can never fit must not cost the others what is kept for them.
            if lacking() <= self._unused_bytes():
                self.tidy(self._unused_bytes() - lacking())
            if lacking() > 0:
                raise NoRoom(f"the private store's disk lacks {format_size(lacking())} for the job")

    def _unused_bytes(self) -> int:
        return int(self.records.column(f"SELECT total(bytes) FROM items WHERE {_UNUSED}")[0])

    def tidy(self, keep_size: int | None = None) -> None:
        """Of the items that no job uses, keep the latest reusable ones that fit."""
        room = self._keep_size if keep_size is None else keep_size
        query = f"SELECT key, bytes, reusable AND used > ? FROM items WHERE {_UNUSED}"
        horizon = time.time() - _KEEP_SECONDS
        for key, size, wanted in self.records.run(f"{query} ORDER BY used DESC", horizon):
            if wanted and size <= room:
                room -= size
                continue
            with self.records.lock:
                unused = self.records.run(f"{query} AND key = ?", horizon, key)
                if unused and not self.turns.is_taken(key):
                    self._let_go(key)
                    self.records.run("DELETE FROM items WHERE key = ?", key)

    def _let_go(self, holder: str) -> None:
        for key in self.records.column("DELETE FROM needs WHERE holder = ? RETURNING key", holder):
            if not self.records.run("SELECT 1 FROM needs WHERE key = ? LIMIT 1", key):
                self._store.delete(key)


def _claim(root: Path) -> int:
    """Lock the store, and close it to everyone but the worker's user."""
    try:
        root.mkdir(mode=0o700, exist_ok=True)
        root.chmod(0o700)
        if os.geteuid() == 0:
            os.chown(root, root.parent.stat().st_uid, -1)
        descriptor = os.open(root, os.O_RDONLY)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Conflict(f"another volume manager is using {root}; one serves a node") from None
    except OSError as error:
        raise Invalid(
            f"cannot use the private store {root}: {error.strerror}; run as the worker's user"
        ) from None
    return descriptor
