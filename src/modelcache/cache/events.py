"""Progress by snapshot, for lazy fills as for prefetches.

Fetchers only add to a counter. A ticker turns that into events, and each listener has a bounded
queue of its own, so a slow listener loses old events and never slows a read.
"""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import msgspec
from cachetools import LRUCache, TTLCache

from modelcache.cache.catalog import Catalog
from modelcache.cache.index import Index

TICK_SECONDS = 0.25
_BACKLOG = 1000
# A snapshot's blobs tend to fail together, which is one event.
_FAILURE_SECONDS = 2

EventState = Literal["DOWNLOADING", "ON_DISK", "EVICTED", "FAILED"]


class Event(msgspec.Struct):
    ref: str
    state: EventState
    snapshot_digest: str
    bytes_done: int
    bytes_total: int
    error: str | None
    network_bytes: int
    """Origin bytes since this fill began."""


class _Fill:
    def __init__(self) -> None:
        self.ref: str | None = None
        self.network_bytes = 0
        self.announced = False


class Events:
    def __init__(self, index: Index, catalog: Catalog) -> None:
        self._index = index
        self._catalog = catalog
        self._lock = threading.Lock()
        self._emitting = threading.Lock()
        self._fills: LRUCache[str, _Fill] = LRUCache(1024)
        self._moved: set[str] = set()
        self._evicted: set[str] = set()
        self._just_failed: TTLCache[str, bool] = TTLCache(1024, _FAILURE_SECONDS)
        self._listeners: list[deque[Event]] = []

    @contextmanager
    def listening(self) -> Iterator[deque[Event]]:
        queue: deque[Event] = deque(maxlen=_BACKLOG)
        self._listeners = [*self._listeners, queue]
        try:
            yield queue
        finally:
            self._listeners = [other for other in self._listeners if other is not queue]

    def began(self, snapshot: str, ref: str) -> None:
        """Someone asked for all of a snapshot."""
        self.report_evictions()
        with self._lock:
            self._just_failed.pop(snapshot, None)
        self.fetched(snapshot, ref=ref)

    def fetched(self, snapshot: str, network_bytes: int = 0, ref: str | None = None) -> None:
        with self._lock:
            fill = self._fills.get(snapshot) or self._fills.setdefault(snapshot, _Fill())
            fill.network_bytes += network_bytes
            fill.ref = ref or fill.ref
            self._moved.add(snapshot)

    def completed(self, snapshot: str) -> None:
        """One of the snapshot's blobs took its final name."""
        with self._lock:
            if snapshot in self._fills:
                self._moved.add(snapshot)

    def evicted(self, blobs: list[str]) -> None:
        if self._listeners:
            snapshots = {snapshot for blob in blobs for snapshot in self._index.holding(blob)}
            with self._lock:
                self._evicted |= snapshots

    def failed(self, snapshot: str, error: Exception) -> None:
        with self._lock:
            if snapshot in self._just_failed:
                return
            self._just_failed[snapshot] = True
        self._emit(snapshot, "FAILED", str(error))

    def report_evictions(self) -> None:
        with self._lock:
            evicted, self._evicted = self._evicted, set()
        for snapshot in evicted:
            self._emit(snapshot, "EVICTED")

    def tick(self) -> None:
        began = time.monotonic()
        self.report_evictions()
        with self._lock:
            moved, self._moved = self._moved, set()
        for snapshot in moved:
            self.report(snapshot)
        # Summing a huge snapshot holds the database, so it gets a tenth of the time at most.
        time.sleep(9 * (time.monotonic() - began))

    def report(self, snapshot: str) -> None:
        self._emit(snapshot, "DOWNLOADING")

    def _emit(self, id: str, state: EventState, error: str | None = None) -> None:
        snapshot = self._index.find(id)
        if not (snapshot and snapshot.public):
            return
        with self._emitting:
            usage = self._index.usage(snapshot.serial)
            with self._lock:
                fill = self._fills.get(id)
                if state == "DOWNLOADING" and fill is None:
                    return
                if state == "EVICTED" and usage.complete:  # it has come back already
                    return
                gone = state == "EVICTED" and not usage.local_bytes and id not in self._moved
                if state == "FAILED" or usage.complete or gone:
                    self._fills.pop(id, None)
                    self._moved.discard(id)
            fill = fill or _Fill()
            states = [state]
            if state == "DOWNLOADING" and usage.complete:
                states = ["ON_DISK"] if fill.announced else ["DOWNLOADING", "ON_DISK"]
            fill.announced = True
            ref = fill.ref or str(next(iter(self._catalog.refs_to(id)), id))
            for each in states:
                event = Event(ref, each, id, *usage[:2], error, fill.network_bytes)
                for queue in self._listeners:
                    queue.append(event)
