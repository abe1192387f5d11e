"""What the CAS holds, and what must go to make room. Every process on the CAS shares it."""

import time
from collections.abc import Collection, Iterator
from typing import NamedTuple

from modelcache.cache.state import State

EVICTION_ORDERS = {"lru": "used", "largest": "bytes DESC, used"}
"""An eviction policy is an order over the `stored` table; the first rows go first."""

EVICTABLE = """NOT EXISTS (SELECT 1 FROM pinned WHERE pinned.blob = stored.blob)
    AND NOT EXISTS (SELECT 1 FROM handles WHERE handles.blob = stored.blob)"""

_PAGE = 256


class Item(NamedTuple):
    name: str
    blob: str
    bytes: int


class Ledger:
    def __init__(self, state: State, eviction: str) -> None:
        self._state = state
        self._order = EVICTION_ORDERS[eviction]
        self.lost = False
        """Whether the record has been lost since it was last compared with the disk."""
        state.on_lost.append(lambda: setattr(self, "lost", True))

    def used_bytes(self) -> int:
        return int(self._state.value("SELECT value FROM facts WHERE name = 'used_bytes'"))

    def bytes_of(self, name: str) -> int:
        return int(self._state.value("SELECT bytes FROM stored WHERE name = ?", name) or 0)

    def record(self, item: Item, done: int = 0, used: float | None = None) -> None:
        self._state.run(
            """INSERT INTO stored (name, blob, bytes, done, used) VALUES (?, ?, ?, ?, ?)
            ON CONFLICT DO UPDATE SET bytes = excluded.bytes, done = max(done, excluded.done)""",
            *item,
            done,
            used or time.time(),
        )

    def progress(self, name: str, done: int) -> None:
        self._state.run("UPDATE stored SET done = ? WHERE name = ?", done, name)

    def forget(self, name: str) -> None:
        self._state.run("DELETE FROM stored WHERE name = ?", name)

    def touch(self, blob: str, table: str | None) -> None:
        now = time.time()
        # A table goes just after its blob, which cannot be checked chunk by chunk without it.
        self._state.run(
            "UPDATE stored SET used = ? + (blob IS ?2) * 0.001 WHERE blob IN (?2, ?3)",
            *(now, table, blob),
        )

    def stamp(self, blob: str, stamp: str | None) -> None:
        """Record which file passed a whole check, or that none is to be trusted."""
        self._state.run(
            "UPDATE stored SET stamp = ?, checked = ? WHERE name = ?", stamp, time.time(), blob
        )

    def stamp_of(self, blob: str) -> str | None:
        stamp: str | None = self._state.value("SELECT stamp FROM stored WHERE name = ?", blob)
        return stamp

    def longest_unchecked(self, since: float) -> Item | None:
        row = self._state.row(
            """SELECT name, blob, bytes FROM stored WHERE stamp IS NOT NULL AND checked < ?
            ORDER BY checked LIMIT 1""",
            since,
        )
        return Item(*row) if row else None

    def victims(self, needed: int, spared: Collection[str]) -> list[Item]:
        """The first items that add up to `needed` bytes, or none if all of them would not."""
        chosen: list[Item] = []
        offset = 0
        query = f"SELECT name, blob, bytes FROM stored WHERE {EVICTABLE} ORDER BY {self._order}"
        while page := self._state.rows(f"{query} LIMIT {_PAGE} OFFSET ?", offset):
            offset += _PAGE
            for item in map(Item._make, page):
                if item.blob not in spared:
                    chosen.append(item)
                    if (needed := needed - item.bytes) <= 0:
                        return chosen
        return []

    def evictable_of(self, serial: int) -> list[Item]:
        rows = self._state.rows(
            f"""SELECT name, blob, bytes FROM needs JOIN stored USING (blob)
            WHERE snapshot = ? AND {EVICTABLE}""",
            serial,
        )
        return list(map(Item._make, rows))

    def oldest_and_newest(self) -> list[Item]:
        query = "SELECT name, blob, bytes FROM stored ORDER BY used {} LIMIT 1"
        return [
            Item(*row) for way in ("ASC", "DESC") for row in self._state.rows(query.format(way))
        ]

    def items(self) -> Iterator[Item]:
        last = ""
        query = f"SELECT name, blob, bytes FROM stored WHERE name > ? ORDER BY name LIMIT {_PAGE}"
        while page := self._state.rows(query, last):
            yield from map(Item._make, page)
            last = page[-1][0]
