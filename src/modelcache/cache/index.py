"""Manifests as tables on disk, so that any name is answered locally in bounded memory."""

import itertools
import time
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from modelcache.cache.state import State
from modelcache.snapshot.digests import BlobSpec
from modelcache.snapshot.manifest import Manifest, parents_of

_PAGE = 500
_UNUSED_SECONDS = 30 * 86400
_COLUMNS = "rowid, parent, name, blob, size, chunk_table, executable, git_id, sha256"


class Snapshot(NamedTuple):
    serial: int
    id: str
    commit: str
    absent_json: str
    public: bool

    @property
    def absent(self) -> list[str]:
        return msgspec.json.decode(self.absent_json, type=list[str])


class Entry(NamedTuple):
    position: int
    parent: str
    name: str
    blob: str | None
    """None for a directory."""
    size: int
    table: str | None
    executable: bool
    git_id: str | None
    sha256: str | None

    @property
    def path(self) -> str:
        return f"{self.parent}/{self.name}" if self.parent else self.name

    @property
    def spec(self) -> BlobSpec:
        return BlobSpec(str(self.blob), self.size, self.table)


class Usage(NamedTuple):
    local_bytes: int
    total_bytes: int
    """Equal files count once, and chunk tables not at all."""
    complete: bool


class Index:
    def __init__(self, state: State) -> None:
        self._state = state

    def find(self, snapshot: str) -> Snapshot | None:
        row = self._state.row(
            """SELECT serial, id, hub_commit, absent, public FROM snapshots
            WHERE id = ? AND complete""",
            snapshot,
        )
        return Snapshot(*row) if row else None

    def public_ids(self) -> list[str]:
        return self._state.column("SELECT id FROM snapshots WHERE complete AND public")

    def holding(self, blob: str) -> list[str]:
        return self._state.column(
            "SELECT id FROM needs JOIN snapshots ON serial = snapshot WHERE blob = ?", blob
        )

    def add(self, manifest: Manifest, public: bool) -> None:
        """In batches, so that other lookups go on. Repeating it, even at once, is harmless."""
        absent = msgspec.json.encode(manifest.hub.absent if manifest.hub else []).decode()
        serial = self._state.value(
            """INSERT INTO snapshots (id, hub_commit, absent, public, used) VALUES (?, ?, ?, ?, ?)
            ON CONFLICT DO UPDATE SET public = public OR excluded.public RETURNING serial""",
            *(manifest.id, manifest.commit, absent, public, time.time()),
        )
        insert = "INSERT OR IGNORE INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"

        def add_directories(paths: set[str]) -> None:
            rows = ((serial, *_split(path), None, 0, None, 0, None, None) for path in paths)
            self._state.run_many(insert, rows)

        files = manifest.files()
        while batch := list(itertools.islice(files, _PAGE)):
            add_directories({parent for file in batch for parent in parents_of(file.path)})
            self._state.run_many(
                insert,
                (
                    (serial, *_split(f.path), *f.spec, f.executable, f.git_id, f.sha256)
                    for f in batch
                ),
            )
            needs = [(serial, f.blob, f.size, False) for f in batch if f.size]
            needs += [(serial, f.table, f.spec.table_size, True) for f in batch if f.table]
            self._state.run_many("INSERT OR IGNORE INTO needs VALUES (?, ?, ?, ?)", needs)
        add_directories({p for path in manifest.empty_dirs for p in (path, *parents_of(path))})
        self._state.run("UPDATE snapshots SET complete = 1 WHERE serial = ?", serial)

    def remove(self, serial: int) -> None:
        def delete() -> None:
            self._state.run("DELETE FROM snapshots WHERE serial = ?", serial)
            for table in ("entries", "needs"):
                self._state.run(f"DELETE FROM {table} WHERE snapshot = ?", serial)

        self._state.atomically(delete)

    def prune(self) -> None:
        """Forget old snapshots that nothing keeps. Only safe while the kernel knows of none."""
        for serial in self._state.column(
            """SELECT serial FROM snapshots WHERE used < ?
            AND id NOT IN (SELECT snapshot FROM pins UNION SELECT snapshot FROM private_names)
            AND serial NOT IN (SELECT snapshot FROM needs JOIN stored USING (blob))""",
            time.time() - _UNUSED_SECONDS,
        ):
            self.remove(serial)

    def entry(self, serial: int, parent: str, name: str) -> Entry | None:
        row = self._state.row(
            f"SELECT {_COLUMNS} FROM entries WHERE snapshot = ? AND parent = ? AND name = ?",
            *(serial, parent, name),
        )
        return Entry(*row) if row else None

    def page(self, serial: int, parent: str, after: int, length: int) -> list[Entry]:
        """The entries of a directory that follow the one at position `after`, or 0 for none."""
        rows = self._state.rows(
            f"""SELECT {_COLUMNS} FROM entries WHERE snapshot = ? AND parent = ?
            AND name > coalesce((SELECT name FROM entries WHERE rowid = ?), '')
            ORDER BY name LIMIT ?""",
            *(serial, parent, after, length),
        )
        return list(map(Entry._make, rows))

    def files(self, serial: int, after: str = "") -> Iterator[Entry]:
        """Every file, directory by directory, from after the given path."""
        position = _split(after)
        while rows := self._state.rows(
            f"""SELECT {_COLUMNS} FROM entries WHERE snapshot = ? AND (parent, name) > (?, ?)
            AND blob IS NOT NULL ORDER BY parent, name LIMIT {_PAGE}""",
            *(serial, *position),
        ):
            yield from map(Entry._make, rows)
            position = rows[-1][1:3]

    def usage(self, serial: int) -> Usage:
        local, total, missing = self._state.row(
            """SELECT
                total(min(size, (SELECT max(done) FROM stored WHERE blob = needs.blob))),
                total(size),
                total(NOT EXISTS (SELECT 1 FROM stored WHERE name = needs.blob AND done))
            FROM needs WHERE snapshot = ? AND NOT is_table""",
            serial,
        )
        return Usage(int(local), int(total), not missing)


def _split(path: str) -> tuple[str, str]:
    parent, _, name = path.rpartition("/")
    return parent, name
