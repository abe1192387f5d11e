"""Pins: snapshots that eviction may not touch. Each owner holds its own."""

import time
from typing import NamedTuple

from modelcache.cache.cas import Cas
from modelcache.cache.ledger import EVICTABLE
from modelcache.cache.state import State
from modelcache.errors import NoRoom
from modelcache.settings import format_size

_LIVE = "coalesce(expires > ?, 1)"


class Pin(NamedTuple):
    target: str
    """The ref or snapshot id as it was given. The pin stays on `snapshot` if the ref moves."""
    owner: str
    snapshot: str
    expires: float | None = None


class Pins:
    def __init__(self, state: State, cas: Cas) -> None:
        self._state = state
        self._cas = cas

    def all(self) -> list[Pin]:
        rows = self._state.rows(f"SELECT * FROM pins WHERE {_LIVE}", time.time())
        return list(map(Pin._make, rows))

    def on(self, snapshot: str) -> list[str]:
        """The owners who pin a snapshot."""
        query = f"SELECT owner FROM pins WHERE snapshot = ? AND {_LIVE}"
        return self._state.column(query, snapshot, time.time())

    def add(self, pin: Pin) -> None:
        """Add or replace a pin of an indexed snapshot, unless what it lacks cannot fit."""
        try:
            free_disk = self._cas.free_disk()
        except OSError:
            free_disk = 0

        def add_if_it_fits() -> None:
            self._state.run("DELETE FROM pins WHERE expires <= ?", time.time())
            self._state.run("REPLACE INTO pins VALUES (?, ?, ?, ?)", *pin)
            missing = self._missing(
                "needs JOIN snapshots ON serial = snapshot WHERE id = ?", pin.snapshot
            )
            owed = self._missing("pinned") - missing
            spare = self._state.value(f"SELECT total(bytes) FROM stored WHERE {EVICTABLE}")
            room = min(self._cas.limit - self._cas.ledger.used_bytes(), free_disk) + spare - owed
            if missing > max(room, 0):
                raise NoRoom(
                    f"{pin.target} needs {format_size(missing)} more, and the cache of "
                    f"{format_size(self._cas.limit)} can free {format_size(max(room, 0))}; "
                    "unpin something, free its disk or raise --cache-size"
                )

        self._state.atomically(add_if_it_fits)
        if pin.expires is None:
            self._state.flush()

    def _missing(self, needs: str, *parameters: object) -> float:
        return float(
            self._state.value(
                f"""SELECT
                total(max(0, size - (SELECT total(bytes) FROM stored WHERE blob = n.blob)))
                FROM (SELECT DISTINCT blob, size FROM {needs}) AS n""",
                *parameters,
            )
        )

    def remove(self, target: str, owner: str) -> bool:
        """`target` is as it was pinned, or the snapshot's id."""
        query = f"DELETE FROM pins WHERE ? IN (target, snapshot) AND owner = ? RETURNING {_LIVE}"
        return any(self._state.column(query, target, owner, time.time()))
