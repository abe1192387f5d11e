"""The SQLite database beside the CAS: all that must outlast the worker or a wiped cache.

A full or read-only disk must not fail a read, so the database then moves to a refuge (the run
directory, or memory) and moves back when it can.
"""

import logging
import shutil
import sqlite3
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from modelcache.errors import Invalid

log = logging.getLogger(__name__)

T = TypeVar("T")

_VERSION = 1
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, value) WITHOUT ROWID;
INSERT OR IGNORE INTO facts VALUES ('used_bytes', 0);

-- One row a file in the CAS. `name` is a whole blob's digest, or a partial one's spec.
CREATE TABLE IF NOT EXISTS stored (
    name TEXT PRIMARY KEY, blob TEXT, bytes INTEGER, done INTEGER, used REAL,
    stamp TEXT, checked REAL DEFAULT 0
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS stored_by_blob ON stored (blob);
CREATE INDEX IF NOT EXISTS stored_by_use ON stored (used);
CREATE TRIGGER IF NOT EXISTS stored_added AFTER INSERT ON stored BEGIN
    UPDATE facts SET value = value + new.bytes WHERE name = 'used_bytes'; END;
CREATE TRIGGER IF NOT EXISTS stored_resized AFTER UPDATE OF bytes ON stored BEGIN
    UPDATE facts SET value = value + new.bytes - old.bytes WHERE name = 'used_bytes'; END;
CREATE TRIGGER IF NOT EXISTS stored_removed AFTER DELETE ON stored BEGIN
    UPDATE facts SET value = value - old.bytes WHERE name = 'used_bytes'; END;

CREATE TABLE IF NOT EXISTS snapshots (
    serial INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT UNIQUE, hub_commit TEXT, absent TEXT,
    public INTEGER DEFAULT 0, used REAL, complete INTEGER DEFAULT 0
);
-- A directory has no blob.
CREATE TABLE IF NOT EXISTS entries (
    snapshot INTEGER, parent TEXT, name TEXT, blob TEXT, size INTEGER, chunk_table TEXT,
    executable INTEGER, git_id TEXT, sha256 TEXT, UNIQUE (snapshot, parent, name)
);
-- Each snapshot's distinct blobs, chunk tables among them.
CREATE TABLE IF NOT EXISTS needs (
    snapshot INTEGER, blob TEXT, size INTEGER, is_table INTEGER, PRIMARY KEY (snapshot, blob)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS needs_by_blob ON needs (blob);
CREATE TABLE IF NOT EXISTS pointers (key TEXT PRIMARY KEY, snapshot TEXT) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS pointers_by_snapshot ON pointers (snapshot);
CREATE TABLE IF NOT EXISTS private_names (name TEXT PRIMARY KEY, snapshot TEXT) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS pins (
    target TEXT, owner TEXT, snapshot TEXT, expires REAL, PRIMARY KEY (target, owner)
) WITHOUT ROWID;
CREATE VIEW IF NOT EXISTS pinned AS
    SELECT needs.* FROM pins JOIN snapshots ON snapshots.id = pins.snapshot
    JOIN needs ON needs.snapshot = snapshots.serial
    WHERE expires IS NULL OR expires > (julianday('now') - 2440587.5) * 86400;

-- What the kernel believes. These last as long as the mount.
CREATE TABLE IF NOT EXISTS nodes (
    id INTEGER PRIMARY KEY, description BLOB UNIQUE, generation INTEGER DEFAULT 0
);
CREATE TABLE IF NOT EXISTS links (
    node INTEGER, parent INTEGER, name TEXT, UNIQUE (node, parent, name)
);
CREATE TABLE IF NOT EXISTS texts (node INTEGER PRIMARY KEY, content BLOB);
CREATE TABLE IF NOT EXISTS handles (
    id INTEGER PRIMARY KEY, node INTEGER, blob TEXT, backing INTEGER, stamp TEXT
);
CREATE INDEX IF NOT EXISTS handles_by_node ON handles (node);
CREATE INDEX IF NOT EXISTS handles_by_blob ON handles (blob);
PRAGMA user_version = {_VERSION};
COMMIT;
"""

_DISK_FAULTS = ("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_READONLY", "SQLITE_CANTOPEN")
_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB")


class State:
    def __init__(self, directory: Path, refuge: Path | None = None) -> None:
        self._home = directory / "state.db"
        self._refuge = refuge
        self._lock = threading.RLock()
        self.losses = 0
        """An answer that took several queries is void if this changed in between."""
        self.on_lost: list[Callable[[], None]] = []
        """Called once a damaged database has been replaced by an empty one."""
        self.displaced = bool(refuge and refuge.exists())
        if refuge and self.displaced:
            self._db = _open(refuge)
            return
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._db = self._open_home()
        except (OSError, sqlite3.OperationalError) as error:
            self._db = _open(":memory:")
            with suppress(OSError, sqlite3.Error):
                self._take_a_copy()
            self._flee(error)

    def _take_a_copy(self) -> None:
        """The latest changes are in the write-ahead log, which cannot be read without writing."""
        with tempfile.TemporaryDirectory(dir=self._refuge and self._refuge.parent) as directory:
            for file in self._home.parent.glob(f"{self._home.name}*"):
                shutil.copy(file, directory)
            self._db = _open(Path(directory, self._home.name))
            self._move_to(":memory:")

    def _open_home(self) -> sqlite3.Connection:
        try:
            return _open(self._home)
        except sqlite3.DatabaseError as error:
            if not error.sqlite_errorname.startswith(_DAMAGE):
                raise
        return self._start_afresh()

    def _start_afresh(self) -> sqlite3.Connection:
        log.error("%s is damaged; starting a new one, so pins must be made again", self._home)
        with suppress(FileNotFoundError):
            self._home.replace(self._home.with_suffix(".damaged"))
        for suffix in ("-wal", "-shm"):
            Path(f"{self._home}{suffix}").unlink(missing_ok=True)
        return _open(self._home)

    def _replace_damaged(self) -> None:
        self.losses += 1
        self._db.close()
        try:
            self._db = self._start_afresh()
        except (OSError, sqlite3.OperationalError) as error:
            self._db = _open(":memory:")
            self._flee(error)
        # A serial that someone still holds must not come to mean another snapshot.
        self.run("INSERT INTO sqlite_sequence VALUES ('snapshots', ?)", time.time_ns() // 1000)
        for restore in self.on_lost:
            restore()

    def _move_to(self, place: Path | str) -> None:
        moved = _open(place)
        try:
            self._db.backup(moved)
        except sqlite3.Error:
            moved.close()
            raise
        self._db.close()
        self._db = moved

    def _flee(self, error: Exception) -> None:
        log.warning("cannot write %s (%s); keeping state in memory meanwhile", self._home, error)
        self._move_to(self._refuge or ":memory:")
        self.displaced = True

    def return_home(self) -> None:
        """Move back from the refuge, if the disk takes writes again."""
        if self.displaced:
            with self._lock, suppress(OSError, sqlite3.OperationalError):
                self._home.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._move_to(self._home)
                self.displaced = False
                if self._refuge:
                    self._refuge.unlink()

    def _attempt(self, work: Callable[[], T]) -> T:
        with self._lock:
            nested = self._db.in_transaction
            try:
                return work()
            except sqlite3.DatabaseError as error:
                name = getattr(error, "sqlite_errorname", "")
                if nested or self.displaced or not name.startswith(_DISK_FAULTS + _DAMAGE):
                    raise
                if name.startswith(_DAMAGE):
                    self._replace_damaged()
                else:
                    self._flee(error)
                return work()

    def rows(self, sql: str, *parameters: object) -> list[Any]:
        return self._attempt(lambda: self._db.execute(sql, parameters).fetchall())

    def row(self, sql: str, *parameters: object) -> Any:
        return next(iter(self.rows(sql, *parameters)), None)

    def value(self, sql: str, *parameters: object) -> Any:
        return (self.row(sql, *parameters) or [None])[0]

    def column(self, sql: str, *parameters: object) -> list[Any]:
        return [row[0] for row in self.rows(sql, *parameters)]

    def run(self, sql: str, *parameters: object) -> None:
        self.rows(sql, *parameters)

    def run_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        batch = list(rows)
        self.atomically(lambda: self._db.executemany(sql, batch))

    def read_blob(self, table: str, column: str, row: int, offset: int, length: int) -> bytes:
        with self._lock, self._db.blobopen(table, column, row, readonly=True) as blob:
            blob.seek(min(offset, len(blob)))
            return blob.read(length)

    def atomically(self, work: Callable[[], T]) -> T:
        """Run `work` in a transaction. It may be run twice, so it must do nothing but SQL."""

        def transaction() -> T:
            if self._db.in_transaction:
                return work()
            with self._db:
                self._db.execute("BEGIN IMMEDIATE")
                return work()

        return self._attempt(transaction)

    def flush(self) -> None:
        """Make what is committed survive a power cut."""
        self.run("PRAGMA wal_checkpoint")

    def close(self) -> None:
        with self._lock:
            self._db.close()


def _open(place: Path | str) -> sqlite3.Connection:
    db = sqlite3.connect(place, timeout=60, isolation_level=None, check_same_thread=False)
    try:
        version = db.execute("PRAGMA user_version").fetchone()[0]
        if version > _VERSION:
            raise Invalid(f"{place} has unknown format version {version}; upgrade modelcache")
        db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
        if version < _VERSION:
            db.executescript(_SCHEMA)
    except BaseException:
        db.close()
        raise
    return db
