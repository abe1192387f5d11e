"""Every number that the planner's decisions depend on."""

import mmap
from typing import NamedTuple


class Tunables(NamedTuple):
    connections: int
    """How many jobs may run at once, from the memory budget."""
    socket_bytes: int
    """The usual receive buffer of a connection, from the memory budget."""
    read_timeout: float
    """Seconds without progress on a blob, after which its reads fail."""
    window: int = 16
    """The kernel's readahead, in chunks. One page fault asks for this much."""

    small_job_bytes: int = 32 << 10
    small_job_weight: float = 0.25
    """A job for so small an object needs no buffers, and counts as this part of a connection."""
    lead_a_chunk: int = 8
    """A job grows by one chunk for each so many that lie between it and the reader."""
    jumping_seconds: float = 0.5
    """For this long after a reader has jumped, a third of the connections are kept for it."""
    scan: int = 8
    """How many blobs of one snapshot are looked at for the next job."""

    gain: int = 4
    """Of a file that holds no weights, this many bytes are fetched ahead for each one read."""
    near_chunks: int = 8
    """Threads reorder a reader's requests a little, so a step this short is not a jump."""
    steady_bytes: int = 64 << 20
    """Fetching ahead moves to a reader that has gone this far. One tensor makes three windows."""

    mismatch_attempts: int = 3
    """How often an origin may send a wrong chunk before its readers get an error."""
    absence_seconds: float = 5
    """How long a source that lacked a blob is passed over for it."""
    first_backoff: float = 0.05
    longest_backoff: float = 2
    hung_seconds: float = 3
    """A job that cannot be raced, and is silent for this long, takes its source out of use."""
    rival_lateness: float = 3
    unwaited_lateness: float = 8
    """How many times later than usual a second rival starts, or one that no reader waits for."""
    fail_fast_seconds: float = 2
    """After a timeout the kernel asks again page by page, and those requests fail at once."""
    page_bytes: int = mmap.PAGESIZE

    disk_patience: float = 2
    """How long a read waits for the cache's disk before its chunks are fetched without it.

    Those chunks are not cached, so this must outlast the stalls of a disk that is merely busy.
    """
    no_room_seconds: float = 2
    """How long a refusal of room is believed."""
    misses_before_bypass: int = 3
    """How often the cache may lose a read's chunks before that read goes round it."""
    idle_blobs: int = 256
    idle_seconds: float = 60
    """How many unfinished blobs are remembered while no one wants them, and for how long."""

    @property
    def spare(self) -> int:
        """Connections that are kept free for chunks that readers wait for."""
        return max(self.connections // 10, 3)


class Sharing(NamedTuple):
    """Every number that decisions about peers depend on."""

    stripe_chunks: int = 8
    """All nodes must agree on this, so it is a part of the protocol."""
    fan_out: int = 16
    """How many children a member has in the tree of a crowded fleet."""
    crowded_seconds: float = 30
    choices: int = 4
    """How many members that outrank a node are tried for a stripe, before the origin is."""
    probes: int = 3
    """How many of the others are asked whether they have it already."""

    hold_seconds: float = 0.5
    """How long a member waits for chunks before it answers that they have not landed yet."""
    pause_seconds: float = 0.05
    """The least time between two requests for a stripe that brought nothing."""
    silence_seconds: float = 1.5
    chunk_seconds: float = 0.4
    """A request may take the first of these, and the second for each chunk."""
    patience_seconds: float = 1.5
    """How long a reader waits on a member that gives nothing, if the origin is quick."""
    origin_waits: float = 3
    """If the origin is slow, patience is this many times our own wait for one of its chunks."""
    first_origin_wait: float = 1
    """What is assumed of the origin by a node that has not used it."""
    unwaited_patience: float = 5
    """How many times more patient fetching ahead is than a reader."""

    first_rest: float = 4
    longest_rest: float = 60
    damage_rest: float = 600
    """How long a member is passed over after it has sent wrong bytes."""
    isolation_failures: int = 8
    """If so many members fail in a row, this node is cut off, and passes over all of them."""
    forget_seconds: float = 10
    most_stripes: int = 512
    """How long a stripe's ranking is remembered, and how many are."""

    most_connections: int = 64
    least_origin_width: int = 4
    """A node fetches ahead on its share of the origin's connections, and on no fewer than this."""
