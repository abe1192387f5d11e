"""Reading a whole object of a store in order, through a bounded window."""

from contextlib import closing

from modelcache.errors import Corrupt
from modelcache.publish.content import Pieces
from modelcache.publish.job import Job
from modelcache.snapshot.digests import CHUNK_SIZE, BlobHasher, BlobSpec
from modelcache.sources import DirectoryStore, Store
from modelcache.sources.buffers import Chunk
from modelcache.sources.retry import retrying
from modelcache.threads import map_ahead

_RANGE = 4 * CHUNK_SIZE
_RANGES_AHEAD = 4


class _Collector:
    abandoned = False

    def __init__(self) -> None:
        self.chunks: list[bytes] = []

    def filled(self, chunk: Chunk, length: int) -> None:
        self.chunks.append(bytes(chunk.buffer[:length]))


def read_object(store: Store, key: str, size: int) -> Pieces:
    if size <= CHUNK_SIZE:
        yield store.read(key, CHUNK_SIZE)
        return

    def fetch(start: int) -> list[bytes]:
        collector = _Collector()
        chunks = collector.chunks

        def attempt() -> None:
            offset = start + len(chunks) * CHUNK_SIZE
            if (length := min(start + _RANGE, size) - offset) > 0:
                store.stream(key, offset, length, collector)

        # A disk that fails once fails again.
        attempt() if isinstance(store, DirectoryStore) else retrying(attempt)
        return chunks

    for chunks in map_ahead("read", fetch, range(0, size, _RANGE), _RANGES_AHEAD):
        yield from chunks


def hash_object(store: Store, key: str, size: int, job: Job) -> BlobSpec | None:
    """What an object's bytes hash to, or None if it is shorter than it was listed."""
    hasher = BlobHasher()
    try:
        with closing(read_object(store, key, size)) as pieces:
            for piece in pieces:
                hasher.update(piece)
                job.advance(len(piece))
    except Corrupt:
        return None
    return hasher.spec()
