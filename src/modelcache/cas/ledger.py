"""The record of what the cache holds, which snapshots need it, and what may be evicted.

Every process on one cache shares it. The files are the truth, so the ledger can be lost and made
again. Only `add` and `hold` raise when it cannot be written, since the cache's bound rests on
those. Every other change is put right later by `Cas.reconcile`.
"""

import itertools
import json
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from modelcache.database import Database, Statement
from modelcache.errors import Unavailable

_SCHEMA = """
-- One row for each file in the cache. `done` is how many bytes of its blob have arrived. `stamp`
-- identifies the file that passed a whole check, and `lent` says that the kernel was given it.
CREATE TABLE IF NOT EXISTS items (
    name TEXT PRIMARY KEY, blob TEXT, cost INTEGER, done INTEGER, used REAL,
    snapshot TEXT, family TEXT, stamp TEXT, checked REAL DEFAULT 0, lent INTEGER DEFAULT 0
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS items_by_blob ON items (blob);
CREATE INDEX IF NOT EXISTS items_by_use ON items (used);
CREATE TABLE IF NOT EXISTS total (cost INTEGER, reconciled REAL);
INSERT INTO total SELECT 0, 0 WHERE NOT EXISTS (SELECT 1 FROM total);
CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON items BEGIN
    UPDATE total SET cost = cost + new.cost; END;
CREATE TRIGGER IF NOT EXISTS resized AFTER UPDATE OF cost ON items BEGIN
    UPDATE total SET cost = cost + new.cost - old.cost; END;
CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON items BEGIN
    UPDATE total SET cost = cost - old.cost; END;

CREATE TABLE IF NOT EXISTS snapshots (
    serial INTEGER PRIMARY KEY, id TEXT UNIQUE, public INTEGER, listed INTEGER DEFAULT 0
);
-- Each snapshot's distinct blobs. A chunk table and the manifest have a cost but no size.
CREATE TABLE IF NOT EXISTS needs (
    snapshot INTEGER, blob TEXT, size INTEGER, cost INTEGER, PRIMARY KEY (snapshot, blob)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS needs_by_blob ON needs (blob);
CREATE TABLE IF NOT EXISTS holds (holder TEXT PRIMARY KEY, snapshot TEXT, expires REAL);
CREATE VIEW IF NOT EXISTS held AS SELECT serial FROM holds JOIN snapshots ON id = snapshot
    WHERE coalesce(expires > (julianday('now') - 2440587.5) * 86400, 1);
-- The blobs that are open in the mount, for other processes to see.
CREATE TABLE IF NOT EXISTS opened (blob TEXT PRIMARY KEY, expires REAL) WITHOUT ROWID
"""

EVICTION_ORDERS = {"lru": "used", "largest": "cost DESC, used"}
"""An eviction policy is an order over the items, in which the first go first."""

_UNHELD = "NOT EXISTS (SELECT 1 FROM needs WHERE needs.blob = items.blob AND snapshot IN held)"
# A manifest outlasts the blobs that came by way of it, which no one could find without it.
_EVICTABLE = f"""{_UNHELD} AND NOT (name LIKE '%.json' AND EXISTS (
    SELECT 1 FROM snapshots AS s JOIN needs ON needs.snapshot = serial
    JOIN items AS other ON other.blob = needs.blob
    WHERE s.id = items.blob AND size AND other.snapshot = s.id))"""
_SERIAL = "(SELECT serial FROM snapshots WHERE id = ?1)"
_ITEM = "name, items.blob, items.cost, lent"
_PAGE = 2000
_PIN = "pin:"


def _rows_of(*columns: str) -> str:
    """SQL for a table that is passed as JSON. Python gives up its GIL for each row that it passes
    by itself, and with thousands of small files, waiting to get it back takes most of the time.
    """
    picks = (f"json_extract(value, '$[{at}]') AS {name}" for at, name in enumerate(columns))
    return f"(SELECT {', '.join(picks)} FROM json_each(?))"


class Item(NamedTuple):
    name: str
    """A whole blob's digest, a partial blob's `BlobSpec.key`, or `<snapshot>.json`."""
    blob: str
    cost: int
    lent: bool = False


class Use(NamedTuple):
    """By way of what an item was last used."""

    snapshot: str = ""
    family: str | None = None
    """Names the shards of one checkpoint or dataset, which are read one after another."""


class Usage(NamedTuple):
    local_bytes: int
    total_bytes: int
    """Equal files count once, and chunk tables not at all."""
    complete: bool


class Ledger:
    def __init__(self, directory: Path, eviction: str) -> None:
        self._db = Database(directory / "ledger.db", _SCHEMA, patience=1)
        self._order = EVICTION_ORDERS[eviction]

    def _try(self, *statements: Statement) -> None:
        with suppress(Unavailable):
            self._db.change(*statements)

    def _items(self, rest: str, *parameters: object) -> list[Item]:
        return list(map(Item._make, self._db.rows(f"SELECT {_ITEM} FROM {rest}", *parameters)))

    def used_bytes(self) -> int:
        return int(self._db.value("SELECT cost FROM total") or 0)

    def cost_of(self, name: str) -> int:
        return int(self._db.value("SELECT cost FROM items WHERE name = ?", name) or 0)

    def growth_from(self, items: Iterable[Item]) -> int:
        """What adding these would add to the used bytes."""
        sql = f"""SELECT total(max(new.cost - coalesce(items.cost, 0), 0))
            FROM {_rows_of("name", "cost")} AS new LEFT JOIN items USING (name)"""
        costs = [(item.name, item.cost) for item in items]
        growth = self._db.value(sql, json.dumps(costs))
        return sum(cost for _, cost in costs) if growth is None else int(growth)

    def done_of(self, blobs: Iterable[str]) -> Counter[str]:
        """How many bytes of each have arrived."""
        sql = "SELECT blob, max(done) FROM json_each(?) JOIN items ON blob = value GROUP BY blob"
        return Counter(dict(self._db.rows(sql, json.dumps(list(blobs)))))

    def add_aged(self, items: Iterable[tuple[Item, int, float]]) -> None:
        """Files that were found: each with the bytes of it that are done, and its last use."""
        sql = "INSERT OR IGNORE INTO items (name, blob, cost, done, used) VALUES (?, ?, ?, ?, ?)"
        self._db.change((sql, ((*item[:3], done, used) for item, done, used in items)))

    def add(self, items: Iterable[tuple[Item, int, Use]]) -> None:
        """Each comes with the bytes of it that are done. One that is known keeps its age."""
        rows = [(*item[:3], done, time.time(), *use) for item, done, use in items]
        columns = "name", "blob", "cost", "done", "used", "snapshot", "family"
        sql = f"""INSERT INTO items ({", ".join(columns)})
            SELECT * FROM {_rows_of(*columns)} WHERE true ON CONFLICT DO UPDATE
            SET cost = max(cost, excluded.cost), done = max(done, excluded.done)"""
        self._db.change((sql, [[json.dumps(rows)]]))

    def progress(self, done: Iterable[tuple[int, str]]) -> None:
        self._try(("UPDATE items SET done = ? WHERE name = ?", list(done)))

    def named(self, blobs: Collection[tuple[str, str, int, str | None]]) -> None:
        """Each is a partial blob's name, and then its digest, size and stamp."""
        new, rows = _rows_of("partial", "digest", "size", "stamp"), [[json.dumps(list(blobs))]]
        replaced = f"""DELETE FROM items WHERE name IN
            (SELECT digest FROM {new} CROSS JOIN items ON name = partial)"""
        # Not unixepoch(), which SQLite lacks before 3.38.
        rename = f"""UPDATE items SET name = digest, done = size, stamp = new.stamp,
            checked = strftime('%s', 'now') FROM {new} AS new WHERE name = partial"""
        self._try((replaced, rows), (rename, rows))

    def forget(self, names: Collection[str]) -> None:
        self._try(("DELETE FROM items WHERE name = ?", [(name,) for name in names]))
        for name in names:
            if name.endswith(".json"):
                self.forget_needs(name.removesuffix(".json"))

    def touch(
        self, uses: list[tuple[str, str | None, Use]], named: Iterable[tuple[Item, int]]
    ) -> None:
        """Each use is of a blob and its chunk table, which is to go just after it.

        Those of `named`, each with its size, are added if they are not known.
        """
        add = "INSERT OR IGNORE INTO items (name, blob, cost, done) VALUES (?, ?, ?, ?)"
        touch = """UPDATE items SET used = ?1 + (blob IS ?3) * 0.001, snapshot = ?4, family = ?5
            WHERE blob IN (?2, ?3)"""
        self._try(
            (add, [(*item[:3], size) for item, size in named]),
            (touch, [(time.time(), blob, table, *use) for blob, table, use in uses]),
        )

    def stamp(self, blob: str, stamp: str | None) -> None:
        sql = "UPDATE items SET stamp = ?, checked = ? WHERE name = ?"
        self._db.run(sql, stamp, time.time(), blob)

    def stamp_of(self, blob: str) -> str | None:
        stamp: str | None = self._db.value("SELECT stamp FROM items WHERE name = ?", blob)
        return stamp

    def lend(self, blobs: Iterable[str]) -> None:
        self._db.change(("UPDATE items SET lent = 1 WHERE name = ?", [(blob,) for blob in blobs]))

    def longest_unchecked(self, since: float) -> tuple[str, int] | None:
        sql = """SELECT blob, done FROM items WHERE stamp IS NOT NULL AND checked < ?
            ORDER BY checked LIMIT 1"""
        return next(iter(self._db.rows(sql, since)), None)

    def awaiting_check(self) -> list[str]:
        """Partial blobs that lack no chunk."""
        whole = "done > 0 AND name LIKE blob || '-' || done || '-%'"
        return self._db.column(f"SELECT name FROM items WHERE {whole} LIMIT {_PAGE}")

    def candidates(self, family: str | None, of_family_too: bool) -> Iterator[Item]:
        """What may be evicted to make room for a blob of `family`, in the order to do it.

        Its own family goes last, and newest first. Shards are read in turn, so evicting the oldest
        would drop each one just before it is needed again.
        """
        stages = [("?1 IS NULL OR family IS NOT ?1", self._order)]
        stages += [("family = ?1", "used DESC")] if of_family_too else []
        for which, order in stages:
            query = f"items WHERE ({which}) AND {_EVICTABLE} ORDER BY {order} LIMIT ?2 OFFSET ?3"
            offset, length = 0, 16
            while page := self._items(query, family, length, offset):
                yield from page
                offset, length = offset + length, min(length * 4, 8 * _PAGE)

    def evictable_of(self, snapshot: str) -> list[Item]:
        rest = f"needs JOIN items USING (blob) WHERE needs.snapshot = {_SERIAL} AND blob != ?1"
        return self._items(f"{rest} AND {_UNHELD}", snapshot)

    def needed_only_by(self, snapshot: str, private_in_use: Collection[str]) -> list[Item]:
        """What neither a public snapshot nor one of these private ones needs."""
        return self._items(
            f"""needs JOIN items USING (blob) WHERE needs.snapshot = {_SERIAL} AND NOT EXISTS (
                SELECT 1 FROM needs AS other JOIN snapshots ON serial = other.snapshot
                WHERE other.blob = needs.blob AND (public OR instr(?2, id)))""",
            *(snapshot, " ".join(private_in_use)),
        )

    def oldest_and_newest(self) -> list[Item]:
        ends = (f"items ORDER BY used {way} LIMIT 1" for way in ("ASC", "DESC"))
        return [item for end in ends for item in self._items(end)]

    def awaited(self, seconds: float) -> set[str]:
        """The blobs that were given room within so many seconds, and of which nothing has come."""
        sql = "SELECT blob FROM items WHERE used > ? AND NOT done"
        return set(self._db.column(sql, time.time() - seconds))

    def items(self) -> Iterator[Item]:
        last = ""
        while page := self._items(f"items WHERE name > ? ORDER BY name LIMIT {_PAGE}", last):
            yield from page
            last = page[-1].name

    def knows_needs(self, snapshot: str, public: bool) -> bool:
        sql = "SELECT listed AND public >= ? FROM snapshots WHERE id = ?"
        return bool(self._db.value(sql, public, snapshot))

    def add_needs(self, snapshot: str, public: bool, needs: Iterator[tuple[str, int, int]]) -> None:
        """Each is a blob, its size and its cost. Others get their turn between the pages."""
        sql = """INSERT INTO snapshots (id, public) VALUES (?, ?)
            ON CONFLICT DO UPDATE SET public = max(public, excluded.public)"""
        self._db.change((sql, [(snapshot, public)]))
        sql = f"INSERT OR IGNORE INTO needs SELECT {_SERIAL}, ?2, ?3, ?4"
        while page := [(snapshot, *need) for need in itertools.islice(needs, _PAGE)]:
            self._db.change((sql, page))
        self._db.change(("UPDATE snapshots SET listed = 1 WHERE id = ?", [(snapshot,)]))

    def forget_needs(self, snapshot: str) -> None:
        self._try(
            (f"DELETE FROM needs WHERE snapshot = {_SERIAL}", [(snapshot,)]),
            ("DELETE FROM snapshots WHERE id = ?", [(snapshot,)]),
        )

    def snapshots(self, public: bool) -> list[str]:
        return self._db.column("SELECT id FROM snapshots WHERE public = ?", public)

    def needing(self, blobs: Iterable[str]) -> set[str]:
        sql = "SELECT id FROM needs JOIN snapshots ON serial = snapshot WHERE blob = ? AND public"
        return {snapshot for blob in blobs for snapshot in self._db.column(sql, blob)}

    def usage(self, snapshot: str) -> Usage | None:
        """None if the snapshot's needs are not known."""
        done = "coalesce((SELECT max(done) FROM items WHERE blob = needs.blob), 0)"
        sql = f"""SELECT total(min(size, {done})), total(size) FROM snapshots
            LEFT JOIN needs ON needs.snapshot = serial WHERE id = ? AND listed GROUP BY id"""
        for local, total in self._db.rows(sql, snapshot):
            return Usage(int(local), int(total), local == total)
        return None

    def hold(self, holder: str, snapshot: str, expires: float | None) -> None:
        expired = ("DELETE FROM holds WHERE expires < ?", [(time.time(),)])
        self._db.change(
            expired, ("REPLACE INTO holds VALUES (?, ?, ?)", [(holder, snapshot, expires)])
        )

    def release(self, holder: str) -> None:
        self._db.run("DELETE FROM holds WHERE holder = ?", holder)

    def hold_for_pins(self, expiries: dict[str, float | None]) -> None:
        """Make these snapshots, and no others, held on behalf of the worker's pins."""
        rows = {(_PIN + snapshot, snapshot, expires) for snapshot, expires in expiries.items()}
        pins = f"FROM holds WHERE holder LIKE '{_PIN}%'"
        if rows != set(self._db.rows(f"SELECT * {pins}")):
            self._try((f"DELETE {pins}", [()]), ("INSERT INTO holds VALUES (?, ?, ?)", rows))

    def is_held(self, snapshot: str) -> bool:
        return bool(self._db.value(f"SELECT {_SERIAL} IN held", snapshot))

    def lacking(self, snapshot: str) -> tuple[int, int]:
        """The cost of what a snapshot still lacks, and of what the other held ones do."""

        def total(which: str) -> int:
            sql = f"""SELECT total(max(0, cost - (
                SELECT total(cost) FROM items WHERE blob = distinct_needs.blob)))
                FROM (SELECT DISTINCT blob, cost FROM needs WHERE {which}) AS distinct_needs"""
            return int(self._db.value(sql, snapshot) or 0)

        own = total(f"snapshot = {_SERIAL}")
        return own, total(f"snapshot = {_SERIAL} OR snapshot IN held") - own

    def evictable_bytes(self, besides: str, spared: Collection[str]) -> int:
        sql = f"""SELECT total(cost) FROM items WHERE {_UNHELD}
            AND blob NOT IN (SELECT value FROM json_each(?2))
            AND NOT EXISTS (SELECT 1 FROM needs WHERE snapshot = {_SERIAL} AND blob = items.blob)"""
        return int(self._db.value(sql, besides, json.dumps(list(spared))) or 0)

    def note_opened(self, blobs: Collection[str], expires: float) -> None:
        rows = [(blob, expires) for blob in blobs]
        self._try(("DELETE FROM opened", [()]), ("INSERT INTO opened VALUES (?, ?)", rows))

    def opened(self) -> set[str]:
        return set(self._db.column("SELECT blob FROM opened WHERE expires > ?", time.time()))

    @property
    def reconciled_at(self) -> float:
        """When the ledger was last compared with the disk, or 0 if it is new."""
        return float(self._db.value("SELECT reconciled FROM total") or 0)

    @reconciled_at.setter
    def reconciled_at(self, when: float) -> None:
        self._db.run("UPDATE total SET reconciled = ?", when)

    def close(self) -> None:
        self._db.close()
