"""Which other files a reader is about to want."""

import itertools
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from cachetools import TTLCache

from modelcache.cache.index import Entry, Index
from modelcache.errors import ModelcacheError
from modelcache.snapshot.digests import CHUNK_SIZE, BlobSpec
from modelcache.threads import Pool

_SHARD = re.compile(r"(.*-)\d+(-of-\d+[^/]*)")
_MAX_SMALL_FILES = 4096
_MAX_SMALL_BYTES = 64 << 20
_MAX_TABLES = 16
_MAX_JOBS = 64
_QUIET_SECONDS = 2


class Place(NamedTuple):
    """Where a reader found a file. The same content may lie in other places too."""

    snapshot: str
    path: str


class Speculation:
    def __init__(
        self,
        index: Index,
        cache_limit: int,
        fill: Callable[[Iterable[BlobSpec], str], None],
        fetch_table: Callable[[BlobSpec], None],
    ) -> None:
        self._index = index
        # Any more, and the last files fetched would evict the first before they are read.
        self._allowance = cache_limit // 2
        self._fill = fill
        self._fetch_table = fetch_table
        self._small_files = Pool("speculate-small", 2)
        self._shards = Pool("speculate-shards", 4)
        self._lock = threading.Lock()
        self._running: set[tuple[str, ...]] = set()
        self._just_ended: TTLCache[tuple[str, ...], bool] = TTLCache(_MAX_JOBS, _QUIET_SECONDS)

    def opened_small(self, place: Place) -> None:
        """One round trip each would make a snapshot's small files the slowest part of a load."""
        self._start(self._small_files, (place.snapshot,), place, self._small_neighbours(place))

    def reading(self, place: Place, max_size: int | None) -> None:
        """Fetch a shard's siblings, but never the repo's other weight formats."""
        if shard := _SHARD.fullmatch(place.path):
            siblings = self._siblings(place, shard.groups(), max_size)
            self._start(self._shards, (place.snapshot, *shard.groups()), place, siblings)

    def _start(
        self, pool: Pool, key: tuple[str, ...], place: Place, entries: Iterator[Entry]
    ) -> None:
        def run() -> None:
            try:
                with suppress(ModelcacheError):  # a reader that needs them will hear of it
                    self._fill((entry.spec for entry in entries), place.snapshot)
            finally:
                with self._lock:
                    self._running.remove(key)
                    self._just_ended[key] = True

        with self._lock:
            if key in self._running or key in self._just_ended or len(self._running) >= _MAX_JOBS:
                return
            self._running.add(key)
        pool.submit(run)

    def _around(self, place: Place) -> Iterator[Entry]:
        """The snapshot's other files, from this one on and then from the start."""
        if snapshot := self._index.find(place.snapshot):
            yield from self._index.files(snapshot.serial, after=place.path)
            earlier = self._index.files(snapshot.serial)
            yield from itertools.takewhile(lambda entry: entry.path != place.path, earlier)

    def _small_neighbours(self, place: Place) -> Iterator[Entry]:
        allowance, tables = min(_MAX_SMALL_BYTES, self._allowance), _MAX_TABLES
        for entry in itertools.islice(self._around(place), _MAX_SMALL_FILES):
            if entry.size <= CHUNK_SIZE:
                if (allowance := allowance - entry.size) < 0:
                    return
                yield entry
            elif (tables := tables - 1) >= 0:
                self._fetch_table(entry.spec)

    def _siblings(
        self, place: Place, stem: tuple[str, ...], max_size: int | None
    ) -> Iterator[Entry]:
        allowance = self._allowance
        for entry in self._around(place):
            shard = _SHARD.fullmatch(entry.path)
            if shard and shard.groups() == stem and entry.size <= (max_size or entry.size):
                if (allowance := allowance - entry.size) < 0:
                    return
                yield entry

    def close(self) -> None:
        self._small_files.close()
        self._shards.close()
