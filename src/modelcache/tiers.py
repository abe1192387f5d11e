"""Tiers, and the one budget that every buffer, connection and cache is sized from."""

from dataclasses import dataclass

MIB = 1 << 20

CAP_BY_GPUS = {8: 4096 * MIB, 4: 2048 * MIB, 2: 1024 * MIB, 1: 512 * MIB}
DEFAULT_CAP = 256 * MIB

# The interpreter and its libraries, with the keeper and supervisor that may share the cgroup.
_FIXED_COST = 96 * MIB
HANDED_OVER_CHUNKS = 8
"""Received and not yet verified. They are part of the fixed cost."""
# A chunk buffer, a socket buffer (the kernel doubles what is asked), and TLS state.
_CONNECTION_COST = 1700 << 10
SOCKET_BUFFER = 384 << 10


def cap_for(gpus: int) -> int:
    return CAP_BY_GPUS.get(gpus, DEFAULT_CAP)


@dataclass(frozen=True)
class Budget:
    cap_bytes: int
    connections: int
    disk_readers: int
    recent_chunks: int
    metadata_bytes: int

    @classmethod
    def for_cap(cls, cap_bytes: int) -> "Budget":
        # A fifth stays free for what cannot be metered: page cache under reclaim, slabs, bursts.
        spare = max(cap_bytes * 4 // 5 - _FIXED_COST, 32 * MIB)
        return cls(
            cap_bytes=cap_bytes,
            connections=min(spare * 72 // 100 // _CONNECTION_COST, 512),
            disk_readers=min(max(spare // (32 * MIB), 4), 16),
            recent_chunks=spare * 14 // 100 // MIB,
            metadata_bytes=spare * 7 // 100,
        )
