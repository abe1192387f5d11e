"""Writes a snapshot's files into a directory, from verified chunks as they arrive.

Every chunk is asked for as a read, thousands at a time. A waiting read holds no buffer, and is
answered from the connection's own, so the fetch and the writing overlap, nothing is read back,
and it makes no difference whether the CAS has room.
"""

import fcntl
import functools
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

from modelcache.cache.index import Entry, Snapshot
from modelcache.cache.node import Node
from modelcache.cache.speculation import Place
from modelcache.errors import ModelcacheError
from modelcache.snapshot.digests import CHUNK_SIZE
from modelcache.sources.direct_io import DirectFile, allocate, sync_directory

_MAX_READS = 4096
# Each takes a few descriptors, of the 1,024 that a process usually has.
_MAX_FILES = 64
_FICLONE = 0x40049409


class _Output:
    def __init__(self, path: Path, entry: Entry) -> None:
        self.file = DirectFile(path, os.O_WRONLY)
        self.unwritten = entry.spec.chunks


class Delivery:
    def __init__(
        self, node: Node, snapshot: Snapshot, root: Path, advance: Callable[[int], None]
    ) -> None:
        self._node = node
        self._snapshot = snapshot
        self._root = root
        self._advance = advance
        self._lock = threading.Lock()
        self._outcomes: SimpleQueue[tuple[int, bool] | Exception] = SimpleQueue()
        self._reads = self._files = 0
        self.cloned_bytes = 0

    def can_clone(self, sample: str) -> bool:
        """Whether this directory can share blocks with the filesystem that `sample` is on."""
        probe = self._root / "probe"
        try:
            with open(sample, "rb") as source, probe.open("xb") as copy:
                fcntl.ioctl(copy, _FICLONE, source.fileno())
        except OSError:
            return False
        finally:
            probe.unlink(missing_ok=True)
        return True

    def run(self, clone: bool, fits: bool) -> None:
        """`fits` says that the CAS has room for all of the snapshot."""
        index, serial = self._node.index, self._snapshot.serial
        query = "SELECT ltrim(parent || '/' || name, '/') FROM entries"
        directories = self._node.state.column(f"{query} WHERE snapshot=? AND blob IS NULL", serial)
        for directory in directories:
            (self._root / directory).mkdir(parents=True, exist_ok=True)
        # All the space is taken first, or a CAS on the same disk could take it from us.
        for entry in index.files(serial):
            self._create(entry, take_space=not clone)
        for entry in index.files(serial):
            if entry.size and not (clone and self._clone(entry)):
                self._copy(entry, fits)
        while self._reads:
            self._collect()
        for directory in ("", *directories):
            with suppress(OSError):  # not every network filesystem can
                sync_directory(self._root / directory)

    def _create(self, entry: Entry, take_space: bool) -> None:
        mode = 0o777 if entry.executable else 0o666
        fd = os.open(self._root / entry.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        try:
            if take_space and entry.size:
                allocate(fd, entry.size)
        finally:
            os.close(fd)

    def _clone(self, entry: Entry) -> bool:
        """The clone itself is hashed, so nothing that happens to the CAS meanwhile matters."""
        if not (whole := self._node.cas.open_whole(entry.spec.blob, entry.size)):
            return False
        copy = DirectFile(self._root / entry.path, os.O_RDWR)
        try:
            fcntl.ioctl(copy.fd, _FICLONE, whole.fd)
        except OSError:
            return False
        if self._node.content.blobs.digest_of(copy) != entry.blob:
            os.ftruncate(copy.fd, 0)
            return False
        os.fdatasync(copy.fd)
        self.cloned_bytes += entry.size
        self._advance(entry.size)
        return True

    def _copy(self, entry: Entry, fits: bool) -> None:
        content, spec = self._node.content, entry.spec
        # With no path, no sibling is fetched ahead, which a small CAS would evict before its turn.
        place = Place(self._snapshot.id, "")
        while self._files >= _MAX_FILES:
            self._collect()
        output = _Output(self._root / entry.path, entry)
        self._files += 1
        self._node.cas.ledger.touch(spec.blob, spec.table)
        blob = content.blobs.get(spec)
        blob.snapshot = place.snapshot
        if fits and spec.table:
            # Left to the reads, it would grow run by run, and writes into holes take turns.
            content.blobs.make_room(blob, for_all=True)

        def read(offset: int) -> None:
            try:
                answer = functools.partial(self._write, output, offset)
                content.read(spec, offset, CHUNK_SIZE, place, answer)
            except Exception as error:
                self._outcomes.put(error)

        for offset in range(0, spec.size, CHUNK_SIZE):
            while self._reads >= _MAX_READS:
                self._collect()
            self._reads += 1
            content.readers.submit(read, offset)

    def _write(
        self, output: _Output, offset: int, result: list[memoryview] | ModelcacheError
    ) -> None:
        """Runs in whichever thread has the chunk, and must not raise there."""
        if isinstance(result, ModelcacheError):
            return self._outcomes.put(result.bare())
        try:
            (chunk,) = result
            output.file.write_from(chunk, offset, len(chunk))
            with self._lock:
                output.unwritten -= 1
                last = not output.unwritten
            if last:
                os.fdatasync(output.file.fd)
        except Exception as error:
            return self._outcomes.put(error)
        return self._outcomes.put((len(chunk), last))

    def _collect(self) -> None:
        outcome = self._outcomes.get()
        if isinstance(outcome, Exception):
            raise outcome
        length, last = outcome
        self._reads -= 1
        self._files -= last
        self._advance(length)
