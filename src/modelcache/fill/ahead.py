"""What follows from a reader's use of a file: it stays cached, and its neighbours are fetched."""

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import suppress

from cachetools import LRUCache, TTLCache

from modelcache.catalog.index import Index
from modelcache.catalog.snapshots import Snapshots
from modelcache.errors import ModelcacheError
from modelcache.fill.batches import Batches, located
from modelcache.fill.driver import Driver, Listener
from modelcache.fill.evidence import holds_weights, shard_pattern
from modelcache.fill.protocol import Opened
from modelcache.fill.state import SnapshotFile
from modelcache.fill.statistics import Statistics
from modelcache.fill.tunables import Tunables
from modelcache.snapshot.digests import CHUNK_SIZE
from modelcache.snapshot.manifest import File
from modelcache.tasks import Doorway
from modelcache.threads import Batcher

_MAX_SMALL_FILES = 4096
_MAX_SMALL_BYTES = 64 << 20
_MAX_TABLES = 16
_MAX_AT_ONCE = 16
_QUIET_SECONDS = 2

_Key = tuple[str, str | None]
"""A snapshot, and the pattern of some shards in it, or None for its small files."""


class Ahead(Listener):
    def __init__(
        self,
        doorway: Doorway,
        driver: Driver,
        batches: Batches,
        snapshots: Snapshots,
        statistics: Statistics,
        tunables: Tunables,
    ) -> None:
        self._doorway = doorway
        self._driver = driver
        self._batches = batches
        self._snapshots = snapshots
        self._statistics = statistics
        self._tunables = tunables
        self._cas = driver.shelf.cas
        # Any more, and the last files fetched would evict the first before they are read.
        self._allowance = self._cas.limit // 2
        self._running: set[_Key] = set()
        self._just_ended: TTLCache[_Key, bool] = TTLCache(256, _QUIET_SECONDS)
        self._read_through: LRUCache[_Key, int] = LRUCache(256)
        self.opens: Batcher[SnapshotFile] = Batcher("opens", self._opened)
        """Takes each file that a reader opens."""
        driver.listeners.append(self)

    def _opened(self, files: list[SnapshotFile]) -> None:
        named: list[SnapshotFile] = []
        partial: list[SnapshotFile] = []
        done = self._cas.ledger.done_of(file.spec.blob for file in files if file.spec.table)
        for file in files:
            spec = file.spec
            is_named = os.path.exists(self._cas.path(spec.blob))
            (named if is_named else partial).append(file)
            if is_named or (spec.table and done[spec.blob] == spec.size):
                self._statistics.open_hits += 1
                self._driver.look_again(file)
                continue
            self._statistics.open_misses += 1
            if spec.table:
                self._driver.tell(Opened(file))
            else:
                # One round trip each would make the small files the slowest part of a load.
                self._doorway.start(self._fetch, (file.snapshot, None), file, self._small_files)
        self._driver.shelf.note_use(named, partial)

    def read_through(self, file: SnapshotFile) -> None:
        if file.spec.table and (pattern := shard_pattern(file.path)):
            self._doorway.start(self._fetch_siblings, (file.snapshot, pattern), file)

    async def _fetch_siblings(self, key: _Key, file: SnapshotFile) -> None:
        """Only those with the same pattern, so never the repo's other formats of the weights."""
        before, tunables = self._read_through.get(key, 0), self._tunables
        read = self._read_through[key] = before + file.spec.size
        # One touch reads all of a shard that fits in a readahead window, so it takes two of those.
        if not before and file.spec.size <= (tunables.window + 1) * CHUNK_SIZE:
            return
        allowance = self._allowance if holds_weights(file.path) else tunables.gain * read

        def siblings(index: Index, files: Iterator[File]) -> Iterator[File]:
            return _within(allowance, (f for f in files if shard_pattern(f.path) == key[1]))

        allowance = min(allowance, self._allowance)
        await self._fetch(key, file, siblings)

    def _small_files(self, index: Index, files: Iterator[File]) -> Iterator[File]:
        near = list(itertools.islice(files, _MAX_SMALL_FILES))
        for file in [file for file in near if file.table][:_MAX_TABLES]:
            self._driver.tell(Opened(located(index, file)))
        small = (file for file in near if not file.table)
        return _within(min(_MAX_SMALL_BYTES, self._allowance), small)

    async def _fetch(
        self,
        key: _Key,
        file: SnapshotFile,
        choose: Callable[[Index, Iterator[File]], Iterator[File]],
    ) -> None:
        """`choose` gets the snapshot's other files, from this one on and then from the start."""
        if key in self._running or key in self._just_ended or len(self._running) >= _MAX_AT_ONCE:
            return
        self._running.add(key)
        try:
            with suppress(ModelcacheError):  # a reader that needs them will hear of it
                if file.snapshot and (
                    index := await self._snapshots.get(file.snapshot, file.private)
                ):
                    others = itertools.islice(index.files(file.path), 1, None)
                    await self._batches.fill(located(index, f) for f in choose(index, others))
        finally:
            self._running.remove(key)
            self._just_ended[key] = True


def _within(allowance: int, files: Iterator[File]) -> Iterator[File]:
    for file in files:
        if (allowance := allowance - file.size) < 0:
            return
        yield file
