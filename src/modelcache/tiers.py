"""Tiers, and the one budget that every process, buffer, connection and cache is sized from."""

from typing import NamedTuple

MIB = 1 << 20

CAP_BY_GPUS = {8: 4096 * MIB, 4: 2048 * MIB, 2: 1024 * MIB, 1: 512 * MIB}
DEFAULT_CAP = 256 * MIB

WRITE_QUEUE_CHUNKS = 4
"""How many verified chunks may wait for the disk in one fetcher."""
READERS_A_FETCHER = 3
"""How many threads of one fetcher read the cache. Their room fits in two huge pages."""

SERVING_PIECE = 256 << 10
"""How much is read from the cache and sent to a peer at a time."""
SERVING_SOCKET_BYTES = 256 << 10
SERVING_THREADS = 2
CONNECTIONS_A_REQUEST = 3
"""Peers may hold this many connections for each request that a node serves at a time."""

# The worker's interpreter and libraries, with the keeper and supervisor that may share the cgroup.
_FIXED_COST = 88 * MIB
# An interpreter with libcurl and its certificates takes 14 MiB once it has been busy.
_FETCHER_COST = (14 + WRITE_QUEUE_CHUNKS + READERS_A_FETCHER + 1) * MIB
_READER_COST = 2 * MIB
# A chunk's buffer and the state of TLS. The socket's buffer comes on top.
_CONNECTION_COST = 1100 << 10
_MIN_SOCKET_BYTES, _MAX_SOCKET_BYTES = 448 << 10, 4 * MIB
# What one connection to an object store can carry.
_CONNECTION_RATE = 80 * MIB
# This takes the largest buffer to 6 MiB, which is the kernel's usual limit.
_MAX_SOCKET_GROWTH = 2 * MIB
# A piece and its framed copy, a send buffer, and the state of the idle connections.
_REQUEST_COST = 2 * SERVING_PIECE + SERVING_SOCKET_BYTES + CONNECTIONS_A_REQUEST * (48 << 10)
_MAX_REQUESTS = 128
_MIN_CONNECTIONS, _MAX_CONNECTIONS = 12, 512


def cap_for(gpus: int) -> int:
    return CAP_BY_GPUS.get(gpus, DEFAULT_CAP)


def sockets_for_path(usual: int, round_trip: float) -> tuple[int, float]:
    """The receive buffer for a path, and how many usual connections one with that buffer costs."""
    needed = int(2 * _CONNECTION_RATE * round_trip)  # the kernel keeps half for its own use
    size = max(min(needed, usual + _MAX_SOCKET_GROWTH), usual)
    # In quarters, so that sums of them are exact. The buffer gets all that is paid for.
    quarters = 4 * (_CONNECTION_COST + size) // (_CONNECTION_COST + usual)
    return quarters * (_CONNECTION_COST + usual) // 4 - _CONNECTION_COST, quarters / 4


class Budget(NamedTuple):
    cap_bytes: int
    fetchers: int
    connections: int
    socket_bytes: int
    """The receive buffer of each connection, which limits its rate on a long path."""
    disk_readers: int
    metadata_bytes: int
    peer_requests: int
    """How many requests of peers are served at a time."""

    @classmethod
    def for_cap(
        cls,
        cap_bytes: int,
        cpus: int = 1024,
        fetchers: int | None = None,
        taken: int = 0,
        serves_peers: bool = False,
    ) -> Budget:
        """`taken` is the part of the cap that goes to something else, such as a cache on tmpfs."""
        # A fifth stays free for what cannot be metered: page cache under reclaim, slabs, bursts.
        spare = max(cap_bytes * 4 // 5 - _FIXED_COST - taken, 48 * MIB)
        fetchers = fetchers or min(cap_bytes // (128 * MIB), cpus)
        fetchers = max(min(fetchers, spare // 2 // _FETCHER_COST), 1)
        readers = min(max(spare // (48 * MIB), 2), 16)
        metadata = spare * 6 // 100
        spare -= fetchers * _FETCHER_COST + readers * _READER_COST + metadata
        requests = min(spare * 3 // 8 // _REQUEST_COST, _MAX_REQUESTS) * serves_peers
        spare -= requests * _REQUEST_COST + SERVING_THREADS * _READER_COST * serves_peers
        socket_bytes = min(max(cap_bytes // 1024, _MIN_SOCKET_BYTES), _MAX_SOCKET_BYTES)
        connections = spare // (_CONNECTION_COST + socket_bytes)
        connections = min(max(connections, _MIN_CONNECTIONS), _MAX_CONNECTIONS)
        return cls(cap_bytes, fetchers, connections, socket_bytes, readers, metadata, requests)
