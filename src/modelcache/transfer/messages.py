"""What a worker and its fetchers say to each other. Both always run the same version."""

import pickle
from struct import Struct
from typing import Any, NamedTuple

from modelcache.disk.buffers import SMALL
from modelcache.errors import ModelcacheError
from modelcache.locations import Location

HEARTBEAT_SECONDS = 1
_LENGTH = Struct("I")
READ_BACK = Struct("QQI")
"""A kernel request's number, offset and length. A pickled `CachedBlob` follows."""


class Waiter(NamedTuple):
    """A kernel request that the fetcher may answer from its own buffer."""

    unique: int
    offset: int
    length: int


class Destination(NamedTuple):
    path: str
    create: bool = False
    checksums: str | None = None
    """The file in which to note each chunk's checksums, which are made from `seed`."""
    seed: int = 0


class Fetch(NamedTuple):
    """Get the chunks from `start` up to `end` of an object of `size` bytes."""

    job: int
    location: Location
    size: int
    start: int
    end: int
    digests: bytes | None
    """Those of the chunks, end to end. None means that `Digests` will bring them."""
    destinations: tuple[Destination, ...] = ()
    """A chunk counts as stored if the first takes it. The others are only caches."""
    waiters: tuple[Waiter, ...] = ()
    is_table: bool = False
    """A chunk table is sent to the worker, and `digests` is the digest of all of it."""
    socket_bytes: int = 0
    """Set if the path is long, so that the connection needs a larger buffer than usual."""

    @property
    def buffers(self) -> int:
        """How many it may hold. One that stores nothing holds two, for a read that spans them."""
        if self.size <= SMALL:
            return 0
        return 1 if self.destinations or self.is_table else min(self.end - self.start, 2)


class Attach(NamedTuple):
    job: int
    waiter: Waiter


class Digests(NamedTuple):
    job: int
    digests: bytes


class Cancel(NamedTuple):
    job: int


class CachedBlob(NamedTuple):
    """Where a blob lies before and after its whole check, and how to check what is read of it."""

    partial: str
    named: str
    checksums: str
    size: int
    seed: int


class Served(NamedTuple):
    """What has come of an order to read back."""

    unique: int
    is_answered: bool


class Landed(NamedTuple):
    """A chunk has matched its digest. Chunks of one job may be reported out of order."""

    job: int
    chunk: int
    received: int
    """How many bytes it took from the source."""
    stored: bool
    answered: list[int]
    write_error: OSError | None


class TablePiece(NamedTuple):
    """Not to be trusted until its job has ended well."""

    job: int
    data: bytes


class Refusal(NamedTuple):
    """An HTTP answer that only the source knows the meaning of."""

    status: int
    headers: dict[str, str]
    body: bytes


class Ended(NamedTuple):
    """The last word about a job."""

    job: int
    failure: ModelcacheError | Refusal | None
    wasted: int = 0
    """The bytes of a chunk that did not match."""
    round_trip: float = 0
    """Of its connection, if it had one."""


class Alive(NamedTuple):
    buffer_bytes: int


Order = Fetch | Attach | Digests | Cancel
Report = Landed | TablePiece | Ended | Served | Alive


def encode(message: Order | Report) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data


class Decoder:
    """Cuts a stream into its messages."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        pending, messages, start = self._pending, [], _LENGTH.size
        pending += data
        while len(pending) >= start and len(pending) >= (
            end := start + _LENGTH.unpack_from(pending)[0]
        ):
            messages.append(pickle.loads(pending[start:end]))
            del pending[:end]
        return messages
